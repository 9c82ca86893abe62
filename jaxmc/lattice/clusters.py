"""The clusters that open bonds make, each named by its lowest site.

Both methods keep a forest in which no site's parent is above it, and give the same names.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import sequential_vmap

from jaxmc.core.arrays import Array
from jaxmc.core.lockstep import any_chain
from jaxmc.core.random import unfused
from jaxmc.lattice.bitwise import blend
from jaxmc.lattice.geometry import Geometry

_WORD = 32
# Flags are packed from this many columns side by side, so that a word's bonds are near each other.
_LANES = 16


def cluster_labels(geometry: Geometry, is_open: Array) -> Array:
    """For each site, the lowest number in its cluster. `is_open` has the shape of the bonds."""
    labels = lax.platform_dependent(geometry, is_open, cpu=join_in_turn, default=join_at_once)
    return labels.reshape(geometry.shape)


def join_at_once(geometry: Geometry, is_open: Array) -> Array:
    """For a GPU: hang every root on the lowest root that it touches, and repeat."""

    def until_settled(improve: Any, parents: Array) -> Array:
        def step(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            new = improve(carry[0])
            return new, any_chain((new != carry[0]).any())

        return lax.while_loop(lambda carry: carry[1], step, (parents, jnp.array(True)))[0]

    def hook(parents: Array) -> Array:
        roots = until_settled(lambda x: x[x[x]], parents)
        ends = geometry.ends(roots.reshape(geometry.shape))
        low, high = jnp.minimum(*ends), jnp.maximum(*ends)
        return roots.at[jnp.where(is_open & (low < high), high, len(roots))].min(low, mode="drop")

    return until_settled(hook, geometry.links(is_open).ravel())


@sequential_vmap
def join_in_turn(geometry: Geometry, is_open: Array) -> Array:
    """For a CPU: Rem's union-find with splicing (Patwary, Blair and Manne, 2010).

    Only the bonds that `links` leaves between trees go through it. XLA compiles each of these
    small loops as one function, and their bodies do not branch.
    """
    word = is_open.ravel()[0].astype(jnp.uint32)

    def flat(compute: Any) -> Any:  # fused with the reshape, it would not vectorise
        return jax.tree.map(jnp.ravel, unfused(compute, word))

    def crossing() -> tuple[Array, Array, Array]:
        first, second = geometry.ends(parents.reshape(geometry.shape))
        return first, second, is_open & (first != second)

    parents = _flattened(flat(lambda: geometry.links(is_open)))
    first, second, crosses = flat(crossing)
    count, bonds = _places(crosses)

    def start(number: Array) -> tuple[Array, Array]:
        bond = _get(bonds, number)
        return _get(first, bond), _get(second, bond)

    # It writes before it reads, which is what lets XLA update the parents in place.
    def climb(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        number, parents, a, b, above_a, above_b = carry
        site, other = jnp.where(above_a > above_b, a, b), jnp.where(above_a > above_b, b, a)
        high = jnp.maximum(above_a, above_b)
        parents = _put(parents, site, jnp.minimum(above_a, above_b))
        is_joined = (above_a == above_b) | (site == high)
        choices = zip(start(number + 1), (high, other), strict=True)
        a, b = (blend(-is_joined.astype(jnp.int32), *choice) for choice in choices)
        return number + is_joined, parents, a, b, _get(parents, a), _get(parents, b)

    a, b = start(jnp.int32(0))
    carry: tuple[Array, ...] = (jnp.int32(0), parents, a, b, a, b)
    return _flattened(lax.while_loop(lambda carry: carry[0] < count, climb, carry)[1])


def _flattened(parents: Array) -> Array:
    """Each site's root. Taken in order, a site finds its parent done."""

    def settle(site: Array, parents: Array) -> Array:
        return _put(parents, site, _get(parents, _get(parents, site)))

    return lax.fori_loop(0, len(parents), settle, parents, unroll=4)


def _places(flags: Array) -> tuple[Array, Array]:
    """How many flags are set, and an array that starts with their places."""
    tiles = jnp.pad(flags, (0, -len(flags) % (_WORD * _LANES))).reshape(-1, _WORD, _LANES)
    bits = jnp.arange(_WORD, dtype=jnp.uint32)[:, None]
    words = (tiles.astype(jnp.uint32) << bits).sum(1, jnp.uint32).ravel()

    def take(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        number, word, count, places = carry
        bit = _WORD - 1 - lax.clz(word & -word).astype(jnp.int32)
        lane = number & (_LANES - 1)
        places = _put(places, count, (number - lane) * _WORD + bit * _LANES + lane)
        rest = word & (word - 1)
        following = jnp.where(rest == 0, _get(words, number + 1), rest)
        return number + (rest == 0), following, count + (word != 0), places

    zero = jnp.int32(0)
    carry: tuple[Array, ...] = (zero, words[0], zero, jnp.zeros(len(flags) + 1, jnp.int32))
    _, _, count, places = lax.while_loop(lambda carry: carry[0] < len(words), take, carry)
    return count, places


def _get(values: Array, index: Array) -> Array:
    return lax.dynamic_index_in_dim(values, index, 0, False, allow_negative_indices=False)


def _put(values: Array, index: Array, value: Array) -> Array:
    return lax.dynamic_update_index_in_dim(values, value, index, 0, allow_negative_indices=False)
