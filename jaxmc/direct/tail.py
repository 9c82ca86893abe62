"""How heavy the upper tail of a sample is (Vehtari, Simpson, Gelman, Yao and Gabry, 2024)."""

import math
import warnings

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.core.arrays import AnyArray, PyTree, is_traced, namespace
from jaxmc.core.errors import SamplingWarning

_DOUBTFUL_K = 0.7
_LEAST_TAIL = 5
# A tail that is this flat holds only rounding, to which any shape might be fitted.
_FLAT = 1e-3
# Discrete values may leave too few above a tie to fit. Under four times it, they are no tail.
_FLAT_IF_TIED = 0.75
# The fit is drawn towards one half, with the weight of this many points.
_PRIOR_POINTS = 10


def pareto_k(log_weights: AnyArray) -> AnyArray:
    """The shape of a generalised Pareto law fitted to the largest weights, along the last axis.

    The weights have moments of order under `1 / k` only. Above 0.5 a standard error is too small,
    and above 0.7 the estimate itself should not be trusted (Vehtari et al., 2024).

    Returns:
        `-inf` if the largest weights are tied, `inf` if under five stand far above the rest, and
        NaN if a weight is NaN or infinite, or all are zero.
    """
    log_weights = as_wide_floats(log_weights)
    if log_weights.ndim == 0 or log_weights.shape[-1] < 2:
        raise ValueError(f"log_weights needs at least two draws; got shape {log_weights.shape}.")
    xp = namespace(log_weights)
    top = log_weights.max(-1, keepdims=True)
    with np.errstate(all="ignore"):
        return xp.where(xp.isfinite(top[..., 0]), tail_shape(xp.exp(log_weights - top)), xp.nan)[()]


def as_wide_floats(x: AnyArray) -> AnyArray:
    """Floats to compute statistics in: float64 on the host, at least float32 under a trace."""
    if is_traced(x):
        x = jnp.asarray(x)
        return x.astype(jnp.result_type(x, np.float32))
    return np.asarray(x, np.float64)


def tail_shape(sizes: AnyArray) -> AnyArray:
    """`pareto_k` of numbers from 0 to 1. It is `inf` if all are zero."""
    xp, total = namespace(sizes), sizes.shape[-1]
    length = math.ceil(min(total / 5, 3 * math.sqrt(total)))
    largest: AnyArray
    if xp is np:
        largest = np.sort(np.partition(sizes, -length - 1, -1)[..., -length - 1 :], -1)[..., ::-1]
    else:
        largest = jax.lax.top_k(jax.lax.stop_gradient(sizes), length + 1)[0]
    excess = largest[..., :-1] - largest[..., -1:]
    points = (excess > 0).sum(-1).astype(sizes.dtype)
    with np.errstate(all="ignore"):
        shape = _fit(excess / excess[..., :1], points)
    shape = xp.where((points < _LEAST_TAIL) | xp.isnan(shape), xp.inf, shape)
    is_tied = (points < _LEAST_TAIL) & (length >= _LEAST_TAIL)
    is_flat = excess[..., 0] < xp.where(is_tied, _FLAT_IF_TIED, _FLAT) * largest[..., 0]
    return xp.where(is_flat, -xp.inf, shape)


def _fit(excess: AnyArray, points: AnyArray) -> AnyArray:
    """Zhang and Stephens's (2009) estimate, from excesses that fall from 1. Zeros are left out."""
    xp, points = namespace(excess), points[..., None]
    at_quartile = xp.clip(points - xp.floor(points / 4 + 0.5), 0, excess.shape[-1] - 1)
    quartile = xp.take_along_axis(excess, at_quartile.astype(int), -1)
    size = 30 + math.isqrt(excess.shape[-1])
    grid = 1 + (1 - np.sqrt(size / (np.arange(size) + 0.5))).astype(excess.dtype) / (3 * quartile)

    def shape_at(slopes: AnyArray) -> AnyArray:
        return xp.log1p(-slopes[..., None] * excess[..., None, :]).sum(-1) / points

    shapes = shape_at(grid)
    profile = xp.where(shapes == 0, -xp.inf, points * (xp.log(-grid / shapes) - shapes - 1))
    mass = xp.exp(profile - profile.max(-1, keepdims=True))
    shape = shape_at((grid * mass).sum(-1, keepdims=True) / mass.sum(-1, keepdims=True))
    return ((points * shape + _PRIOR_POINTS / 2) / (points + _PRIOR_POINTS))[..., 0]


def warn_if_heavy(shapes: PyTree, what: str, advice: str, stacklevel: int) -> None:
    """Warn, unless traced, if any fitted shape makes an estimate doubtful."""
    if is_traced(shapes):
        return
    worst = np.nanmax(np.concatenate([[-np.inf], *map(np.ravel, jax.tree.leaves(shapes))]))
    if worst > _DOUBTFUL_K:
        seen = (
            f"The {what} are all zero, or under {_LEAST_TAIL} of them stand out"
            if worst == np.inf
            else f"The {what} have a heavy tail (Pareto k is {worst:.2f}, over {_DOUBTFUL_K})"
        )
        message = f"{seen}, so neither the estimate nor its error can be trusted. {advice}"
        warnings.warn(message, SamplingWarning, stacklevel=stacklevel + 1)
