"""From a partial tour to a whole one. This is a heuristic, and ignores weights."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmc.core.arrays import Array, lookup
from jaxmc.tours.insertion import detours, inserted


def completed(distances: Array, partial: Array, others: Array, window: int) -> Array:
    """The tour with each of the other cities in turn in its cheapest edge.

    After each insertion, the `window` cities around it are put in their best order. The result may
    start at any city.
    """
    places, window = jnp.arange(len(distances), dtype=jnp.int32), min(window, len(partial) - 1)

    def add(size: Array, tour: Array) -> Array:
        place = jnp.argmin(detours(distances, tour, size)).astype(jnp.int32)
        tour = inserted(tour, size, place)
        if window < 2:
            return tour
        turned = places + (place - window // 2) % (size + 1)  # the window comes first
        turned = jnp.where(turned > size, turned - (size + 1), turned)
        tour = lookup(tour, jnp.where(places <= size, turned, places))
        path = tour[: window + 2]
        order = shortest_path(lookup(distances, path[:, None], path))
        return jnp.concatenate([tour[:1], lookup(path, order), tour[window + 1 :]])

    tour = jnp.concatenate([partial, others])
    return lax.fori_loop(jnp.int32(len(partial)), jnp.int32(len(places)), add, tour)


def shortest_path(distances: Array) -> Array:
    """The best order of the other cities between the first and the last (Held and Karp, 1962)."""
    size = len(distances) - 2
    between, (rows, parents) = distances[1:-1, 1:-1], _subsets(size)
    # For each set of cities, the shortest way from the first through all of it to each member.
    layers = [jnp.where(np.eye(size, dtype=bool), distances[0, 1:-1], jnp.inf)]
    for parent in parents:
        onward = functools.reduce(
            jnp.minimum, (layers[-1][:, i, None] + between[i] for i in range(size))
        )
        layers.append(jnp.where(parent >= 0, lookup(onward.ravel(), parent.clip(0)), jnp.inf))

    left, city = jnp.int32(2**size - 1), jnp.int32(size + 1)
    order: list[Array] = []
    for layer in reversed(layers):
        lengths = lookup(layer, lookup(rows, left)) + lookup(distances.T, city)[1:-1]
        city = jnp.argmin(lengths).astype(jnp.int32) + 1
        left, order = left - (1 << (city - 1)), [city, *order]
    return jnp.stack(order)


@functools.cache
def _subsets(size: int) -> tuple[np.ndarray, list[np.ndarray]]:
    """Each bit set's row among those of its size; and by size from 2, where its parents are."""
    sets, bits = np.arange(2**size), 1 << np.arange(size)
    layers = [sets[np.bitwise_count(sets) == members] for members in range(1, size + 1)]
    rows = np.zeros(2**size, np.int32)
    for layer in layers:
        rows[layer] = np.arange(len(layer))
    parents = [
        np.where(layer[:, None] & bits, rows[layer[:, None] ^ bits] * size + np.arange(size), -1)
        for layer in layers[1:]
    ]
    return rows, [parent.astype(np.int32) for parent in parents]
