"""Metropolis-adjusted microcanonical dynamics: the kernel for hundreds of chains or more."""

import dataclasses
import math
from typing import Any, Self

import jax.numpy as jnp
from jax import lax

from jaxmc.core.arrays import Array, PyTree, namespace
from jaxmc.core.random import NoiseShape
from jaxmc.core.target import Point, Target, Unconstrained
from jaxmc.core.tuner import Tuner
from jaxmc.kernels.gradient.hmc import HMC, Flight
from jaxmc.tuning.ensemble import EnsembleTuner
from jaxmc.tuning.mixing import Mixing, persistence_across_chains

# The velocity's sphere has this many more dimensions than the target, along which the density is
# flat. Without them the dynamics do not exist on a line, and are stiff in a plane.
_SPARE = 2
_TOLERATED_FAILURES = 0.004
_LEAST_REJECTION, _MOST_REJECTION = 0.02, 0.15


class MAMS(HMC):
    """The Metropolis-adjusted microcanonical sampler (Robnik, Cohn-Gordon and Seljak, 2025).

    `HMC` at a constant speed: the gradient only turns the velocity, which allows longer steps.
    Reversible. A step costs `num_steps` gradients, the same in every chain, so none waits. With
    64 chains or more, warm-up reads its statistics across them and takes 100 steps. One step
    size serves the whole target, so it does badly in a funnel. Its settings are those of `HMC`.

    Attributes:
        floor: For warm-up alone. Below this log density every move uphill is accepted, which is
            not exact, but frees a chain that stands where the step is too long.
    """

    floor: Any = dataclasses.field(default=-math.inf, kw_only=True, repr=False)

    def fly(self, normal: Array, target: Unconstrained, state: Point, step_size: Array) -> Flight:
        dimensions = len(normal)
        stride = step_size * math.sqrt(dimensions)

        def turn(velocity: Array, point: Point, time: Array) -> tuple[Array, Array]:
            force = self.metric.pull(target.grad(point))
            return _turn(velocity, force * (time / (dimensions - 1)))

        def leap(index: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
            point, velocity, squeeze = carry
            # The half turns that end one leap and begin the next add up to a whole one.
            velocity, more = turn(velocity, point, jnp.where(index == 0, stride / 2, stride))
            point = target.evaluate(point.coordinates + stride * self.metric.push(velocity))
            return point, velocity, squeeze + more

        start = (state, normal[:-_SPARE] * lax.rsqrt(jnp.sum(normal**2)), jnp.zeros_like(stride))
        end, velocity, squeeze = lax.fori_loop(0, self.leaps, leap, start)
        work = (dimensions - 1) * (squeeze + turn(velocity, end, stride / 2)[1])
        # There is no kinetic energy to report: the work done takes its place in the accept test.
        gain = target.logdensity(end) - target.logdensity(state)
        is_rescued = (target.logdensity(state) < self.floor) & (gain > 0)
        return Flight(end, jnp.where(is_rescued, 0, gain - work))

    def noise_shape(self, target: Target, position: PyTree) -> NoiseShape:
        shape = super().noise_shape(target, position)
        return shape._replace(normals=shape.normals + _SPARE)

    def tuner(self) -> Tuner:
        return EnsembleTuner(**vars(super().tuner()))

    def default_step_size(self, size: int) -> float:
        return min(1.0, 2 / size**0.25)

    def default_acceptance(self, size: int) -> float:
        return 1 - _MOST_REJECTION

    def cautious_acceptance(self, failure_rate: Array) -> Array:
        # The goal may also fall again: with short windows, early failures are of the transient.
        xp = namespace(self, failure_rate)
        factor = xp.sqrt(_TOLERATED_FAILURES / xp.maximum(failure_rate, _TOLERATED_FAILURES / 2))
        rejection = (1 - self.target_acceptance) * xp.maximum(factor, 0.5)
        return 1 - xp.clip(rejection, _LEAST_REJECTION, _MOST_REJECTION)

    def with_length(self, unset: frozenset[str], mixing: Mixing | None) -> Self:
        if mixing is None and "num_steps" in unset:
            return self.replace(num_steps=jnp.int32(2))
        return super().with_length(unset, mixing)

    def wanted_steps(self, mixing: Mixing) -> Array:
        xp = namespace(mixing.draws)
        rows = mixing.draws.reshape(-1, mixing.chains, mixing.draws.shape[1])
        # A curved direction is longer than it is wide, which shows as a slow coordinate.
        slowness = (
            xp.clip((persistence_across_chains(rows, mixing.window) - 0.5) / 0.3, 0, 1)
            * mixing.is_alone
        )
        length = xp.pi / 2 * xp.maximum(mixing.reach, 1) * (1 + slowness)
        return xp.maximum(xp.round(length / self.step_size), 1)


def _turn(velocity: Array, push: Array) -> tuple[Array, Array]:
    """Solve `du/dt = push - (push . u) u` exactly for unit time, on the unit sphere.

    Returns:
        The velocity, and the log of the factor by which lengths on the sphere shrink there.
    """
    strength = jnp.sqrt(jnp.sum(push**2))
    inverse = jnp.where(strength > 0, 1 / strength, 0)
    cosine = jnp.clip(jnp.sum(push * velocity) * inverse, -1, 1)
    # cosh and sinh of the strength, in a form that neither overflows nor cancels.
    lost = -jnp.expm1(-strength)
    excess = (cosine - 1) * lost * (1 - lost / 2)
    # Head-on against a huge force it can round to -1, and any point would then be accepted.
    excess = jnp.maximum(excess, 8 * jnp.finfo(excess.dtype).eps - 1)
    along = lost * (1 + (cosine - 1) * lost / 2) * inverse
    turned = ((1 - lost) / (1 + excess)) * velocity + (along / (1 + excess)) * push
    return turned, strength + jnp.log1p(excess)
