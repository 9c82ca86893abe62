"""Hamiltonian dynamics in whitened coordinates, where the momentum is a standard normal."""

from typing import NamedTuple

import jax.numpy as jnp

from jaxmc.core.arrays import Array, namespace
from jaxmc.core.info import Info
from jaxmc.core.metric import Metric
from jaxmc.core.target import Point, Unconstrained
from jaxmc.kernels.euclidean import EuclideanKernel

# An energy error beyond this means that the integrator has left the true path.
DIVERGENCE = 1000.0
# Divergences are too rare to tune by. Errors of this size are not, they never occur on a normal
# target, and while they stay under the tolerated share divergences hardly do.
_NEAR_DIVERGENCE, _TOLERATED = 10.0, 0.01
_LEAST_REJECTION = 0.02


class Phase(NamedTuple):
    """What the integrator carries. `force` is the whitened gradient."""

    coordinates: Array
    momentum: Array
    force: Array


class Dynamics(NamedTuple):
    """The flow of one target under one metric."""

    target: Unconstrained
    metric: Metric

    def launch(self, point: Point, momentum: Array) -> Phase:
        return Phase(point.coordinates, momentum, self.metric.pull(self.target.grad(point)))

    def leapfrog(self, phase: Phase, step_size: Array) -> tuple[Phase, Point]:
        """Half a kick, a drift, half a kick. It costs one gradient."""
        momentum = phase.momentum + step_size / 2 * phase.force
        point = self.target.evaluate(phase.coordinates + step_size * self.metric.push(momentum))
        force = self.metric.pull(self.target.grad(point))
        return Phase(point.coordinates, momentum + step_size / 2 * force, force), point

    def energy(self, point: Point, momentum: Array) -> Array:
        return jnp.sum(momentum**2) / 2 - self.target.logdensity(point)


class HamiltonianKernel(EuclideanKernel):
    """What `HMC` and `NUTS` share."""

    def default_step_size(self, size: int) -> float:
        return 1.2 / size**0.25

    def default_acceptance(self, size: int) -> float:
        return 0.8

    def failed(self, info: Info) -> Array:
        return info.energy_error > _NEAR_DIVERGENCE

    def cautious_acceptance(self, failure_rate: Array) -> Array:
        # Failures fall about as the square of the rejection rate.
        xp = namespace(self, failure_rate)
        rejection = (1 - self.target_acceptance) / xp.sqrt(xp.maximum(failure_rate / _TOLERATED, 1))
        return 1 - xp.maximum(rejection, _LEAST_REJECTION)
