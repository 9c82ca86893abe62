"""What a step reports."""

import enum
from typing import Any

import jax.numpy as jnp

from jaxmc.core.arrays import Array
from jaxmc.core.struct import Struct
from jaxmc.core.target import Point


class Fault(enum.IntFlag):
    """The bits of `Info.faults`: what was wrong at a point that a step tried."""

    ZERO_DENSITY = 1
    NAN_DENSITY = 2
    INFINITE_DENSITY = 4
    NAN_GRADIENT = 8


def faults_at(point: Point) -> Array:
    """The `Fault` bits of one point."""
    value = point.log_density
    bad_gradient = False if point.gradient is None else ~jnp.isfinite(point.gradient).all()
    faults = jnp.where(bad_gradient, int(Fault.NAN_GRADIENT), 0)
    faults = jnp.where(value == -jnp.inf, int(Fault.ZERO_DENSITY), faults)
    faults = jnp.where(value == jnp.inf, int(Fault.INFINITE_DENSITY), faults)
    return jnp.where(jnp.isnan(value), int(Fault.NAN_DENSITY), faults).astype(jnp.int32)


class Info(Struct):
    """The statistics of one step. A kernel leaves at `None` those that it does not have.

    Attributes:
        acceptance_rate: The probability of accepting; for `NUTS`, its mean over the trajectory.
        accepted: Whether a proposal was taken.
        log_density: The user's log density at the new state.
        faults: The `Fault` bits of the points tried.
        num_gradients: Gradient evaluations.
        energy: The Hamiltonian at the new state.
        energy_error: Its largest rise along the trajectory.
        diverging: Whether the energy error was huge or not finite.
        tree_depth: How many times the trajectory doubled.
        truncated: Whether the trajectory was cut off by its limit.
    """

    acceptance_rate: Any = None
    accepted: Any = None
    log_density: Any = None
    faults: Any = None
    num_gradients: Any = None
    energy: Any = None
    energy_error: Any = None
    diverging: Any = None
    tree_depth: Any = None
    truncated: Any = None
