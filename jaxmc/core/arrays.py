"""Small helpers for arrays that may be traced, batched or on the host."""

from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap

Array = jax.Array
# Users' positions are indexed and called on freely, which a precise recursive type would forbid.
PyTree = Any
# A NumPy or JAX array, in code that serves both.
AnyArray = Any
Scalar = chex.Numeric


def is_traced(*trees: PyTree) -> bool:
    """Whether any leaf is a tracer."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def namespace(*trees: PyTree) -> Any:
    """`jax.numpy` for traced values, else NumPy, which has nothing to compile."""
    return jnp if is_traced(*trees) else np


def select(condition: Array, on_true: PyTree, on_false: PyTree) -> PyTree:
    """One of two pytrees of the same structure, by a scalar condition."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), on_true, on_false)


def matmul(a: Array, b: Array) -> Array:
    """A product at full precision, which is not the default on a GPU."""
    return jnp.matmul(a, b, precision=jax.lax.Precision.HIGHEST)


@custom_vmap
def any_chain(flag: Array) -> Array:
    """`flag` itself; under `vmap`, one unbatched flag that says whether any member has it.

    A loop on this condition keeps its counter unbatched, so indexing stays a cheap slice and JAX
    does not mask the whole carry. The body must leave the outputs of finished members alone.
    """
    return flag


@any_chain.def_vmap
def _any_chain_batched(size: int, batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return any_chain(jnp.any(flags)), False
