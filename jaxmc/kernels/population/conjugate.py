"""Conjugate-gradient Monte Carlo."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxmc.core.arrays import Array, take
from jaxmc.core.checks import count
from jaxmc.core.info import Info
from jaxmc.core.lockstep import repeat
from jaxmc.core.metric import Metric
from jaxmc.core.struct import static
from jaxmc.core.target import Point, Target, Unconstrained
from jaxmc.kernels.gradient.mala import MALA
from jaxmc.kernels.population.snooker import Snooker

_MAX_ASCENTS = 1024
# A line search goes at most this many times as far as its probe.
_MAX_EXTRAPOLATION = 8.0


class ConjugateGradientMC(Snooker):
    """Snooker moves whose anchors have climbed from other members (Liu, Liang and Wong, 2000).

    It leaves the product of the target over its members invariant. Lines through the modes let a
    member jump between them, though rarely in more than a few dimensions: there prefer
    `ParallelTempering`. For each member a step costs `ascents + 2` gradients, `tries` density
    calls, and a step of `kernel`.

    Anchors that reach the same mode would hold each member on one ray, so each also moves by
    itself: `kernel=None` is `MALA()`. Its other settings are those of `Snooker`.

    Attributes:
        ascents: Conjugate-gradient steps from a member to its anchor, in the metric of `kernel`.
    """

    ascents: int = static(default=2, kw_only=True)

    def validate(self) -> None:
        super().validate()
        count("ascents", self.ascents, 1, _MAX_ASCENTS)

    @property
    def local(self) -> Any:
        return self.kernel or MALA()

    def anchors(self, target: Target, others: Point) -> tuple[Array, Info]:
        one = take(others, 0)
        view = target.unconstrained(one.position, gradient=True)
        metric = self.local.with_defaults(one).metric
        peaks = jax.vmap(lambda x: ascended(view, metric, x, self.ascents))(others.coordinates)
        return peaks, Info(num_gradients=jnp.int32(len(peaks) * (self.ascents + 1)))


def ascended(view: Unconstrained, metric: Metric, start: Array, ascents: int) -> Array:
    """Polak-Ribiere steps uphill, at one gradient each. If they fail, the start.

    Each line search is a secant through one probe, and the slope at its end is interpolated. On a
    normal target that is exact, and elsewhere any anchor is valid.
    """

    def ascend(_: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        x, slope, direction = carry  # the last two are whitened, and zero at first
        probe = direction / jnp.maximum(jnp.sqrt(jnp.mean(direction**2)), 1)
        step = metric.push(probe)
        change = metric.pull(view.evaluate(x + step).gradient) - slope
        bend = -jnp.sum(change * probe)
        reach = jnp.where(bend > 0, jnp.sum(slope * probe) / bend, 1)
        reach = jnp.clip(reach, 0, _MAX_EXTRAPOLATION)
        new, steepness = slope + reach * change, jnp.sum(slope**2)
        memory = jnp.where(steepness > 0, jnp.sum(new * (new - slope)) / steepness, 0)
        return x + reach * step, new, new + jnp.maximum(memory, 0) * direction

    zero = jnp.zeros_like(start)
    end = repeat(ascents + 1, ascend, (start, zero, zero))[0]
    return jnp.where(jnp.isfinite(end).all(), end, start)
