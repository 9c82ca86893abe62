"""The default reference of a tempering path: a normal for each mode, and a wide one over all."""

import math
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.nn import logsumexp

from jaxmc.core.arrays import Array, PyTree, full_precision, lookup, matmul, take
from jaxmc.core.path import BaseReference
from jaxmc.core.position import precision
from jaxmc.core.random import Noise, NoiseShape, choose, draw_noise
from jaxmc.core.target import Point, Target, Unconstrained
from jaxmc.tuning.climbing import Spot, evaluate
from jaxmc.tuning.modes import find_modes
from jaxmc.tuning.starts import FIRST_STEP

_MAX_DENSE = 128
_MOST_MODES, _MOST_NUMBERS = 48, 2**16
_SWEEPS, _TRIALS = 8, 256
# Shares of the weight: for the wide component, and spread evenly in case a mass was misjudged.
_WIDE, _EVEN = 0.05, 0.05


class FittedReference(BaseReference):
    """A mixture of normals in unconstrained coordinates. The first component is the wide one.

    Attributes:
        log_weights: `[component]`; `-inf` for those that are not used.
        means: `[component, d]`.
        factors: Square roots of the covariances: `[component, d, d]`, or `[component, d]`.
        inverses: Their inverses.
        log_volumes: The logs of their determinants.
    """

    log_weights: Any
    means: Any
    factors: Any
    inverses: Any
    log_volumes: Any

    is_users: ClassVar[bool] = False

    def log_terms(self, coordinates: Array) -> Array:
        """Each component's weight times its density."""
        if self.inverses.ndim == 2:
            scores = self.inverses * (coordinates - self.means)
        else:
            scores = _each_times(self.inverses, coordinates)
            scores -= jax.vmap(_times)(self.inverses, self.means)
        squares = jnp.sum(scores**2, 1)
        constant = len(coordinates) * math.log(2 * math.pi) / 2
        return self.log_weights - self.log_volumes - constant - squares / 2

    def at(self, target: Target, point: Point) -> Array:
        coordinates, log_jacobian = point.coordinates, point.log_jacobian
        if coordinates is None:
            space = target.space(point.position)
            coordinates = space.unconstrain(point.position)
            log_jacobian = space.constrain(coordinates)[1]
        value = logsumexp(self.log_terms(coordinates))
        return value if log_jacobian is None else value - log_jacobian

    def noise_shape(self, target: Target, position: PyTree) -> NoiseShape:
        return NoiseShape(self.means.shape[1], 1, dtype=precision(position))

    def sample(self, noise: Noise, target: Target, like: PyTree) -> PyTree:
        return target.space(like).constrain(self.draw(noise))[0]

    def draw(self, noise: Noise) -> Array:
        """One draw, in the coordinates."""
        return self.placed(choose(noise.uniform[0], jax.nn.softmax(self.log_weights)), noise.normal)

    def placed(self, component: Array, scores: Array) -> Array:
        """The coordinates that have these standard scores under one component."""
        return lookup(self.means + _each_times(self.factors, scores), component)

    def scores(self, component: Array, coordinates: Array) -> Array:
        """The inverse of `placed`."""
        offset = coordinates - lookup(self.means, component)
        return lookup(_each_times(self.inverses, offset), component)

    def trimmed(self) -> Self:
        """Untraced only: without the components that are not used."""
        used = np.isfinite(np.asarray(self.log_weights))
        return jax.tree.map(lambda x: np.asarray(x)[used], self) if used.any() else self


def fit_reference(
    seed: Array, view: Unconstrained, given: Array, starts: int
) -> tuple[FittedReference, Array, Array]:
    """The reference, this many starts at its modes, and the gradients that it cost."""
    mixture, spots, cost = fit_mixture(seed, view, given)
    picks = _noise(seed, 0, starts, NoiseShape(uniforms=1, dtype=given.dtype)).uniform[:, 0]
    chosen = jax.vmap(choose, (0, None))(picks, jax.nn.softmax(mixture.log_weights))
    return defended(mixture), spots.coordinates[chosen], cost


