"""Adaptive direction sampling."""

from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxmc.core.arrays import Array, Scalar
from jaxmc.core.checks import count
from jaxmc.core.info import Info
from jaxmc.core.lockstep import repeat
from jaxmc.core.random import Noise, NoiseShape
from jaxmc.core.struct import static
from jaxmc.core.target import Point, Unconstrained
from jaxmc.kernels.population.anchored import AnchoredKernel, rescaled
from jaxmc.tuning.population import usual_scale

# The largest `log |r|` of a jump.
_LONGEST = 5.0
_MAX_TRIES = 1024


class Snooker(AnchoredKernel):
    """The snooker move (Gilks, Roberts and George, 1994): another member is the anchor.

    It leaves the product of the target over its members invariant, and mixes equally well under
    any linear map of the coordinates. A step costs `tries` density calls for each member, and no
    gradient. A member needs about `8 d` steps for an independent draw, so past a few dozen
    dimensions prefer `NUTS`. It crosses between modes only in a few dimensions.

    Its other settings are those of `AnchoredKernel`. In a short step `log r` is uniform. Without
    warm-up, `scale=None` is the one that suits a normal of the same dimension.

    Attributes:
        tries: Metropolis steps on each line. Short steps alternate with jumps, which may pass the
            anchor. The acceptance rate is that of the short ones.
    """

    tries: int = static(default=3, kw_only=True)

    def validate(self) -> None:
        super().validate()
        count("tries", self.tries, 1, _MAX_TRIES)

    def default_scale(self, size: int) -> float:
        return usual_scale(size)

    def line_noise(self, dtype: Any) -> NoiseShape:
        return line_noise(self.tries, dtype)

    def along_line(
        self, noise: Noise, view: Unconstrained, point: Point, anchor: Array
    ) -> tuple[Point, Info]:
        return walk_line(noise, view, point, anchor, self.scale)


def line_noise(tries: int, dtype: Any) -> NoiseShape:
    """What `walk_line` needs for this many tries."""
    return NoiseShape(uniforms=3, dtype=dtype).times(tries)


def walk_line(
    noise: Noise, view: Unconstrained, point: Point, anchor: Array, scale: Scalar
) -> tuple[Point, Info]:
    """Steps that keep `|r| ** (d - 1) f(z + r (x - z))` invariant, for `r` on the whole line."""
    tries = len(noise.uniform) // 3
    rows, short = noise.rows(tries).uniform, jnp.log(scale)

    def step(index: Array, carry: tuple[Point, Array, Array]) -> tuple[Point, Array, Array]:
        point, rates, faults = carry
        kind, length, decision = lax.dynamic_index_in_dim(rows, index, keepdims=False)
        is_short = index % 2 == 0
        # One uniform gives a jump its side and its reach, from a short step's up to the longest.
        side = jnp.where(is_short, 0, 2 * kind - 1)
        reach = short * jnp.exp(jnp.abs(side) * jnp.log(_LONGEST / short))
        ratio = jnp.where(side < 0, -1, 1) * jnp.exp(reach * (2 * length - 1))
        # The proposal is symmetric in log |r|, whose density has one more power of |r|.
        point, info = rescaled(decision, view, point, anchor, ratio, anchor.size)
        # A jump may land where the density overflows, and that is no fault of the density's.
        found = jnp.where(is_short, info.faults, 0)
        return point, rates + is_short * info.acceptance_rate, faults | found

    carry = (point, jnp.zeros_like(point.log_density), jnp.int32(0))
    point, rates, faults = repeat(tries, step, carry)
    return point, Info(rates / ((tries + 1) // 2), faults=faults)
