"""Elliptical slice sampling."""

from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmc.core.accept import guard
from jaxmc.core.arrays import Array, PyTree, is_traced, matmul, namespace, select
from jaxmc.core.checks import require
from jaxmc.core.info import Fault, Info, faults_at
from jaxmc.core.lockstep import any_chain
from jaxmc.core.random import Noise, NoiseShape, threefry, unit_interval
from jaxmc.core.target import Point, Target
from jaxmc.kernels.euclidean import RealKernel
from jaxmc.kernels.slice.line import MAX_REJECTIONS


class _Search(NamedTuple):
    ticks: Array  # the same in all chains of a batch
    searching: Array
    angle: Array
    sine_and_cosine: tuple[Array, Array]  # made a tick ahead, or XLA would make them for each entry
    low: Array
    high: Array
    point: Point
    faults: Array


class EllipticalSlice(RealKernel):
    """Slice sampling on an ellipse through a draw of a normal prior (Murray et al., 2010).

    Reversible for any target on real arrays. The target is the whole density, prior included. A
    step costs a few density calls and no gradient, and there is nothing to tune. It mixes slowly
    when the data pin down much more than the prior does.

    Args:
        mean: The prior's, in unconstrained coordinates: one number or `[d]`.
        covariance: The prior's: one variance, `[d]` variances, or a matrix.
    """

    mean: Any
    factor: Any
    inverse: Any

    uses_gradient: ClassVar[bool] = False

    def __init__(self, mean: Any = 0.0, covariance: Any = 1.0) -> None:
        xp = namespace(covariance)
        covariance = xp.asarray(covariance, float)
        if covariance.ndim < 2:
            require(
                "covariance", covariance, "positive and finite", lambda x: (x > 0) & (x < np.inf)
            )
            factor = xp.sqrt(covariance)
            inverse = 1 / factor
        else:
            factor = _cholesky(covariance)
            inverse = xp.linalg.inv(factor)
        vars(self).update(mean=namespace(mean).asarray(mean, float), factor=factor, inverse=inverse)
        self.validate()

    def validate(self) -> None:
        require("mean", self.mean, "finite", np.isfinite)

    def noise_shape(self, target: Target, position: PyTree) -> NoiseShape:
        shape = super().noise_shape(target, position)
        for name, value, rank in (("mean", self.mean, 1), ("covariance", self.factor, 2)):
            if jnp.ndim(value) > rank or set(jnp.shape(value)) - {shape.normals}:
                raise ValueError(
                    f"{name} has shape {jnp.shape(value)}, but the target has {shape.normals} "
                    "dimensions."
                )
        return shape._replace(uniforms=2, words=2)

    def move(self, noise: Noise, target: Target, state: Point) -> tuple[Point, Info]:
        view, dtype = target.unconstrained(state.position, False), state.coordinates.dtype
        mean, factor, inverse = (
            jnp.asarray(x, dtype) for x in (self.mean, self.factor, self.inverse)
        )
        times = matmul if factor.ndim == 2 else jnp.multiply
        here, there = state.coordinates - mean, times(factor, noise.normal)
        white = times(inverse, here)
        squares, cross = jnp.sum(noise.normal**2 - white**2), jnp.sum(white * noise.normal)
        depth = jnp.log(noise.uniform[0])

        def tick(search: _Search) -> _Search:
            sin, cos = search.sine_and_cosine
            # Written as a change, it returns to exactly the same point as the angle vanishes.
            trial = view.evaluate(state.coordinates + (here * (cos - 1) + there * sin))
            prior_fall = sin * (sin * squares / 2 + cos * cross)
            rise = guard(view.logdensity(trial) - view.logdensity(state) + prior_fall, trial)
            inside = (rise > depth) | (trial.coordinates == state.coordinates).all()
            low = jnp.where(search.angle < 0, search.angle, search.low)
            high = jnp.where(search.angle < 0, search.high, search.angle)
            uniform = unit_interval(*threefry(noise.words, search.ticks, jnp.uint32(0)), dtype)
            angle = low + uniform * (high - low)
            return _Search(
                ticks=search.ticks + 1,
                searching=search.searching & ~inside,
                angle=angle,
                sine_and_cosine=(jnp.sin(angle), jnp.cos(angle)),
                low=low,
                high=high,
                point=select(search.searching & inside, trial, search.point),
                faults=search.faults | jnp.where(search.searching, faults_at(trial), 0),
            )

        angle = 2 * np.pi * noise.uniform[1].astype(dtype)
        end = lax.while_loop(
            lambda search: any_chain(search.searching) & (search.ticks <= MAX_REJECTIONS),
            tick,
            _Search(
                *(jnp.uint32(0), jnp.bool_(True), angle, (jnp.sin(angle), jnp.cos(angle))),
                *(angle - 2 * np.pi, angle, state, jnp.int32(0)),
            ),
        )
        faults = end.faults | jnp.where(end.searching, jnp.int32(Fault.LOOP_CAP), 0)
        return end.point, Info(log_density=end.point.log_density, faults=faults)


def _cholesky(covariance: Any) -> Any:
    if is_traced(covariance):
        return jnp.linalg.cholesky(covariance)
    try:
        if covariance.ndim == 2 and np.allclose(
            covariance, covariance.T, 1e-3, 1e-5 * covariance.max()
        ):
            return np.linalg.cholesky(covariance)
    except ValueError:
        pass
    raise ValueError(
        "covariance must be a symmetric, positive definite matrix. If rounding spoils that, add a "
        "little to its diagonal."
    )
