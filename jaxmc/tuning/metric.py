"""Estimating a metric from draws and their gradients.

The estimate minimises the Fisher divergence to a normal (Seyboldt, Carlson and Carpenter, 2026):
it is the geometric mean of the draws' covariance and the inverse covariance of the gradients. For a
normal target it is exact once the draws span the space, however badly the chains mix.
"""

from typing import NamedTuple

import jax.numpy as jnp

from jaxmc.core.arrays import Array, matmul
from jaxmc.core.metric import DenseMetric, LowRankMetric


class History(NamedTuple):
    """Pooled draws, oldest first.

    Attributes:
        draws: `[n, d]`.
        gradients: `[n, d]`; zero if there are none, and then the draws decide alone.
        used: `[n]`, true for the rows that are filled.
        walled: Whether the density has walls, which its gradient knows nothing of.
    """

    draws: Array
    gradients: Array
    used: Array
    walled: Array

    def scaled(self, scale: Array) -> "History":
        """Centred, in units of `scale`, with zeros in the unused rows."""
        draws, gradients = centre(self.draws, self.used), centre(self.gradients, self.used)
        return self._replace(draws=draws / scale, gradients=gradients * scale)


def centre(rows: Array, used: Array) -> Array:
    """The used rows less their mean, and zero elsewhere. A constant gives exactly zero."""
    rows = jnp.where(used[:, None], rows - rows[jnp.argmax(used)], 0)
    return jnp.where(used[:, None], rows - rows.sum(0) / jnp.maximum(used.sum(), 1), 0)


def fit_scale(history: History, previous: Array) -> Array:
    """A scale for each coordinate, or zero where the draws did not move."""
    scaled = history.scaled(previous)  # so that squares neither overflow nor vanish
    return previous * _balance(scaled.draws, scaled.gradients, history.used, history.walled)


def fit_directions(history: History, scale: Array) -> LowRankMetric:
    """The stretch along every direction that the draws say something about."""
    draws, gradients, used, walled = history.scaled(scale)
    rows, size = draws.shape
    # With few draws, directions fitted to noise look stretched; held-out draws show they are not.
    count = used.sum()
    held_out = used & (count < 10 * size) & (jnp.cumsum(used) > 0.85 * count)
    fitted = used & ~held_out
    x, g = centre(draws, fitted), centre(gradients, fitted)
    if 2 * rows < size:
        span = jnp.linalg.qr(jnp.concatenate([x, g]).T)[0]
        vectors = matmul(span, _principal_axes(matmul(x, span), matmul(g, span), fitted))
    else:
        vectors = _principal_axes(x, g, fitted)
    judges = jnp.where(held_out.sum() > 3, held_out, used)
    stretch = _balance(matmul(draws, vectors), matmul(gradients, vectors), judges, walled)
    # Draws alone can miss a direction by chance, and a chain would then never explore it.
    floor = jnp.where(gradients.any() & ~walled, 0, jnp.sqrt(size / count).astype(scale.dtype) / 2)
    stretch = jnp.where(stretch > 0, jnp.maximum(stretch, jnp.minimum(floor, 1)), 1)
    return LowRankMetric(scale, jnp.nan_to_num(vectors.T), stretch)


def strongest(metric: LowRankMetric, rank: int) -> LowRankMetric:
    """Only the directions that are stretched or squeezed most."""
    chosen = jnp.argsort(-jnp.abs(jnp.log(metric.stretch)))[:rank]
    return LowRankMetric(metric.scale, metric.directions[chosen], metric.stretch[chosen])


def as_dense(metric: LowRankMetric) -> DenseMetric:
    """The same metric as one matrix."""
    scale, directions = metric.scale, metric.directions
    change = matmul(directions.T * (metric.stretch - 1), directions)
    return DenseMetric(scale[:, None] * (jnp.eye(len(scale), dtype=scale.dtype) + change))


def widest_spread(rows: Array, used: Array) -> Array:
    """The largest standard deviation in any direction, less what noise alone would give."""
    rows = centre(rows, used)
    count = jnp.maximum(used.sum(), 1).astype(rows.dtype)
    direction = rows[jnp.argmax((rows**2).sum(1))]
    for _ in range(6):
        direction = matmul(matmul(rows, direction), rows)
        direction /= jnp.maximum(jnp.linalg.norm(direction), jnp.finfo(rows.dtype).tiny)
    return jnp.linalg.norm(matmul(rows, direction)) / (jnp.sqrt(count) + rows.shape[1] ** 0.5)


def _balance(draws: Array, gradients: Array, used: Array, walled: Array) -> Array:
    """For each column, the scale at which draws and gradients have the same spread."""
    count = jnp.maximum(used.sum(), 1)
    width, steepness = (jnp.sqrt((centre(x, used) ** 2).sum(0) / count) for x in (draws, gradients))
    scale = jnp.where(steepness > 0, jnp.sqrt(width / steepness), width)
    scale = jnp.where(walled, jnp.minimum(scale, width), scale)
    return jnp.where(jnp.isfinite(scale), scale, 0)


def _principal_axes(draws: Array, gradients: Array, used: Array) -> Array:
    """The eigenvectors of the `S` that solves `S Cov(gradients) S = Cov(draws)`."""
    size, count = draws.shape[1], jnp.maximum(used.sum(), 1)
    ridge = (1e-4 if draws.dtype == jnp.float32 else 1e-7) * jnp.eye(size, dtype=draws.dtype)
    of_draws, of_gradients = (matmul(x.T, x) / count + ridge for x in (draws, gradients))
    values, vectors = jnp.linalg.eigh(of_gradients)
    root = jnp.sqrt(jnp.maximum(values, ridge[0, 0]))
    half, inverse_half = vectors * root, vectors / root
    values, vectors = jnp.linalg.eigh(matmul(matmul(half.T, of_draws), half))
    factor = matmul(inverse_half, vectors) * jnp.maximum(values, ridge[0, 0] ** 2) ** 0.25
    return jnp.linalg.eigh(matmul(factor, factor.T))[1]
