"""Bringing a point up to date when it passes from one kernel to another.

A field that is out of date is `None`, so what must be evaluated again is known while tracing.
"""

import enum

import jax.numpy as jnp

from jaxmc.core.info import Fault, Info
from jaxmc.core.target import Point, Target


class Cache(enum.IntEnum):
    """How much of a `Point` a kernel reads and keeps valid. Each level includes those before."""

    POSITION = 0
    DENSITY = 1
    COORDINATES = 2
    GRADIENT = 3


def catch_up(cache: Cache, target: Target, point: Point) -> tuple[Point, Info]:
    """The point with exactly these fields, for at most one density call, and that call's `Info`."""
    position, is_stale = point.position, point.log_density is None
    if cache == Cache.POSITION:
        return Point(position, None), Info()
    needs_gradient = cache == Cache.GRADIENT and point.gradient is None
    if cache == Cache.DENSITY:
        point = target.evaluate(position) if is_stale else point.at(position)
    else:
        view = target.unconstrained(position, cache == Cache.GRADIENT)
        if point.coordinates is None:
            coordinates = view.space.unconstrain(position)
            log_jacobian = view.space.constrain(coordinates)[1]
            point = point.replace(coordinates=coordinates, log_jacobian=log_jacobian)
        if is_stale or needs_gradient:
            point = view.evaluate(point.coordinates).replace(position=position)
        elif cache == Cache.COORDINATES:
            point = point.replace(gradient=None, term_gradients=None)
    # Only an exact draw leaves the density unknown, and nothing has checked where it landed.
    fault = jnp.where(jnp.isfinite(point.log_density), 0, jnp.int32(Fault.BAD_DRAW))
    return point, Info(
        faults=fault if is_stale else None, num_gradients=jnp.int32(1) if needs_gradient else None
    )