def fit_mixture(
    seed: Array, view: Unconstrained, given: Array, seen: Spot | None = None
) -> tuple[FittedReference, Spot, Array]:
    """A normal for each mode, weighted by its mass; where each began; and the gradients spent."""
    size, dtype = given.shape[1], given.dtype
    is_dense = size <= _MAX_DENSE
    most = most_components(size)
    points = 2 * max(32, 2 * size * is_dense)
    modes = find_modes(seed, view, given, most, seen)
    # The highest point may lie far down the neck of a hierarchical model, where there is no mass.
    # Refitting seeks mass and not height, so one more component begins at the start itself.
    count = jnp.minimum(jnp.isfinite(modes.spots.value).sum() + 1, most)
    start = evaluate(Unconstrained(view.target, view.space), given[0])
    spots = jax.tree.map(lambda xs, x: xs.at[count - 1].set(x), modes.spots, start)
    modes = modes._replace(spots=spots, scales=modes.scales.at[count - 1].set(1))

    def improve(turn: Array, mixture: FittedReference) -> FittedReference:
        half = _noise(seed, turn + 1, points // 2, NoiseShape(size, dtype=dtype)).normal
        return _improved(view, mixture, turn % count, jnp.concatenate([half, -half]))

    mixture = jax.vmap(_upright, (0, 0, None))(modes.spots.coordinates, modes.scales, is_dense)
    mixture = mixture.replace(log_weights=modes.spots.value + mixture.log_volumes)
    with full_precision():
        mixture = lax.fori_loop(0, _SWEEPS * count, improve, mixture)
    return mixture, modes.spots, modes.num_gradients + _SWEEPS * count * points


def most_components(size: int) -> int:
    """How many a fit in this many dimensions has room for. One is kept for the start."""
    return int(np.clip(_MOST_NUMBERS // size ** (1 + (size <= _MAX_DENSE)), 8, _MOST_MODES))


def overlap(seed: Array, view: Unconstrained, reference: FittedReference) -> Array:
    """How often draws of the reference would be accepted as proposals for the target."""
    shape = NoiseShape(reference.means.shape[1], 1, dtype=reference.means.dtype)
    rows = jnp.arange(_TRIALS, dtype=jnp.uint32)

    def log_ratio(noise: Noise) -> Array:
        coordinates, plain = reference.draw(noise), Unconstrained(view.target, view.space)
        return evaluate(plain, coordinates).value - logsumexp(reference.log_terms(coordinates))

    noise = draw_noise(seed, jnp.uint32(FIRST_STEP + 2**22), rows, shape, 1)
    weights = jax.nn.softmax(jax.vmap(log_ratio)(noise))
    return jnp.minimum(weights, weights[:, None]).sum() / _TRIALS


def _noise(seed: Array, index: Any, rows: int, shape: NoiseShape) -> Noise:
    step = jnp.uint32(FIRST_STEP + 2**21) + jnp.asarray(index).astype(jnp.uint32)
    return draw_noise(seed, step, jnp.arange(rows, dtype=jnp.uint32), shape, 1)


def _each_times(factors: Array, vector: Array) -> Array:
    """One product serves all components and chains, faster than copying a matrix for each chain."""
    if factors.ndim == 2:
        return factors * vector
    return matmul(factors.reshape(-1, len(vector)), vector).reshape(factors.shape[:2])


def _times(factor: Array, vector: Array) -> Array:
    return factor * vector if factor.ndim == 1 else jnp.sum(factor * vector, 1)


def _upright(mean: Array, scale: Array, is_dense: bool) -> FittedReference:
    """One component of weight one, along the coordinate axes."""
    factor, inverse = (jnp.diag(x) if is_dense else x for x in (scale, 1 / scale))
    return FittedReference(jnp.zeros((), mean.dtype), mean, factor, inverse, jnp.log(scale).sum())


def _improved(
    view: Unconstrained, mixture: FittedReference, index: Array, normals: Array
) -> FittedReference:
    """Refit one component to its share of the target, from the gradients at its own draws.

    As for a metric, draws and gradients are given the same spread. For a normal mode that is exact
    in one step. The weights are masses here, not yet normalised.
    """
    old, size = take(mixture, index), normals.shape[1]
    is_dense = old.factors.ndim == 2
    if is_dense:
        root = jnp.linalg.cholesky(normals.T @ normals / len(normals))
        normals = jax.scipy.linalg.solve_triangular(root, normals.T, lower=True).T

    def share(normal: Array) -> tuple[Array, Array]:
        coordinates = old.means + _times(old.factors, normal)
        spot = evaluate(view, coordinates)
        level, slope = jax.value_and_grad(lambda x: logsumexp(mixture.log_terms(x)))(coordinates)
        return spot.value - level, _times(old.factors.T, spot.gradient - slope) - normal

    log_ratios, gradients = jax.vmap(share)(normals)
    usable = jnp.isfinite(log_ratios)
    gradients = jnp.where(usable[:, None], jnp.clip(gradients, -1e4, 1e4), -normals)
    pull = gradients.mean(0)
    spread = (gradients - pull) / len(normals) ** 0.5
    if is_dense:  # turn to the axes in which the gradients are uncorrelated
        axes = jnp.linalg.eigh(spread.T @ spread)[1]
        spread, pull = spread @ axes, pull @ axes
        old = old.replace(factors=old.factors @ axes, inverses=axes.T @ old.inverses)
    # Gradients know nothing of walls, so draws that fall beyond them call for a narrower fit.
    widths = jnp.clip((spread**2).sum(0) ** -0.25, 0.1, jnp.where(usable.mean() < 0.7, 0.8, 3))
    factor, inverse, step = old.factors * widths, (old.inverses.T / widths).T, widths * pull
    step = step / jnp.maximum(jnp.linalg.norm(step) / (2 + size**0.5), 1)
    new = FittedReference(
        old.log_weights
        + logsumexp(jnp.where(usable, log_ratios, -jnp.inf))
        - math.log(len(usable)),
        old.means + _times(factor, step),
        factor,
        inverse,
        old.log_volumes + jnp.log(widths).sum(),
    )
    is_sound = jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves(new)]).all()
    return jax.tree.map(
        lambda xs, x: xs.at[index].set(jnp.where(is_sound, x, xs[index]).astype(xs.dtype)),
        mixture,
        new,
    )


def defended(mixture: FittedReference, drop: bool = True) -> FittedReference:
    """Normalised, with the wide component in front, and if `drop` without modes of no mass."""
    logs, size = jax.nn.log_softmax(mixture.log_weights), mixture.means.shape[1]
    used, is_dense = logs > (-15 - size / 2 if drop else -jnp.inf), mixture.factors.ndim == 3
    even = used / used.sum(dtype=logs.dtype)
    weights = jnp.where(used, (1 - _WIDE - _EVEN) * jnp.exp(logs) + _EVEN * even, 0)
    variances = (mixture.factors**2).sum(2) if is_dense else mixture.factors**2
    centre = jnp.sum(even[:, None] * mixture.means, 0)
    squares = jnp.where(used[:, None], (mixture.means - centre) ** 2 * 2 + variances * 9, 0)
    wide = _upright(centre, jnp.sqrt(jnp.sum(even[:, None] * squares, 0)), is_dense)
    return jax.tree.map(
        lambda x, xs: jnp.concatenate([x[None], xs]),
        wide.replace(log_weights=wide.log_weights + math.log(_WIDE)),
        mixture.replace(log_weights=jnp.log(weights)),
    )
