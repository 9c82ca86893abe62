"""Arithmetic on 32 numbers at once. A number is a list of words: its bit planes, lowest first."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmc.core.arrays import Array

# Probabilities are multiples of 2 ** -PRECISION.
PRECISION = 26
# `below` decides most lanes by this many planes, and gives the rest 16 bits each.
_PLANES, _TIE_BITS = 10, 16
FEW_WORDS = 12
CERTAIN = 2**PRECISION


def add_up(*columns: Sequence[Array]) -> list[Array]:
    """The sum of single bits, where those in `columns[i]` are worth `2 ** i`."""
    largest = sum(len(column) << place for place, column in enumerate(columns))
    planes, carries = [], list[Array]()
    for place in range(largest.bit_length()):
        bits, carries = [*(columns[place] if place < len(columns) else ()), *carries], []
        while len(bits) > 1:
            a, b = bits.pop(), bits.pop()
            c = bits.pop() if bits else None
            carries.append(a & b if c is None else blend(a ^ b, c, a))
            bits.append(a ^ b if c is None else a ^ b ^ c)
        planes.append(bits[0])
    return planes


def blend(mask: Array, ones: Any, zeros: Any) -> Array:
    """The bits of `ones` where the mask is set, and elsewhere those of `zeros`."""
    return lax.bitwise_xor(zeros, lax.bitwise_and(mask, lax.bitwise_xor(ones, zeros)))


def look_up(
    index: Sequence[Array], table: Sequence[Any], pick: Callable[..., Array] = blend
) -> Any:
    """`table[index]` in each lane. The table's entries are words."""
    for plane in index:
        pairs = [table[i : i + 2] for i in range(0, len(table), 2)]
        table = [pick(plane, *pair[::-1]) if len(pair) == 2 else pair[0] for pair in pairs]
    return table[0]


def bit_at(word: Array, place: int) -> Array:
    """32 copies of one bit of a word."""
    return lax.shift_right_arithmetic(lax.shift_left(word, np.uint32(31 - place)), np.uint32(31))


def logistic_threshold(log_odds: Array) -> Array:
    """The probability with these log odds, for `below`."""
    return _threshold(jax.nn.sigmoid(log_odds), jax.nn.sigmoid(-log_odds))


def exponential_threshold(cost: Array) -> Array:
    """The probability `exp(-cost)`, for `below`."""
    # XLA's own expm1 can be three roundings off in float32.
    series = jnp.ones_like(cost)
    for order in range(10, 1, -1):
        series = 1 - cost / order * series
    return _threshold(jnp.exp(-cost), jnp.where(cost < 1, cost * series, 1))


def _threshold(chance: Array, complement: Array) -> Array:
    """It is taken from the smaller of the two, which is the more precise."""
    small = jnp.round(jnp.minimum(chance, complement) * CERTAIN).astype(jnp.uint32)
    return jnp.where(chance <= complement, small, CERTAIN - small)


def below(words: Sequence[Array], index: Sequence[Array], thresholds: Array) -> Array:
    """In each lane, whether a uniform of its own is below `thresholds[index]`.

    The uniforms are compared one bit plane at a time, highest first. Given `PRECISION` random
    words, that is all, and a higher threshold never clears a lane. Given `FEW_WORDS`, one lane in
    1,024 is still tied after ten planes, and the first four of those get their last 16 bits from
    the other two words. A fifth tie, which befalls a lane once in 3e10, counts as not below.
    """
    planes = PRECISION if len(words) == PRECISION else _PLANES
    shape = words[0].shape
    entries = [jnp.broadcast_to(entry, shape) for entry in thresholds]
    # On a GPU each number worked out from the thresholds is an input of the sweep's kernel, and
    # past 96 inputs XLA stores the random words. This table is one input.
    table = jnp.stack([bit_at(thresholds, place) for place in range(PRECISION + 1)])
    table = lax.optimization_barrier(table)

    def plane_at(place: int) -> Array:
        return look_up(index, [jnp.broadcast_to(x, shape) for x in table[place]], _mix)

    is_below, is_tied = plane_at(PRECISION), jnp.full(shape, np.uint32(2**32 - 1))
    for plane, word in enumerate(words[:planes]):
        bits = plane_at(PRECISION - 1 - plane)
        is_below |= is_tied & bits & ~word
        is_tied &= ~(bits ^ word)
    low = np.uint32(2**_TIE_BITS - 1)
    for rest in (half for word in words[planes:] for half in (word >> _TIE_BITS, word & low)):
        lane = is_tied & lax.neg(is_tied)
        limit = look_up([(plane & lane) != 0 for plane in index], entries, lax.select) & low
        is_below |= jnp.where(rest < limit, lane, 0)
        is_tied ^= lane
    return is_below


def _mix(mask: Array, ones: Array, zeros: Array) -> Array:
    """`blend`, with no term in `ones` and `zeros` alone."""
    return (mask & ones) | (~mask & zeros)


def count(words: Sequence[Array]) -> Array:
    """The number of bits that are set, in arrays of one shape."""
    return functools.reduce(lax.add, map(lax.population_count, words)).sum(dtype=jnp.uint32)
