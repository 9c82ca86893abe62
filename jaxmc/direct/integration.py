"""Integrals over intervals, half-lines, the whole line, and products of those."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.core.arrays import Array, PyTree, namespace
from jaxmc.core.checks import count
from jaxmc.core.random import as_key
from jaxmc.direct.checks import as_real, verify
from jaxmc.direct.estimate import Estimate, mean_of, summarise
from jaxmc.direct.simulate import run, uniforms


def integrate(
    key: int | Array,
    fn: Callable[[Array], PyTree],
    lower: Any,
    upper: Any,
    *,
    draws: int = 10_000,
    scale: Any = 1.0,
) -> Estimate:
    """The integral of `fn` from `lower` to `upper`, by averaging it at random points.

    It is unbiased, and a point costs one call of `fn`. It does badly if `fn` is large on only a
    small part of the range.

    Args:
        key: An integer seed, a typed key or a legacy key.
        fn: A function of one point, shaped like the bounds. It may return any pytree.
        lower: A number or `-inf`; for a box, an array of them.
        upper: Likewise, and above `lower`.
        draws: The number of points.
        scale: On an infinite range, about half the points fall within this distance of the finite
            bound, or of zero if there is none. Match it to where `fn` is large.

    Raises:
        SamplingError: The bounds are out of order, or `fn` is NaN or infinite at a point.

    Warns:
        SamplingWarning: A few points decide the estimate, as when the integral diverges.
    """
    draws = count("draws", draws, 2)
    lower, upper, scale = as_real(lower, upper, scale)
    lower, upper, scale = namespace(lower, upper, scale).broadcast_arrays(lower, upper, scale)
    ordered = verify(
        (lower < upper).all(), lambda: f"lower must be below upper; got {lower} and {upper}."
    )
    scaled = verify(
        ((scale > 0) & (scale < np.inf)).all(), lambda: f"scale must be positive; got {scale}."
    )

    def terms(key: Array, lower: Array, upper: Array, scale: Array) -> PyTree:
        def term(uniform: Array) -> PyTree:
            x, jacobian = _substitute(uniform, lower, upper, scale)
            return jax.tree.map(lambda value: value * jacobian.prod(), fn(x))

        points = uniforms(key, draws * lower.size, lower.dtype)
        return jax.vmap(term)(points.reshape(draws, *lower.shape))

    return summarise(
        run(terms, as_key(key), lower, upper, scale),
        mean_of,
        valid=ordered & scaled,
        what="values of the integrand",
        advice="Check that the integral converges, and fit the bounds or scale to its bulk.",
    )


@jax.jit
def _substitute(u: Array, lower: Array, upper: Array, scale: Array) -> tuple[Array, Array]:
    """The point that a uniform stands for, and the derivative of that map."""
    has_lower, has_upper = jnp.isfinite(lower), jnp.isfinite(upper)
    # An infinity in a branch that is not taken would still spoil derivatives.
    low, high = jnp.where(has_lower, lower, 0), jnp.where(has_upper, upper, 0)
    rest = 1 - u
    up, up_slope = scale * u / rest, scale / rest**2
    down, down_slope = scale * rest / u, scale / u**2
    cases = [has_lower & has_upper, has_lower, has_upper]
    x = jnp.select(cases, [low + (high - low) * u, low + up, high - down], (up - down) / 2)
    slope = jnp.select(cases, [high - low, up_slope, down_slope], (up_slope + down_slope) / 2)
    # Rounding must not put a point on a bound, where `fn` may be singular.
    fixed, lower, upper = jax.lax.stop_gradient((x, lower, upper))
    inside = jnp.clip(fixed, jnp.nextafter(lower, upper), jnp.nextafter(upper, lower))
    return x + (inside - fixed), slope
