"""Slice sampling when the user can draw from the slice."""

from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp

from jaxmc.core.accept import accept_or_reject
from jaxmc.core.arrays import Array, PyTree
from jaxmc.core.checks import require_functions
from jaxmc.core.info import Fault, Info
from jaxmc.core.kernel import Kernel
from jaxmc.core.keyed import with_flat_bits
from jaxmc.core.position import as_arrays, cast_like, matched, precision, widened
from jaxmc.core.random import Noise, NoiseShape
from jaxmc.core.target import Point, Target


class ExactSlice(Kernel):
    """Draw a height under the density, then a uniform point of the set above it (Neal, 2003).

    Reversible, on real or discrete states, if `draw` is right. A step costs one density call, and a
    draw that falls below the height is rejected and reported. The height moves by only about one
    a step, so in `d` dimensions an independent draw takes about `d` steps.

    Attributes:
        draw: `draw(key, log_height, position, *args)` returns a uniform draw of
            `{x: logdensity(x) > log_height}`. In `Gibbs` it gets the whole position, and returns
            its own block.
    """

    draw: Callable[..., PyTree]

    knows_target: ClassVar[bool] = True

    def validate(self) -> None:
        require_functions(draw=self.draw)

    def conform(self, target: Target, position: PyTree) -> PyTree:
        position = as_arrays(position)
        drawn = jax.eval_shape(
            lambda *inputs: self._draw(jax.random.key(0), jnp.zeros(()), *inputs),
            *(position, target.whole(position), target.args),
        )
        return widened(position, drawn)

    def noise_shape(self, target: Target, position: PyTree) -> NoiseShape:
        return NoiseShape(uniforms=1, words=2, dtype=precision(position))

    def move(self, noise: Noise, target: Target, state: Point) -> tuple[Point, Info]:
        own, uniform = state.position, noise.uniform[0]
        height = target.logdensity(state) + jnp.log(uniform)
        whole = target.whole(own)
        drawn = with_flat_bits(lambda: self._draw(noise.key, height, own, whole, target.args))
        proposal = target.evaluate(cast_like(drawn, own))
        # With the height's own uniform, the accept test asks whether the draw is in the slice.
        log_ratio = target.logdensity(proposal) - target.logdensity(state)
        state, info = accept_or_reject(uniform, log_ratio, proposal, state)
        rounding = 100 * jnp.finfo(height.dtype).eps * (1 + jnp.abs(height))
        is_near = target.logdensity(proposal) > height - rounding
        faults = info.faults | jnp.where(is_near, 0, jnp.int32(Fault.BAD_DRAW))
        return state, Info(accepted=info.accepted, log_density=state.log_density, faults=faults)

    def _draw(self, key: Array, height: Array, own: PyTree, whole: PyTree, args: PyTree) -> PyTree:
        return matched(self.draw(key, height, whole, *args), own, "The draw from the slice")
