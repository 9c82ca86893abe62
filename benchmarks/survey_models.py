"""The survey's targets, and the plain JAX steps that stand in where no library has a peer."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

import jaxmc as mc

RHO, BETA, FIELD, INNER_STEPS, EPSILON = 0.6, 0.3, 0.1, 32, 0.3
_POOL, _NEIGHBOURS = 4096, 6


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """A target as a function of its `data`, with starts and a way to check draws.

    Attributes:
        starts: Draws of the target; or one position, from which a first run settles.
        neighbours: A stack of positions near one, of which that one is a neighbour in turn.
        density: The log density, if the target has none to call. Then there is no derivative.
    """

    target: Callable[[Any], Any]
    data: Any
    starts: np.ndarray
    neighbours: Callable[[Any], Any]
    density: Any = None


def shifted(size, length):
    shifts = np.random.default_rng(0).normal(0, length / size**0.5, (_NEIGHBOURS, size))
    return lambda x: x + np.concatenate([shifts, -shifts]).astype(np.float32)


def log_prior(x):
    return -2 * jnp.sum(jnp.log1p(x**2 / 3))


def counts(rows, size):
    """A Poisson regression with a Student prior."""
    rng = np.random.default_rng(7)
    features = (rng.normal(size=(rows, size)) / size**0.5).astype(np.float32)
    seen = rng.poisson(np.exp(features @ rng.normal(0, 0.5, size))).astype(np.float32)

    def logdensity(x, features, seen):
        rates = features @ x.astype(features.dtype)
        return jnp.sum(seen * rates - jnp.exp(rates)) + log_prior(x)

    def target(seen):
        return mc.Target(logdensity, (features, seen))

    step = (size / rows) ** 0.5
    pool = mc.sample(0, target(seen), np.zeros(size), mc.HMC(step / 4, 8), warmup=0, draws=1100)
    starts = rng.permutation(pool.draws[:, -_POOL // 4 :].reshape(_POOL, size))
    return Model(target, seen, starts, shifted(size, step))


def whole(model, dtype, labels=None):
    """The same density on whole numbers, or on those below `labels`."""
    size = model.starts.shape[1]
    steps = np.concatenate([sign * np.eye(_NEIGHBOURS, size, dtype=np.int32) for sign in (1, -1)])

    def neighbours(x):
        return ((x + steps) % labels if labels else x + steps).astype(dtype)

    return dataclasses.replace(model, starts=np.zeros((1, size), dtype), neighbours=neighbours)


def log_pairs(x, centre=0.0):
    """A normal whose halves have the correlation `RHO`, up to a constant."""
    first, second = jnp.split(x - centre, 2)
    return -jnp.sum(first**2 + (second - RHO * first) ** 2 / (1 - RHO**2)) / 2


def correlated(z):
    half = z.shape[-1] // 2
    mixed = RHO * z[..., :half] + (1 - RHO**2) ** 0.5 * z[..., half:]
    return z.__array_namespace__().concat([z[..., :half], mixed], axis=-1)


def pairs(size):
    starts = correlated(np.random.default_rng(0).standard_normal((_POOL, size), np.float32))
    return Model(lambda c: mc.Target(log_pairs, (c,)), np.float32(0), starts, shifted(size, 1))


def draw_half(which):
    def draw(key, x, centre=0.0):
        other = jnp.split(x - centre, 2)[1 - which]
        return centre + RHO * other + (1 - RHO**2) ** 0.5 * jax.random.normal(key, other.shape)

    return draw


def plain_gibbs(key, x):
    for which, own in enumerate(jax.random.split(key)):
        x = jax.lax.dynamic_update_slice(x, draw_half(which)(own, x), [which * len(x) // 2])
    return x


def draw_slice(key, log_height, x, centre=0.0):
    z = jax.random.normal(key, (len(x) + 2,))
    return centre + correlated(z[2:] * jnp.sqrt(-2 * log_height / (z @ z)))


def plain_slice(key, x):
    height_key, key = jax.random.split(key)
    return draw_slice(key, log_pairs(x) - jax.random.exponential(height_key), x)


class Responses(NamedTuple):
    """Normal data around `features @ weights`, with the normaliser left out."""

    features: Any
    weights: Any

    def __call__(self, y):
        return (y @ self.features) @ self.weights - y @ y / 2

    def draw_exact(self, key):
        return self.features @ self.weights + jax.random.normal(key, (len(self.features),))


def simulated(rows):
    """A regression on two predictors: as an `Intractable`, as an `ABC`, and their plain steps."""
    rng = np.random.default_rng(0)
    features = np.linalg.qr(rng.normal(size=(rows, 2)))[0].astype(np.float32)
    seen = rng.standard_normal(rows, np.float32)

    def model(x):
        return Responses(features, x)

    def simulate(key, x):
        return model(x).draw_exact(key)

    def summary(y):
        return y @ features

    def posterior(x):
        return -jnp.sum(x**2 + (x - summary(seen)) ** 2) / 2

    def prior(x):
        return -x @ x / 2

    def inner_chain(key, x):
        mala = blackjax.mala(model(x), 0.5**2 / 2)
        keys = jax.random.split(key, INNER_STEPS)
        return jax.lax.scan(lambda s, k: (mala.step(k, s)[0], ()), mala.init(seen), keys)[0][0]

    def exchanged(x, new, y):
        return model(new)(seen) - model(x)(seen) + model(x)(y) - model(new)(y)

    def hit(x, new, y):
        return jnp.where(jnp.linalg.norm(summary(y) - summary(seen)) < EPSILON, 0, -jnp.inf)

    def plain(draw, judge):
        def step(key, x):
            keys = jax.random.split(key, 3)
            new = x + jax.random.normal(keys[0], x.shape)
            log_ratio = prior(new) - prior(x) + judge(x, new, draw(keys[1], new))
            return jnp.where(jnp.log(jax.random.uniform(keys[2])) < log_ratio, new, x)

        return step

    starts = summary(seen) / 2 + rng.standard_normal((_POOL, 2), np.float32) / 2**0.5
    common = (seen, starts, shifted(2, 0.7), posterior)
    return (
        Model(lambda y: mc.Intractable(prior, model, y), *common),
        Model(lambda y: mc.ABC(prior, simulate, y, EPSILON, summary=summary), *common),
        *(plain(simulate, exchanged), plain(inner_chain, exchanged), plain(simulate, hit)),
    )


def ising(shape):
    flips = 1 - 2 * np.eye(_NEIGHBOURS * 5, np.prod(shape), dtype=np.int8)[::5].reshape(-1, *shape)
    start = np.ones((1, *shape), np.int8)
    return Model(lambda b: mc.lattice.Ising(shape, b, FIELD), BETA, start, lambda x: x * flips)


def plain_sweep(key, spins):
    colours, chance = np.indices(spins.shape).sum(0) % 2, jax.random.uniform(key, spins.shape)
    for colour in (0, 1):
        pull = sum(jnp.roll(spins, shift, axis) for shift in (1, -1) for axis in (0, 1)) + FIELD
        flips = (colours == colour) & (chance < jnp.exp(-2 * BETA * spins * pull))
        spins = jnp.where(flips, -spins, spins)
    return spins


def plain_random_sites(key, spins):
    (height, width), noise = spins.shape, jax.random.uniform(key, (spins.size, 3))

    def update(spins, uniforms):
        i, j = (uniforms[:2] * np.array([height, width])).astype(int)
        around = spins[
            (i + np.array([1, -1, 0, 0])) % height, (j + np.array([0, 0, 1, -1])) % width
        ]
        flips = uniforms[2] < jnp.exp(-2 * BETA * spins[i, j] * (around.sum() + FIELD))
        return spins.at[i, j].multiply(jnp.where(flips, -1, 1).astype(spins.dtype)), ()

    return jax.lax.scan(update, spins, noise)[0]


def scipy_clusters(key, spins):
    def flipped(seed, spins):
        rng, spins = np.random.default_rng(np.ravel(seed)), np.asarray(spins)
        sites = np.arange(spins.size).reshape(spins.shape)
        ends = np.stack([np.roll(sites, 1, axis) for axis in (-2, -1)])
        is_open = (spins.flat[ends] == spins) & (rng.random(ends.shape) > np.exp(-2 * BETA))
        bonds = (np.broadcast_to(sites, ends.shape)[is_open], ends[is_open])
        graph = sparse.coo_array((np.ones(len(bonds[0])), bonds), (spins.size,) * 2)
        count, labels = sparse.csgraph.connected_components(graph, directed=False)
        is_up = rng.logistic(size=count) < 2 * BETA * FIELD * np.bincount(labels)
        return np.where(is_up, 1, -1).astype(spins.dtype)[labels].reshape(spins.shape)

    seed = jax.random.key_data(key)
    return jax.pure_callback(flipped, spins, seed, spins, vmap_method="expand_dims")


def salesman(size):
    """Tours of random cities, and a plain step of one 2-opt move."""
    cities, heat = np.random.default_rng(3).random((size, 2), np.float32), 0.5 / size**0.5
    distances = jnp.linalg.norm(cities[:, None] - cities, axis=-1)

    def reverse(tour, i, j):
        place = jnp.arange(size)
        return tour[jnp.where((place > i) & (place <= j), i + j + 1 - place, place)]

    def step(key, tour):
        uniforms = jax.random.uniform(key, (3,))
        i, j = jnp.sort((uniforms[:2] * size).astype(int))
        a, b, c, d = tour[jnp.array([i, i + 1, j, j + 1]) % size]
        rise = distances[a, c] + distances[b, d] - distances[a, b] - distances[c, d]
        return jnp.where(jnp.log(uniforms[2]) < -rise / heat, reverse(tour, i, j), tour)

    def neighbours(tour):
        return jnp.stack([reverse(tour, i, i + 2) for i in range(1, 1 + _NEIGHBOURS)])

    def target(heat):
        return mc.tours.Salesman(cities, temperature=heat)

    return Model(target, heat, np.arange(size, dtype=np.int32)[None], neighbours), step
