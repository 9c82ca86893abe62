"""The Swendsen-Wang cluster update."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxmc.core.arrays import Array, PyTree, is_traced
from jaxmc.core.errors import SamplingError
from jaxmc.core.info import Info
from jaxmc.core.lockstep import any_chain
from jaxmc.core.position import precision
from jaxmc.core.random import Noise, NoiseShape, noise_from_key, unfused
from jaxmc.core.target import Point, Target, TargetLike, as_target
from jaxmc.lattice import bitwise
from jaxmc.lattice.clusters import cluster_labels
from jaxmc.lattice.generators import random_words
from jaxmc.lattice.geometry import weighted
from jaxmc.lattice.ising import SpinModel
from jaxmc.lattice.kernel import LatticeKernel, arrived
from jaxmc.lattice.model import as_model
from jaxmc.lattice.potts import Potts, choice


class SwendsenWang(LatticeKernel):
    """Open satisfied bonds at random, and draw each cluster afresh (Swendsen and Wang, 1987).

    Reversible for `Ising` and `Autologistic` with any couplings and field, and for `Potts` with
    `beta >= 0`. At the critical point of a ferromagnet it forgets its start in a few steps at any
    size, and it passes freely between ordered states. A step costs dozens of packed sweeps. It
    gains nothing on a frustrated model or in a strong field.
    """

    def conform(self, target: Target, position: PyTree) -> PyTree:
        model = self._model(target)
        if isinstance(model, Potts) and not is_traced(model.beta) and model.beta < 0:
            raise SamplingError(
                f"SwendsenWang needs beta >= 0 on a Potts model; got {model.beta}. Use HeatBath."
            )
        return model.conform(position)

    def init(self, target: TargetLike, position: PyTree) -> Point:
        target = as_target(target)
        return self.adopt(target, target.evaluate(jnp.asarray(self.conform(target, position))))

    def adopt(self, target: Target, point: Point) -> Point:
        if isinstance(target, Potts):
            return point.replace(log_density=jnp.where(target.beta < 0, jnp.nan, point.log_density))
        return point

    def noise_shape(self, target: Target, position: PyTree) -> NoiseShape:
        return NoiseShape(words=4)

    def move(self, noise: Noise, target: Target, state: Point) -> tuple[Point, Info]:
        model, old = self._model(target), state.position
        for_bonds, for_clusters = noise.words.reshape(2, 2)
        labels = cluster_labels(model.geometry, _open_bonds(model, for_bonds, old))
        if isinstance(model, Potts):
            new = random_colours(for_clusters, labels, model.q, precision(old))
        else:
            new = jnp.where(_flips(model, for_clusters, labels, old), -old, old)
        return arrived(model, new.astype(old.dtype), state)

    def _model(self, target: Target) -> SpinModel | Potts:
        model = as_model(target, self)
        if not isinstance(model, SpinModel | Potts):
            raise SamplingError(
                f"SwendsenWang needs spins or colours; got {type(model).__name__}. Use HeatBath."
            )
        return model


def random_colours(seed: Array, labels: Array, q: int, dtype: Any) -> Array:
    """A uniform colour for each cluster, at all of its sites."""
    return choice(_uniforms(seed, (labels.size,), dtype), q)[labels]


def _open_bonds(model: SpinModel | Potts, seed: Array, position: Array) -> Array:
    geometry = model.geometry
    terms = weighted(model.pair(*geometry.ends(position)), model.couplings)
    # What a satisfied bond loses in log weight when it breaks, for each unit of its term.
    gap = model.strength * (1 if isinstance(model, Potts) else 2)
    if model.couplings is None:
        breaks = _coins(seed, terms.shape, bitwise.exponential_threshold(jnp.abs(gap)))
        is_open = (gap * terms > 0) & ~breaks
    else:
        is_open = _uniforms(seed, terms.shape, precision(position)) < -jnp.expm1(-gap * terms)
    return is_open & geometry.exists()


def _flips(model: SpinModel, seed: Array, labels: Array, spins: Array) -> Array:
    """Whether each site's cluster flips, by the heat bath."""

    def fair() -> Array:
        words = unfused(lambda: random_words(seed, 0, labels.size // 32 + 1, 1)[0], seed[0])
        return (words[labels >> 5] >> (labels & 31).astype(jnp.uint32)) & 1 == 1

    def in_field() -> Array:
        dtype = precision(spins)
        is_uniform = jnp.ndim(model.tilt) == 0  # then a cluster's sum is an exact count
        terms = model.site_term(spins) if is_uniform else model.tilt * spins
        sums = jax.ops.segment_sum(terms.ravel(), labels.ravel(), labels.size).astype(dtype)
        log_odds = -2 * (model.tilt * sums if is_uniform else sums)
        return (_uniforms(seed, (labels.size,), dtype) < jax.nn.sigmoid(log_odds))[labels]

    return lax.cond(any_chain(jnp.any(model.tilt != 0)), in_field, fair)


def _coins(seed: Array, shape: tuple[int, ...], threshold: Array) -> Array:
    """Bools that are each true by the same chance, drawn 32 at a time."""
    size = math.prod(shape)

    def draw() -> Array:
        random = random_words(seed, 0, -(-size // 32), bitwise.FEW_WORDS)
        return bitwise.below(random, [], threshold[None])

    bits = unfused(draw, seed[0]) >> jnp.arange(32, dtype=jnp.uint32)[:, None]
    return (bits & 1 == 1).ravel()[:size].reshape(shape)


def _uniforms(seed: Array, shape: tuple[int, ...], dtype: Any) -> Array:
    noise = noise_from_key(seed, NoiseShape(uniforms=math.prod(shape), dtype=dtype))
    return noise.uniform.reshape(shape)
