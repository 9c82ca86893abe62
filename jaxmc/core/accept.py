"""The one accept step, and the rules that turn a Hastings ratio into a probability."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxmc.core.arrays import Array, Scalar, is_traced, select
from jaxmc.core.info import Info, faults_at
from jaxmc.core.struct import Struct
from jaxmc.core.target import Point

Rule = Callable[[Array], Array]


class Metropolis(Struct):
    """Accept with probability `min(1, R)`, which has the least variance (Peskun, 1973)."""

    def __call__(self, log_ratio: Array) -> Array:
        return jnp.exp(jnp.minimum(log_ratio, 0))


class Barker(Struct):
    """Accept with probability `R / (1 + R)` (Barker, 1965)."""

    def __call__(self, log_ratio: Array) -> Array:
        return jax.nn.sigmoid(log_ratio)


class Hastings(Struct):
    """Barker's probability times `1 + 2 (min(R, 1/R) / 2) ** gamma` (Hastings, 1970).

    Attributes:
        gamma: At least 1. It gives `Metropolis` at 1 and tends to `Barker` as it grows.
    """

    gamma: Scalar

    def __post_init__(self) -> None:
        if not is_traced(self.gamma) and not jnp.all(self.gamma >= 1):
            raise ValueError(f"gamma must be at least 1; got {self.gamma}.")

    def __call__(self, log_ratio: Array) -> Array:
        boost = 1 + 2 * jnp.exp(-self.gamma * (jnp.abs(log_ratio) + math.log(2)))
        return (boost * Barker()(log_ratio)).astype(log_ratio.dtype)


METROPOLIS = Metropolis()


def guard(log_ratio: Array, proposal: Point) -> Array:
    """The log ratio, or `-inf` if it is NaN or the proposal's density is not finite."""
    usable = jnp.isfinite(proposal.log_density) & ~jnp.isnan(log_ratio)
    return jnp.where(usable, log_ratio, -jnp.inf)


def accept_or_reject(
    uniform: Array, log_ratio: Array, proposal: Point, current: Point, rule: Rule = METROPOLIS
) -> tuple[Point, Info]:
    """Move to `proposal` with the rule's probability, or stay at `current`.

    Args:
        uniform: A fresh uniform on (0, 1).
        log_ratio: `log f(y) - log f(x) + log q(x|y) - log q(y|x)`. NaN rejects.
        proposal: The evaluated point `y`. It is rejected if its density is not finite.
        current: The evaluated point `x`.
        rule: The probability of accepting, as a function of the log ratio.
    """
    probability = rule(guard(log_ratio, proposal))
    accepted = uniform < probability
    state = select(accepted, proposal, current)
    return state, Info(probability, accepted, state.log_density, faults_at(proposal))
