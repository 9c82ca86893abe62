"""Conditionals of a multivariate normal, and inverse-Wishart draws.

These return bare arrays, ready to be a `Conditional`'s block. Under a trace NaN marks bad input.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_solve, solve_triangular

from jaxmc.core.arrays import AnyArray, Array, blank_unless, is_traced, matmul, namespace
from jaxmc.core.checks import count
from jaxmc.core.keyed import with_flat_bits
from jaxmc.core.random import as_key
from jaxmc.direct.checks import as_real, verify

# Relative to the standard deviations. It allows for a matrix that was inverted in float32.
_ASYMMETRY = 1e-3


def conditional_normal(
    mean: Any, covariance: Any, values: Any, observed: Any = None
) -> tuple[Array, Array]:
    """The mean and covariance of a normal vector, given some of its entries.

    Shapes do not depend on which entries are given: those keep their values, with zero variance.

    Args:
        mean: `[p]`.
        covariance: `[p, p]`, positive definite.
        values: `[..., p]`. Entries that are not observed are ignored.
        observed: Booleans that broadcast to `values`. `None` observes all that are not NaN.

    Returns:
        The means, `[..., p]`, and the covariances, `[..., p, p]`.

    Raises:
        SamplingError: The covariance is not positive definite, or a number is not finite.
    """
    *inputs, valid = _prepare(mean, covariance, values, observed)
    return blank_unless(valid, _moments(*inputs))


def draw_conditional_normal(
    key: int | Array, mean: Any, covariance: Any, values: Any, observed: Any = None
) -> Array:
    """`values`, with the entries that are not observed drawn given those that are.

    The arguments are those of `conditional_normal`, and rows are independent. If `observed` is not
    traced, rows with the same pattern share one factorisation.
    """
    *inputs, valid = _prepare(mean, covariance, values, observed)
    return blank_unless(valid, _draw(as_key(key), *inputs))


def inverse_wishart(key: int | Array, df: Any, scale: Any, *, draws: int | None = None) -> Array:
    """Draw a covariance matrix by Bartlett's decomposition. Its mean is `scale / (df - p - 1)`.

    Args:
        key: An integer seed, a typed key or a legacy key.
        df: The degrees of freedom, a real number above `p - 1`.
        scale: `[p, p]`, positive definite.
        draws: A number of matrices to stack. `None` gives one, `[p, p]`.

    Raises:
        SamplingError: `df` is too small, or `scale` is not positive definite.
    """
    df, scale = as_real(df, scale)
    if df.ndim:
        raise ValueError(f"df must be a scalar; got shape {df.shape}.")
    valid = _positive_definite("scale", scale)
    least = len(scale) - 1
    valid &= verify((df > least) & (df < np.inf), lambda: f"df must be above {least}; got {df}.")
    shape = () if draws is None else (count("draws", draws),)
    matrices = _bartlett(as_key(key), df, scale, shape)
    valid &= verify(
        jnp.isfinite(matrices).all(),
        lambda: f"A draw overflowed {scale.dtype}: df is too close to {least}, or scale too large.",
    )
    return blank_unless(valid, matrices)


def _positive_definite(name: str, matrix: AnyArray) -> AnyArray:
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or not matrix.size:
        raise ValueError(f"{name} must be a square matrix; got shape {matrix.shape}.")
    return verify(
        _is_positive_definite(matrix),
        f"{name} must be finite, symmetric and positive definite, within {matrix.dtype} rounding.",
    )


@jax.jit
def _is_positive_definite(matrix: Array) -> Array:
    sd = jnp.sqrt(jnp.diag(matrix))
    symmetric = (abs(matrix - matrix.T) <= _ASYMMETRY * jnp.outer(sd, sd)).all()
    pivots = jnp.diag(jnp.linalg.cholesky(matrix))
    return symmetric & ((pivots > 0) & (pivots < jnp.inf)).all()


def _prepare(mean: Any, covariance: Any, values: Any, observed: Any) -> tuple[AnyArray, ...]:
    """The checked inputs, the distinct patterns, each row's pattern, and each row's validity."""
    mean, covariance, values = as_real(mean, covariance, values)
    valid, size = _positive_definite("covariance", covariance), len(covariance)
    observed = values == values if observed is None else namespace(observed).asarray(observed)
    if observed.dtype != bool:
        raise ValueError(f"observed must be a mask of booleans; got {observed.dtype}.")
    if {mean.shape, values.shape[-1:], observed.shape[-1:]} != {(size,)}:
        raise ValueError(
            f"For {size} variables, mean must have shape ({size},), and values and observed "
            f"(..., {size}); got {mean.shape}, {values.shape} and {observed.shape}."
        )
    patterns = observed.reshape(-1, size)
    if is_traced(patterns):
        which = np.arange(len(patterns))
    else:
        # As strings of bytes the rows sort many times faster than along an axis.
        packed = np.ascontiguousarray(np.packbits(patterns, axis=1))
        _, firsts, which = np.unique(packed.view(f"S{packed.shape[1]}"), True, True)
        patterns = patterns[firsts]
    rows = jnp.broadcast_shapes(values.shape, observed.shape)[:-1]
    which = np.broadcast_to(which.reshape(observed.shape[:-1]), rows)
    valid &= verify((abs(mean) < np.inf).all(), "mean must be finite.")
    valid &= verify(((abs(values) < np.inf) | ~observed).all(-1), "Observed values must be finite.")
    return mean, covariance, values, patterns, which, valid


def _regression(covariance: Array, observed: Array) -> Array:
    """The coefficients of all entries on the observed ones, with zero columns for the rest."""
    block = jnp.where(observed[:, None] & observed, covariance, jnp.eye(len(observed), dtype=int))
    return cho_solve((jnp.linalg.cholesky(block), True), covariance * observed[:, None]).T


def _pull(start: Array, coefficients: Array, values: Array, observed: Array) -> Array:
    """`start`, moved along the regression until it agrees with the observed values."""
    residual = jnp.where(observed, values - start, 0)
    return jnp.where(observed, values, start + (coefficients * residual[..., None, :]).sum(-1))


@jax.jit
def _moments(
    mean: Array, covariance: Array, values: Array, patterns: Array, which: Array
) -> tuple[Array, Array]:
    coefficients = jax.vmap(_regression, (None, 0))(covariance, patterns)
    # As a product of factors it stays symmetric and non-negative, which a difference does not.
    spread = jnp.where(patterns[..., None], 0, jnp.eye(len(mean), dtype=int) - coefficients)
    factors = matmul(spread, jnp.linalg.cholesky(covariance))
    centre = _pull(mean, coefficients[which], values, patterns[which])
    return centre, matmul(factors, factors.mT)[which]


@jax.jit
def _draw(
    key: Array, mean: Array, covariance: Array, values: Array, patterns: Array, which: Array
) -> Array:
    coefficients = jax.vmap(_regression, (None, 0))(covariance, patterns)
    noise = with_flat_bits(lambda: jax.random.normal(key, (*which.shape, len(mean)), mean.dtype))
    free = mean + matmul(noise, jnp.linalg.cholesky(covariance).T)
    return _pull(free, coefficients[which], values, patterns[which])


@functools.partial(jax.jit, static_argnums=3)
def _bartlett(key: Array, df: Array, scale: Array, shape: tuple[int, ...]) -> Array:
    size, root = len(scale), jnp.linalg.cholesky(scale)

    def one(key: Array) -> Array:
        diagonal_key, below_key = jax.random.split(key)
        degrees = df - jnp.arange(size, dtype=df.dtype)
        diagonal = jnp.sqrt(jax.random.chisquare(diagonal_key, degrees, dtype=df.dtype))
        below = jnp.tril(jax.random.normal(below_key, scale.shape, df.dtype), -1)
        factor = solve_triangular(below + jnp.diag(diagonal), root.T, lower=True)
        product = matmul(factor.T, factor)
        return product / 2 + product.T / 2

    matrices = with_flat_bits(lambda: jax.vmap(one)(jax.random.split(key, math.prod(shape))))
    return matrices.reshape(shape + scale.shape)
