"""The minimal standard generator (Park and Miller, 1988). For teaching: its period is short."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.core.arrays import Array, blank_unless, namespace
from jaxmc.core.checks import count
from jaxmc.direct.checks import verify

_MULTIPLIER, _MODULUS = 16807, 2**31 - 1
_QUOTIENT, _REMAINDER = divmod(_MODULUS, _MULTIPLIER)


def minimal_standard(seed: int | Array, draws: int) -> Array:
    """The states that follow `seed` under `x <- 16807 x mod (2**31 - 1)`.

    It is the generator of Park and Miller (1988), and is for teaching: its period is short.

    Args:
        seed: An integer from 1 to `2**31 - 2`, or an array of them, one for each stream.
        draws: The length of a stream.

    Returns:
        `int32` states, `[*seed.shape, draws]`. A traced seed out of range gives negative ones.
    """
    draws, seeds = count("draws", draws), namespace(seed).asarray(seed)
    message = f"seed must be an integer from 1 to {_MODULUS - 1}; got {seed!r}."
    verify(jnp.issubdtype(seeds.dtype, jnp.integer), message)
    valid = verify((seeds > 0) & (seeds < np.int32(_MODULUS)), message)
    return blank_unless(valid, _states(seeds.astype(np.int32), draws))


def minimal_standard_uniform(seed: int | Array, draws: int) -> Array:
    """The states of `minimal_standard` as floats strictly between 0 and 1."""
    states = minimal_standard(seed, draws)
    ratio = states.astype(jnp.result_type(float)) / _MODULUS
    # In float32 the highest states round to 1.
    return jnp.where(states > 0, jnp.minimum(ratio, 1 - jnp.finfo(ratio.dtype).epsneg), jnp.nan)


@functools.partial(jax.jit, static_argnums=1)
def _states(seed: Array, draws: int) -> Array:
    def step(state: Array, _: None) -> tuple[Array, Array]:
        # Schrage's form, in which no product overflows 32 bits.
        high, low = jnp.divmod(state, _QUOTIENT)
        state = _MULTIPLIER * low - _REMAINDER * high
        state = jnp.where(state > 0, state, state + _MODULUS)
        return state, state

    return jnp.moveaxis(jax.lax.scan(step, seed, length=draws)[1], 0, -1)
