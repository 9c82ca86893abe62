"""Sample Metropolis-Hastings."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxmc.core.accept import accept_or_reject
from jaxmc.core.arrays import Array, PyTree, take
from jaxmc.core.checks import count
from jaxmc.core.info import Info
from jaxmc.core.kernel import require_start
from jaxmc.core.keyed import with_flat_bits
from jaxmc.core.layered import copies, plain
from jaxmc.core.position import cast_like, matched, precision
from jaxmc.core.random import Noise, NoiseShape, choose
from jaxmc.core.struct import static
from jaxmc.core.target import Point, Target, TargetLike, as_scalar, as_target
from jaxmc.kernels.metropolis.hastings import Independence
from jaxmc.kernels.population.base import Population, PopulationKernel


class SampleMH(PopulationKernel):
    """Independent candidates replace the least fitting members (Lewandowski and Liu, 2008).

    It leaves the product of the target over its members invariant, on real or discrete states. With
    one member it is `Independence`, and with more it accepts more often. A candidate costs one
    proposal, one density call, and arithmetic in proportion to the members. Nothing is tuned, and
    members stick wherever the proposal's tails are lighter than the target's. They may start alike.

    Attributes:
        propose: `propose(key)` returns a position.
        log_q: `log_q(x)` is its log density, up to a constant. `None` declares it uniform.
        tries: The candidates that a step offers, one after another. `None` is one for each member.
    """

    propose: Callable[[Array], PyTree]
    log_q: Callable[[PyTree], Any] | None
    tries: int | None = static(default=None, kw_only=True)

    def validate(self) -> None:
        super().validate()
        Independence(self.propose, self.log_q)  # type: ignore[arg-type]
        if self.tries is not None:
            count("tries", self.tries)

    def conform_one(self, target: Target, position: PyTree) -> PyTree:
        return Independence(self.propose, self.log_q).conform(target, position)  # type: ignore[arg-type]

    def init(self, target: TargetLike, position: PyTree) -> Any:
        target = as_target(target)
        require_start(self, position)
        position = self.conform(target, position)
        positions = copies(position, self.sizes(target, position)[0])
        return Population(jax.vmap(target.evaluate)(positions))

    def noise_shape(self, target: Target, position: PyTree) -> NoiseShape:
        each = NoiseShape(uniforms=2, words=2, dtype=precision(plain(position)))
        return each.times(self.tries or self.sizes(target, position)[0])

    def move(self, noise: Noise, target: Target, state: Any) -> tuple[Any, Info]:
        like, members = state.position, state.size
        rows = noise.rows(self.tries or members)

        def candidate(noise: Noise) -> Point:
            drawn = with_flat_bits(lambda: matched(self.propose(noise.key), like, "The proposal"))
            return target.evaluate(cast_like(drawn, like))

        def log_misfit(point: Point) -> Array:
            """The log of `q / f`, the inverse of the importance weight."""
            log_q = 0.0 if self.log_q is None else self.log_q(point.position)
            return as_scalar(log_q, "log_q", like) - target.logdensity(point)

        # The candidates do not depend on the members, so all are evaluated at once, and the loop
        # tracks only which point each member holds.
        offered = jax.vmap(candidate)(rows)
        points = jax.tree.map(lambda *x: jnp.concatenate(x), state.members, offered)
        misfits = jax.vmap(log_misfit)(points)

        def offer(carry: tuple[Array, Array], row: Any) -> tuple[tuple[Array, Array], Info]:
            (held, own), (number, misfit, point, (choice, decision)) = carry, row
            log_ratio, leaver = replacement(own, misfit, choice)
            info = accept_or_reject(decision, log_ratio, point, point)[1]
            leaves = info.accepted & (jnp.arange(members) == leaver)
            return (jnp.where(leaves, number, held), jnp.where(leaves, misfit, own)), info

        numbers = jnp.arange(len(misfits))
        (held, _), infos = lax.scan(
            offer,
            (numbers[:members], misfits[:members]),
            (numbers[members:], misfits[members:], offered, rows.uniform),
        )
        points = take(points, held)
        return Population(points), Info(
            acceptance_rate=infos.acceptance_rate.mean(),
            log_density=points.log_density[-1],
            faults=jnp.bitwise_or.reduce(infos.faults),
        )


def replacement(misfits: Array, candidate: Array, uniform: Array) -> tuple[Array, Array]:
    """The log probability of taking a candidate in, and the member that it would replace.

    The arguments are logs of `v = q / f`. The probability is the members' sum of `v`, over the sum
    of all but the least, the candidate's included.
    """
    top = misfits.max()
    shares, least = jnp.exp(misfits - top), jnp.argmin(misfits)
    # The least is masked, since subtracting it would cancel.
    kept = jnp.where(jnp.arange(len(misfits)) == least, 0, shares).sum()
    rest = jnp.logaddexp(jnp.log(kept), jnp.maximum(candidate, misfits.min()) - top)
    return jnp.log(shares.sum()) - rest, choose(uniform, shares)
