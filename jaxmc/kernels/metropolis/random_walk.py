"""Random-walk Metropolis, on all coordinates at once or on one at a time."""

from typing import ClassVar

import jax.numpy as jnp
from jax import lax

from jaxmc.core.accept import accept_or_reject
from jaxmc.core.arrays import Array, PyTree
from jaxmc.core.info import Info
from jaxmc.core.lockstep import repeat
from jaxmc.core.random import Noise, NoiseShape
from jaxmc.core.target import Point, Target, Unconstrained
from jaxmc.kernels.euclidean import EuclideanKernel


class RandomWalk(EuclideanKernel):
    """Gaussian random-walk Metropolis (Metropolis et al., 1953).

    Reversible for any target on real arrays. A step costs one density call and no gradient. An
    independent draw takes about `3 d` steps, so past a few dozen dimensions prefer `NUTS`.
    Its settings are those of `EuclideanKernel`.
    """

    uses_gradient: ClassVar[bool] = False

    def transition(self, noise: Noise, target: Unconstrained, state: Point) -> tuple[Point, Info]:
        proposal, log_ratio = self.trial(noise.normal, target, state)
        return accept_or_reject(noise.uniform[0], log_ratio, proposal, state)

    def trial(self, jump: Array, target: Unconstrained, origin: Point) -> tuple[Point, Array]:
        """The proposal at this whitened jump, and its log Hastings ratio."""
        proposal = target.evaluate(origin.coordinates + self.step_size * self.metric.push(jump))
        return proposal, target.logdensity(proposal) - target.logdensity(origin)

    def default_step_size(self, size: int) -> float:
        return 2.38 / size**0.5

    def default_acceptance(self, size: int) -> float:
        return 0.234 + 0.206 / size

    def steps_per_draw(self, size: int) -> int:
        return min(3 + size, 100)


class CoordinateWalk(RandomWalk):
    """A random walk along each axis of the metric in turn (Metropolis et al., 1953).

    It leaves any target on real arrays invariant, but is not reversible. A step costs `d` density
    calls. With `metric="diagonal"` the axes are the coordinates, each with its own tuned scale.
    It mixes slowly if the target is strongly correlated across those axes.
    """

    def transition(self, noise: Noise, target: Unconstrained, state: Point) -> tuple[Point, Info]:
        size = noise.normal.size

        def visit(axis: Array, carry: tuple[Point, Array, Array]) -> tuple[Point, Array, Array]:
            state, rates, faults = carry
            jump = jnp.where(jnp.arange(size) == axis, noise.normal, 0)
            proposal, log_ratio = self.trial(jump, target, state)
            uniform = lax.dynamic_index_in_dim(noise.uniform, axis, keepdims=False)
            state, info = accept_or_reject(uniform, log_ratio, proposal, state)
            return state, rates + info.acceptance_rate, faults | info.faults

        carry = (state, jnp.zeros_like(state.log_density), jnp.int32(0))
        state, rates, faults = repeat(size, visit, carry)
        return state, Info(rates / size, log_density=state.log_density, faults=faults)

    def noise_shape(self, target: Target, position: PyTree) -> NoiseShape:
        shape = super().noise_shape(target, position)
        return shape._replace(uniforms=shape.normals)

    def default_step_size(self, size: int) -> float:
        return super().default_step_size(1)

    def default_acceptance(self, size: int) -> float:
        return super().default_acceptance(1)

    def steps_per_draw(self, size: int) -> int:
        return super().steps_per_draw(1)
