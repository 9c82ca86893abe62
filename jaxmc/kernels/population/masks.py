"""Random choices of entries. None depends on the state, so moves by them are symmetric."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxmc.core.arrays import Array, PyTree
from jaxmc.core.lockstep import repeat


def subset(uniforms: Array, size: int) -> Array:
    """A mask of as many distinct entries as there are uniforms, by Floyd's algorithm."""
    entries = jnp.arange(size, dtype=jnp.int32)

    def add(turn: Array, mask: Array) -> Array:
        newest = size - len(uniforms) + turn
        uniform = lax.dynamic_index_in_dim(uniforms, turn, keepdims=False)
        drawn = entries == (uniform * (newest + 1)).astype(jnp.int32)
        return mask | jnp.where((mask & drawn).any(), entries == newest, drawn)

    return repeat(len(uniforms), add, jnp.zeros(size, bool))


def segments(uniforms: Array, size: int) -> Array:
    """A mask of every other segment between distinct cuts, one for each uniform."""
    cuts = jnp.pad(subset(uniforms, size - 1), (1, 0))
    return jnp.cumsum(cuts, dtype=jnp.int32) % 2 == 1


def by_leaf(mask: Array, like: PyTree) -> Any:
    """A flat mask in the structure of a position."""
    leaves, treedef = jax.tree.flatten(like)
    pieces = jnp.split(mask, list(itertools.accumulate(x.size for x in leaves))[:-1])
    return jax.tree.map(lambda p, x: p.reshape(x.shape), jax.tree.unflatten(treedef, pieces), like)
