"""Hit-and-run: a random direction, then a distance along it."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmc.core.accept import accept_or_reject
from jaxmc.core.arrays import Array, PyTree, matmul, namespace
from jaxmc.core.checks import require
from jaxmc.core.info import Fault, Info
from jaxmc.core.random import Noise, NoiseShape
from jaxmc.core.struct import Struct
from jaxmc.core.target import Point, Target, Unconstrained
from jaxmc.core.tuner import Tuner
from jaxmc.kernels.euclidean import EuclideanKernel


class HitAndRun(EuclideanKernel):
    """Metropolis along a uniform direction of the metric (Smith, 1984; Chen and Schmeiser, 1993).

    Reversible. A step costs one density call, and an independent draw takes several times `d`
    steps. The distance is normal with the standard deviation `step_size`, or uniform on a chord.
    It does badly on a long, thin target until the metric fits it, and in many dimensions.

    Attributes:
        chord: For a target that is `-inf` outside a bounded convex body, such as a `Polytope`.
            `chord(x, direction)` returns the least and the greatest `t` that keep
            `x + t * direction` inside. On a uniform target every proposal is then accepted.
    """

    chord: Callable[[PyTree, PyTree], tuple[Any, Any]] | None = dataclasses.field(
        default=None, kw_only=True
    )

    uses_gradient: ClassVar[bool] = False

    def validate(self) -> None:
        super().validate()
        if self.chord is not None and (
            not callable(self.chord) or isinstance(self.chord, Polytope)
        ):
            raise ValueError(f"chord must be a function, such as polytope.chord; got {self.chord}.")

    def transition(self, noise: Noise, target: Unconstrained, state: Point) -> tuple[Point, Info]:
        axis = noise.normal[1:]
        direction = self.metric.push(axis * lax.rsqrt(jnp.sum(axis**2)))
        distance, is_sound = self.step_size * noise.normal[0], jnp.bool_(True)
        if self.chord is not None:
            if any(target.space.constraints):
                raise ValueError("A chord cannot be used with constraints. Put them in its body.")
            low, high = self.chord(state.position, target.space.constrain(direction)[0])
            # Rounding may leave a point just outside its own chord.
            slack = 1e-3 * (high - low)
            is_sound = jnp.isfinite(slack) & (low <= slack) & (high >= -slack)
            distance = jnp.where(is_sound, low + noise.uniform[1] * (high - low), 0)
        proposal = target.evaluate(state.coordinates + distance.astype(axis.dtype) * direction)
        log_ratio = target.logdensity(proposal) - target.logdensity(state)
        state, info = accept_or_reject(noise.uniform[0], log_ratio, proposal, state)
        fault = jnp.where(is_sound, 0, jnp.int32(Fault.BAD_DRAW))
        return state, info.replace(faults=info.faults | fault)

    def noise_shape(self, target: Target, position: PyTree) -> NoiseShape:
        shape = super().noise_shape(target, position)
        return shape._replace(normals=shape.normals + 1, uniforms=1 + (self.chord is not None))

    def tuner(self) -> Tuner:
        tuner: Any = super().tuner()
        return tuner.replace(unset=tuner.unset - {"step_size"}) if self.chord else tuner

    def default_step_size(self, size: int) -> float:
        return 2.4

    def default_acceptance(self, size: int) -> float:
        return 0.44

    def steps_per_draw(self, size: int) -> int:
        return min(3 + 2 * size, 100)


class Polytope(Struct):
    """The set `matrix @ x <= bounds`. Called on a vector, it is the uniform log density on it.

    Attributes:
        matrix: `[faces, d]`.
        bounds: `[faces]`.
    """

    matrix: Any
    bounds: Any

    def __post_init__(self) -> None:
        matrix, bounds = (namespace(x).asarray(x, float) for x in (self.matrix, self.bounds))
        if matrix.ndim != 2 or bounds.shape != matrix.shape[:1]:
            raise ValueError(
                f"A Polytope needs a matrix [faces, d] and bounds [faces]; got the shapes "
                f"{matrix.shape} and {bounds.shape}."
            )
        require("matrix", matrix, "finite", np.isfinite)
        require("bounds", bounds, "finite", np.isfinite)
        vars(self).update(matrix=matrix, bounds=bounds)

    def __call__(self, x: Array) -> Array:
        return jnp.where((self._slack(x) >= 0).all(), 0.0, -jnp.inf)

    def chord(self, x: Array, direction: Array) -> tuple[Array, Array]:
        """The least and the greatest `t` for which `x + t * direction` is inside."""
        rate = matmul(jnp.asarray(self.matrix, x.dtype), direction)
        reach = self._slack(x) / rate
        return jnp.where(rate < 0, reach, -jnp.inf).max(), jnp.where(rate > 0, reach, jnp.inf).min()

    def _slack(self, x: Array) -> Array:
        if jnp.shape(x) != self.matrix.shape[1:]:
            raise ValueError(
                f"The Polytope has {self.matrix.shape[1]} dimensions; the position has shape "
                f"{jnp.shape(x)}."
            )
        dtype = jnp.result_type(x, float)
        return jnp.asarray(self.bounds, dtype) - matmul(jnp.asarray(self.matrix, dtype), x)
