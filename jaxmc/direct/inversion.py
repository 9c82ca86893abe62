"""Draws by inverting a distribution function."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmc.core.arrays import Array, PyTree, blank_unless
from jaxmc.core.checks import count
from jaxmc.core.random import as_key
from jaxmc.core.struct import Struct
from jaxmc.direct.checks import all_finite, as_real, verify
from jaxmc.direct.simulate import run, uniforms

# How far a total probability may be from one. It allows for numbers that were rounded to float32.
_TOTAL_TOLERANCE = 1e-5


class Sample(Struct):
    """Independent draws.

    Attributes:
        draws: An array or a pytree, with the draws on the first axis.
        valid: False if they cannot be right. Floats are then NaN, and integers the lowest there is.
    """

    draws: PyTree
    valid: Any


def inverse_cdf(key: int | Array, quantile: Callable[[Array], PyTree], *, draws: int) -> Sample:
    """Draw `quantile(U)`, for uniforms `U` strictly between 0 and 1.

    A draw costs one call. In float32, tails with less mass than about 1e-7 are never reached.

    Args:
        key: An integer seed, a typed key or a legacy key.
        quantile: The inverse of the CDF, for one probability. `quantile_function` makes one.
        draws: The number of draws.

    Raises:
        SamplingError: A draw is NaN or infinite.
    """
    draws = count("draws", draws)

    def draw(key: Array) -> PyTree:
        return jax.vmap(quantile)(uniforms(key, draws, jnp.result_type(float)))

    values = run(draw, as_key(key))
    valid = verify(
        all_finite(values),
        "Some quantiles are NaN or infinite. A CDF given to quantile_function must rise from 0 at "
        "lower to 1 at upper, and be a number everywhere between.",
    )
    return Sample(blank_unless(valid, values), valid)


def quantile_function(
    cdf: Callable[[Array], Any], lower: Any = -np.inf, upper: Any = np.inf
) -> Callable[[Any], Array]:
    """The inverse of a CDF: `u -> inf {x : cdf(x) >= u}`, to the nearest float.

    It bisects the floats themselves, so it needs no bracket and no tolerance, and the CDF may have
    jumps and flat parts. A quantile costs about 35 calls of `cdf` in float32, and 70 in float64.
    Where the CDF is smooth, derivatives in `u` and in what `cdf` closes over are right.

    Args:
        cdf: The distribution function of one real number.
        lower: A point where it is 0. It is not called below it.
        upper: A point where it is 1. It is not called above it.

    Returns:
        A function of an array of probabilities. It gives NaN outside (0, 1), where the search
        meets a NaN, and everywhere if the CDF is not 0 at `lower` and 1 at `upper`.
    """
    if np.shape(lower) or np.shape(upper):
        raise ValueError("lower and upper must be scalars; use jax.vmap for several laws.")

    def invert(u: Array, lower: Array, upper: Array) -> Array:
        def one(u: Array) -> Array:
            def solve(shortfall: Callable[[Array], Array], _: Array) -> Array:
                return _first_crossing(shortfall, *lax.stop_gradient((lower, upper)))

            def shortfall(x: Array) -> Array:
                return jnp.asarray(cdf(x), u.dtype).reshape(()) - u

            return lax.custom_root(
                shortfall, jnp.zeros_like(u), solve, lambda g, y: y / g(1 + 0 * u)
            )

        # A right formula may be NaN at an end, as `x / (1 + x)` is at infinity.
        misses = jnp.maximum(
            *(jnp.nan_to_num(abs(cdf(x) - p)) for p, x in enumerate((lower, upper)))
        )
        valid = (u > 0) & (u < 1) & (lower < upper) & (misses.reshape(()) <= _TOTAL_TOLERANCE)
        return blank_unless(valid, jax.vmap(one)(u.ravel()).reshape(u.shape))

    return lambda u: run(invert, *as_real(u, lower, upper))


def _first_crossing(shortfall: Callable[[Array], Array], lower: Array, upper: Array) -> Array:
    """The least float above `lower` at which a rising function is not negative."""
    integer = jnp.dtype(f"int{8 * lower.dtype.itemsize}")

    def rank(x: Array) -> Array:
        magnitude = lax.bitcast_convert_type(abs(x), integer)
        return jnp.where(x < 0, -magnitude, magnitude)

    def unrank(i: Array) -> Array:
        magnitude = lax.bitcast_convert_type(abs(i), lower.dtype)
        return jnp.where(i < 0, -magnitude, magnitude)

    def narrow(bracket: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        low, high, _ = bracket
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        # Move outwards in modest steps: far beyond the bulk a formula may overflow.
        reach = rank(1 + 4 * unrank(jnp.maximum(jnp.maximum(low, -high), 0)))
        middle = jnp.clip(middle, -reach, reach)
        value = shortfall(unrank(middle))
        reached = value >= 0
        return jnp.where(reached, low, middle), jnp.where(reached, middle, high), jnp.isnan(value)

    start = (rank(lower), rank(upper), jnp.asarray(False))
    low, high, failed = lax.while_loop(lambda b: (b[0] + 1 < b[1]) & ~b[2], narrow, start)
    x = unrank(high)
    found = ~failed & jnp.isfinite(x) & jnp.isfinite(unrank(low))
    # The CDF reads subnormal numbers as zero, so an atom at zero is first met among them.
    return jnp.where(found, jnp.where(abs(x) < jnp.finfo(x.dtype).tiny, 0, x), jnp.nan)


def categorical(key: int | Array, probabilities: Any, *, draws: int) -> Sample:
    """Draw indices by searching the cumulative sums. An index with no mass is never drawn.

    Args:
        key: An integer seed, a typed key or a legacy key.
        probabilities: A vector that sums to one. float32 resolves each to about 1e-7.
        draws: The number of draws.

    Raises:
        SamplingError: A probability is negative or NaN, or they do not sum to one.
    """
    draws, (probabilities,) = count("draws", draws), as_real(probabilities)
    if probabilities.ndim != 1 or not probabilities.size:
        raise ValueError(f"probabilities must be a vector; got shape {probabilities.shape}.")
    total = probabilities.sum()
    valid = verify(
        (probabilities >= 0).all() & (abs(total - 1) <= _TOTAL_TOLERANCE),
        lambda: (
            "probabilities must be non-negative and sum to one; their sum is "
            f"{total:.7g}, and the least is {probabilities.min():.7g}."
        ),
    )
    return Sample(blank_unless(valid, _search(as_key(key), probabilities, draws)), valid)


@functools.partial(jax.jit, static_argnums=2)
def _search(key: Array, probabilities: Array, draws: int) -> Array:
    # A parallel sum rounds each prefix apart, so it can fall, or rise where there is no mass.
    sums = lax.cummax(jnp.where(probabilities > 0, jnp.cumsum(probabilities), 0))
    return jnp.searchsorted(sums, uniforms(key, draws, sums.dtype) * sums[-1])
