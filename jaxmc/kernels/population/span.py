"""Moves along lines through members never leave their affine hull, so they must span the space."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmc.core.arrays import AnyArray, Array, namespace
from jaxmc.core.target import Unconstrained

_MAX_SHRINKS = 40
# An offset is small enough once the log density falls by less than this.
_MAX_FALL = 1.0


def spread(view: Unconstrained, origins: Array) -> Array:
    """Coordinates `[member, d]` near these, which span the space even if all origins are equal.

    The last member stays. The others step along the axes in turn, by at most one unit. A step that
    loses too much density is shortened and reversed, so that it also leaves a wall or a corner.
    """
    (members, size), dtype = origins.shape, origins.dtype
    number = np.arange(members)
    lengths = (-1.0) ** (number // size) * (1 - number / members) ** 0.5

    def displace(origin: Array, axis: AnyArray, length: AnyArray) -> Array:
        # Below this, rounding would take the offset away again.
        shortest = 16 * jnp.finfo(dtype).eps * jnp.abs(origin[axis])

        def moved(length: Array) -> Array:
            return origin + jnp.where(jnp.arange(size) == axis, length, 0)

        def attempt(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            """Attempt zero is at the origin, and only finds the density to compare with."""
            index, length, floor, _ = carry
            length = jnp.copysign(jnp.maximum(jnp.abs(length), shortest), length)
            value = view.logdensity(view.evaluate(moved(jnp.where(index == 0, 0, length))))
            is_near = (value > floor) | (jnp.abs(length) <= shortest)
            found = (index > 0) & jnp.isfinite(value) & is_near
            length = jnp.where(found | (index == 0), length, -length / 4)
            return index + 1, length, jnp.where(index == 0, value - _MAX_FALL, floor), found

        _, length, _, found = lax.while_loop(
            lambda carry: ~carry[-1] & (carry[0] < _MAX_SHRINKS),
            attempt,
            (jnp.int32(0), length, jnp.zeros((), dtype), False),
        )
        return moved(jnp.where(found, length, 0))

    others = jax.vmap(displace)(origins[:-1], number[:-1] % size, lengths[:-1].astype(dtype))
    return jnp.concatenate([others, origins[-1:]])


def affine_rank(coordinates: AnyArray) -> AnyArray:
    """The dimension of the hull of `[member, d]`, not counting what rounding alone could add.

    Members that are not finite count as spanning, since they have a fault of their own to report.
    """
    xp, (members, size) = namespace(coordinates), coordinates.shape
    coordinates = xp.asarray(coordinates)
    is_finite, info = xp.isfinite(coordinates).all(), np.finfo(coordinates.dtype)
    coordinates = xp.where(is_finite, coordinates, 0)
    offsets = (coordinates - coordinates[0]) / xp.maximum(xp.abs(coordinates).max(0), info.tiny)
    widths = xp.linalg.svd(offsets, compute_uv=False)
    rounding = 2 * info.eps * (members**0.5 + size**0.5 + widths[0])
    return xp.where(is_finite, (widths > rounding).sum(), size)
