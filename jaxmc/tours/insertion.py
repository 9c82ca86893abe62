"""Adding cities to a partial tour, and removing them.

A partial tour of `size` cities holds them in its first places, and then the others in the order in
which they will be added. On the ladder, that is the order of their numbers.
"""

from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxmc.core.arrays import Array, lookup
from jaxmc.core.lockstep import repeat


def build_order(distances: Any) -> Array:
    """The cities from city 0 on, each the farthest from those before it."""
    distances = jnp.asarray(distances)

    def choose(gaps: Array, _: None) -> tuple[Array, Array]:
        city = jnp.argmax(gaps).astype(jnp.int32)
        return jnp.minimum(gaps, distances[city]).at[city].set(-1), city

    return lax.scan(choose, jnp.full_like(distances[0], jnp.inf), length=len(distances))[1]


def detours(distances: Array, tour: Array, size: Any) -> Array:
    """What the next city would add to the length in the edge after each place, or else `inf`."""
    reach = lookup(distances, _next_city(tour, size), tour)
    added = reach + _following(reach, size) - lookup(distances, tour, _following(tour, size))
    return jnp.where(jnp.arange(len(tour)) < size, added, jnp.inf)


def partial_length(distances: Array, tour: Array, size: Any) -> Array:
    """The length of a partial tour."""
    return lookup(distances, tour, _following(tour, size)).sum(where=jnp.arange(len(tour)) < size)


def inserted(tour: Array, size: Any, place: Array) -> Array:
    """The partial tour with the next city after this place."""
    places = jnp.arange(len(tour), dtype=jnp.int32)
    shifted = jnp.where((places > place) & (places <= size), jnp.roll(tour, 1), tour)
    return jnp.where(places == place + 1, _next_city(tour, size), shifted)


def without_last(tour: Array, size: Any) -> Array:
    """The partial tour without its highest city."""
    places = jnp.arange(len(tour), dtype=jnp.int32)
    place = jnp.where(tour == size - 1, places, 0).max()
    return jnp.where(
        places >= size - 1, places, jnp.where(places < place, tour, jnp.roll(tour, -1))
    )


def restricted(tour: Array, size: Any) -> Array:
    """The partial tour that a longer one makes on the first `size` cities."""
    return tour[jnp.argsort(jnp.where(tour < size, 0, tour), stable=True)]


def resized(uniforms: Array, model: Any, tour: Array, size: Array, goal: Array) -> tuple[Any, Any]:
    """A proposal of `goal` cities, with the log of its ratio of densities and proposal chances.

    Each new city goes into an edge drawn by its weight. Every edge is offered, since otherwise some
    removals could not be undone. There must be a uniform for each city added or removed.
    """
    is_up = goal > size

    def one_city(i: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        tour, size, log_ratio = carry
        # Either way the weights are those on the smaller of the two tours.
        smaller, fewer = jnp.where(is_up, tour, without_last(tour, size)), size - ~is_up
        costs = detours(model.distances, smaller, fewer)
        least = costs.min()
        weights = jnp.cumsum(jnp.exp(model.log_weight(costs - least)))
        log_total = jnp.log(weights[-1]) + model.log_weight(least)
        uniform = lax.dynamic_index_in_dim(uniforms, i, keepdims=False)
        place = jnp.minimum(jnp.sum(weights < uniform * weights[-1], dtype=jnp.int32), size - 1)
        step = jnp.sign(goal - size)
        new = jnp.where(is_up, inserted(tour, size, place), smaller)
        return (
            jnp.where(step == 0, tour, new),
            size + step,
            log_ratio + jnp.where(step == 0, 0, step * log_total),
        )

    tour, _, log_ratio = repeat(len(uniforms), one_city, (tour, size, jnp.zeros_like(uniforms[0])))
    return tour, log_ratio


def _next_city(tour: Array, size: Any) -> Array:
    return lax.dynamic_index_in_dim(tour, size, keepdims=False)


def _following(values: Array, size: Any) -> Array:
    return jnp.where(jnp.arange(len(values)) == size - 1, values[0], jnp.roll(values, -1))
