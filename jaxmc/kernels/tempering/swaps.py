"""Exchanges between neighbouring rungs. They read each state's slope, and call no density."""

import jax.numpy as jnp
from jax import lax

from jaxmc.core.accept import METROPOLIS
from jaxmc.core.arrays import Array
from jaxmc.core.lockstep import repeat
from jaxmc.tuning.spacing import swap_log_ratios


def even_odd(uniforms: Array, betas: Array, slopes: Array, is_odd: Array) -> Array:
    """For each rung, the rung whose state it gets, after all even or all odd pairs have tried."""
    chances = METROPOLIS(swap_log_ratios(betas, slopes))
    swapped = (jnp.arange(len(chances)) % 2 == is_odd) & (uniforms < chances)
    step = swapped.astype(jnp.int32)
    return jnp.arange(len(betas), dtype=jnp.int32) + jnp.pad(step, (0, 1)) - jnp.pad(step, (1, 0))


def random_neighbours(uniforms: Array, betas: Array, slopes: Array) -> Array:
    """The same after as many tries as rungs, each of a random rung with a random neighbour."""
    rungs, (choices, tests) = len(betas), uniforms.reshape(2, -1)
    # Either rung of a pair may choose it, and a rung at an end has no other choice.
    pairs = jnp.clip(((choices * 2 * rungs).astype(jnp.int32) - 1) // 2, 0, rungs - 2)

    def attempt(turn: Array, order: Array) -> Array:
        both = lax.dynamic_slice_in_dim(order, pairs[turn], 2)
        log_ratio = swap_log_ratios(lax.dynamic_slice_in_dim(betas, pairs[turn], 2), slopes[both])
        both = jnp.where(tests[turn] < METROPOLIS(log_ratio), both[::-1], both)
        return lax.dynamic_update_slice_in_dim(order, both, pairs[turn], 0)

    return repeat(rungs, attempt, jnp.arange(rungs, dtype=jnp.int32))
