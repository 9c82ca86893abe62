"""Multiple-try Metropolis (Liu, Liang and Wong, 2000).

A trial's weight is the square root of its Hastings ratio. That holds for any proposal, and unlike
the density itself it does not stall far from the mode (Gagnon, Maire and Zanella, 2023).
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxmc.core.accept import METROPOLIS, Rule, accept_or_reject, guard
from jaxmc.core.arrays import Array, PyTree, take
from jaxmc.core.checks import count
from jaxmc.core.info import Info, faults_at
from jaxmc.core.keyed import with_flat_bits
from jaxmc.core.random import Noise, NoiseShape, choose
from jaxmc.core.struct import static
from jaxmc.core.target import Point, Target, Unconstrained
from jaxmc.kernels.metropolis.hastings import MetropolisHastings
from jaxmc.kernels.metropolis.random_walk import RandomWalk

_MAX_TRIES = 4096


class MultipleTry(RandomWalk):
    """A Gaussian random walk that picks among several proposals (Liu, Liang and Wong, 2000).

    Reversible. A step costs `2 * tries - 1` density calls in two batches, and gains less than that
    factor over `RandomWalk`: it pays only where a batch costs little more than one call.

    Attributes:
        tries: Proposals in a step, up to 4,096.
    """

    tries: int = static(default=4, kw_only=True)

    def validate(self) -> None:
        super().validate()
        count("tries", self.tries, 1, _MAX_TRIES)

    def transition(self, noise: Noise, target: Unconstrained, state: Point) -> tuple[Point, Info]:
        def trial(normal: Array, origin: Point) -> tuple[Point, Array]:
            return self.trial(normal, target, origin)

        normals = noise.normal.reshape(2 * self.tries - 1, -1)
        return _try_several(trial, normals, noise.uniform, state, METROPOLIS)

    def noise_shape(self, target: Target, position: PyTree) -> NoiseShape:
        shape = super().noise_shape(target, position)
        return shape._replace(normals=(2 * self.tries - 1) * shape.normals, uniforms=2)

    def default_acceptance(self, size: int) -> float:
        return 0.55 - (0.55 - super().default_acceptance(size)) / self.tries**0.5


class MultipleTryHastings(MetropolisHastings):
    """`MultipleTry` with any proposal, on real or discrete states (Liu, Liang and Wong, 2000).

    Reversible, at `2 * tries - 1` density calls a step. It pays only where a batch of calls costs
    little more than one. Its other settings are those of `MetropolisHastings`, which it is with one
    try.

    Attributes:
        tries: Proposals in a step, up to 4,096.
    """

    tries: int = static(default=4, kw_only=True)

    def validate(self) -> None:
        super().validate()
        count("tries", self.tries, 1, _MAX_TRIES)

    def move(self, noise: Noise, target: Target, state: Point) -> tuple[Point, Info]:
        def trial(key: Array, origin: Point) -> tuple[Point, Array]:
            return self.trial(key, target, origin)

        keys = with_flat_bits(lambda: jax.random.split(noise.key, 2 * self.tries - 1))
        return _try_several(trial, keys, noise.uniform, state, self.rule)

    def noise_shape(self, target: Target, position: PyTree) -> NoiseShape:
        return super().noise_shape(target, position)._replace(uniforms=2)


def _try_several(
    trial: Callable[[Array, Point], tuple[Point, Array]],
    seeds: Array,
    uniforms: Array,
    state: Point,
    rule: Rule,
) -> tuple[Point, Info]:
    """`trial(seed, origin)` gives a proposal and its log Hastings ratio."""

    def weighed(seeds: Array, origin: Point) -> tuple[Point, Array]:
        points, log_ratios = jax.vmap(trial, (0, None))(seeds, origin)
        return points, jax.vmap(guard)(log_ratios, points) / 2

    tries = (len(seeds) + 1) // 2
    points, log_weights = weighed(seeds[:tries], state)
    choice = choose(uniforms[1], jax.nn.softmax(log_weights))
    proposal = take(points, choice)
    # The reference points are drawn around the proposal, and the current point is one of them.
    back = jnp.append(weighed(seeds[tries:], proposal)[1], -log_weights[choice])
    log_ratio = jax.nn.logsumexp(log_weights) - jax.nn.logsumexp(back)
    state, info = accept_or_reject(uniforms[0], log_ratio, proposal, state, rule)
    faults = lax.reduce_or(jax.vmap(faults_at)(points), (0,))
    return state, info.replace(faults=faults)
