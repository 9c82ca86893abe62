"""Shortening a tour until no simple move between near cities helps."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmc.core.arrays import Array, lookup
from jaxmc.core.lockstep import any_chain
from jaxmc.tours.two_opt import reversed_between

_NEIGHBOURS, _BRIDGES, _SHORT_SEGMENT, _MOVES_PER_CITY = 8, 5, 3, 10


def nearest(distances: Array) -> Array:
    """The few nearest others of each city, `[rank, city]`."""
    others = jnp.where(np.eye(len(distances), dtype=bool), jnp.inf, distances)
    return lax.top_k(-others, min(_NEIGHBOURS, len(distances) - 1))[1].T


def polished(distances: Array, neighbours: Array, tour: Array) -> Array:
    """The tour after the best 2-opt or Or-opt move (Or, 1976), again and again.

    Or-opt moves consecutive cities elsewhere: up to three, or any number if the gap closes between
    near cities. Every move joins a city to one of its `neighbours`. The result may start anywhere.
    """

    def is_open(carry: tuple[Array, Array, Array]) -> Array:
        _, failures, moves = carry
        return any_chain(failures < 2) & (moves < _MOVES_PER_CITY * len(tour))

    def improve(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        tour, failures, moves = carry
        better, has_gained = _best_move(distances, neighbours, tour)
        # Moves are sought in one direction of travel, so that alternates.
        tour = jnp.where(failures < 2, jnp.where(has_gained, better, tour)[::-1], tour)
        return tour, jnp.where(has_gained, 0, failures + 1), moves + 1

    return lax.while_loop(is_open, improve, (tour, jnp.int32(0), jnp.int32(0)))[0]


def _best_move(distances: Array, neighbours: Array, tour: Array) -> tuple[Array, Array]:
    size = len(tour)
    places = jnp.arange(size, dtype=jnp.int32)

    def ahead(x: Array, steps: int) -> Array:
        return jnp.roll(x, -steps)

    def wrapped(place: Array) -> Array:
        return jnp.where(place < 0, place + size, jnp.where(place >= size, place - size, place))

    edges = lookup(distances, tour, ahead(tour, 1))
    near = jnp.take(neighbours, tour, axis=1, mode="clip")
    there = lookup(places.at[tour].set(places, unique_indices=True), near)
    offset, joined = wrapped(there - places), lookup(distances, tour, near)
    after, before = (lookup(ahead(tour, step), there) for step in (1, -1))
    saved_after, saved_before = (lookup(x, there) - joined for x in (edges, ahead(edges, -1)))

    reversals = edges + saved_after - lookup(distances, ahead(tour, 1), after)

    # By [segment, rank, place]. A segment is short, or leaves a gap between two near cities.
    short = jnp.broadcast_to(
        1 + np.arange(_SHORT_SEGMENT, dtype=np.int32)[:, None], (_SHORT_SEGMENT, size)
    )
    lengths = jnp.concatenate([short, jnp.roll(offset[:_BRIDGES], 1, 1) - 1])[:, None]
    ends = wrapped(places + lengths - 1)
    last, beyond, cut = (lookup(x, ends) for x in (tour, ahead(tour, 1), edges))
    freed = ahead(edges, -1) + cut - lookup(distances, ahead(tour, -1), beyond)
    freed = jnp.where(lengths > 0, freed, -jnp.inf)
    forwards = freed + saved_after - lookup(distances, last, after)
    forwards = jnp.where((offset >= lengths) & (offset < size - 1), forwards, 0)
    backwards = jnp.where(
        offset > lengths, freed + saved_before - lookup(distances, last, before), 0
    )

    table = jnp.concatenate([reversals[None], forwards, backwards])
    start = jnp.argmax(table.max((0, 1))).astype(jnp.int32)
    column = table[:, :, start]
    kind, rank = jnp.divmod(jnp.argmax(column).astype(jnp.int32), len(neighbours))
    is_backwards, segment = jnp.divmod(kind - 1, len(lengths))
    goal = offset[rank, start]
    moved = jnp.where(
        kind == 0,
        reversed_between(places, jnp.int32(1), goal),
        _shifted(places, lengths[segment, 0, start], goal - is_backwards, is_backwards == 1),
    )
    # A smaller gain may be rounding, which could go round in circles.
    return lookup(tour, wrapped(moved + start)), column.max() > 2e-6 * edges.max()


def _shifted(places: Array, length: Array, end: Array, is_backwards: Array) -> Array:
    """Where each place gets its city from, if the first `length` go after the one at `end`."""
    within = places - (end + 1 - length)
    segment = jnp.where(is_backwards, length - 1 - within, within)
    return jnp.where(places > end, places, jnp.where(within < 0, places + length, segment))
