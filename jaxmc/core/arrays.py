"""Small helpers for arrays that may be traced, batched or on the host."""

from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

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


def blank_unless(valid: AnyArray, tree: PyTree, floats_only: bool = False) -> PyTree:
    """NaN, or the lowest integer, in place of values whose leading axes are not `valid`."""
    if not is_traced(valid) and np.asarray(valid).all():  # under jit, its own all() would trace
        return tree
    xp = namespace(valid, tree)

    def blank(x: AnyArray) -> AnyArray:
        keep = xp.expand_dims(valid, tuple(range(np.ndim(valid), x.ndim)))
        if jnp.issubdtype(x.dtype, jnp.inexact):
            return x * xp.where(keep, 1, xp.nan).astype(x.dtype)  # derivatives are NaN too
        if floats_only:
            return x
        return xp.where(keep, x, False if x.dtype == bool else jnp.iinfo(x.dtype).min)

    return jax.tree.map(blank, tree)


def full_precision() -> Any:
    """A context for exact float32 matrix products, unless the user has chosen otherwise."""
    return jax.default_matmul_precision(jax.default_matmul_precision.value or "highest")


def matmul(a: Array, b: Array) -> Array:
    """A product at full precision, which is not the default on a GPU."""
    return jnp.matmul(a, b, precision=jax.lax.Precision.HIGHEST)


def traced_once(function: Callable[..., Any]) -> Any:
    """`function` under a `jit` that only keeps its trace, and leaves no call in the program.

    A call would hold the arrays that it closes over, so that new ones would compile it again.
    """
    modes: Any = getattr(jax, "Inline", None)  # where it exists, True inlines too late
    return jax.jit(function, inline=modes.JAX_EARLY if modes else True)


def take(tree: PyTree, index: Any) -> PyTree:
    """These entries of the first axis of every leaf."""
    return jax.tree.map(lambda x: x[index], tree)


def shapes_of_one(tree: PyTree) -> PyTree:
    """The shapes of `take(tree, 0)`, for arrays or for shapes."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), tree)


def lookup(table: AnyArray, *indices: Any) -> Array:
    """`table[indices]` for indices that are in range, without the checks that cost more."""
    return jnp.asarray(table).at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
