"""Weighing and resampling particles."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxmc.core.arrays import Array

_LOG_SMALLEST_STEP, _BISECTIONS = -60.0, 14


def next_beta(beta: Array, slopes: Array, ess_share: Array) -> Array:
    """The highest inverse temperature, up to 1, at which the weights are worth this share.

    Particles outside the target's support are lost by any step at all, so they do not count.
    """
    gaps, alive = slopes - slopes.max(), jnp.isfinite(slopes).sum(dtype=slopes.dtype)

    def is_affordable(log_share: Array) -> Array:
        weights = jnp.exp((1 - beta) * jnp.exp(log_share) * gaps)
        return (ess_share * alive * jnp.sum((weights / weights.sum()) ** 2) <= 1) | (alive == 0)

    def bisect(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        fits = is_affordable(middle)
        return jnp.where(fits, middle, ends[0]), jnp.where(fits, ends[1], middle)

    zero = jnp.zeros_like(beta)
    log_share = lax.fori_loop(0, _BISECTIONS, bisect, (zero + _LOG_SMALLEST_STEP, zero))[0]
    return jnp.where(is_affordable(zero), 1, beta + (1 - beta) * jnp.exp(log_share))


def systematic(uniform: Array, log_weights: Array) -> Array:
    """A parent for each place, in order. Each has its expected number of children, within one."""
    size, edges = len(log_weights), jnp.cumsum(jax.nn.softmax(log_weights))
    # A parallel sum can round upwards across a weight of zero, which must have no child.
    edges = lax.cummax(jnp.where(log_weights > -jnp.inf, edges, 0))
    ends = jnp.minimum(jnp.floor(edges / edges[-1] * size + uniform), size).astype(jnp.int32)
    return jnp.cumsum(jnp.zeros(size, jnp.int32).at[ends].add(1, mode="drop"))
