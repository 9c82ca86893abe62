"""Turning what users write as a position into arrays of settled dtypes."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.core.arrays import PyTree, namespace
from jaxmc.core.errors import SamplingError
from jaxmc.core.space import leaf_names


def as_arrays(position: PyTree, real: bool = False) -> PyTree:
    """Every leaf as an array; with `real`, integers become floats.

    Python floats, and integers that are converted, take the precision of the other leaves.
    """
    leaves, treedef = jax.tree.flatten(position)
    types = [_type_of(leaf, name) for leaf, name in zip(leaves, leaf_names(position), strict=True)]
    if not any(kind.size for kind in types):
        raise SamplingError(f"The position has no numbers in it: {position!r}.")
    floats = [t.dtype for t in types if jnp.issubdtype(t.dtype, jnp.floating) and not t.weak_type]
    common = jnp.result_type(*floats or [float])

    def convert(leaf: Any, kind: Any) -> Any:
        follows = kind.weak_type if jnp.issubdtype(kind.dtype, jnp.floating) else real
        return namespace(leaf).asarray(leaf, common if follows else kind.dtype)

    return jax.tree.unflatten(treedef, map(convert, leaves, types))


def as_stack(positions: PyTree, holder: str, each: str) -> PyTree:
    """Several positions as arrays. Raises unless all leaves share a first axis."""
    given = as_arrays(positions)
    shapes = [leaf.shape for leaf in jax.tree.leaves(given)]
    if len({shape[:1] for shape in shapes}) != 1 or not shapes[0]:
        raise SamplingError(
            f"Every leaf of {holder} needs a first axis of the same length, one entry for each "
            f"{each}; got the shapes {dict(zip(leaf_names(given), shapes, strict=True))}."
        )
    return given


def matched(value: PyTree, position: PyTree, source: str) -> PyTree:
    """What a user's function returned, in the structure of the position, whose shapes it needs."""
    wanted, got = (
        dict(zip(leaf_names(tree), map(jnp.asarray, jax.tree.leaves(tree)), strict=True))
        for tree in (position, value)
    )
    shapes = [{name: x.shape for name, x in leaves.items()} for leaves in (got, wanted)]
    if shapes[0] != shapes[1]:
        raise SamplingError(f"{source} has the shapes {shapes[0]}, but must have {shapes[1]}.")
    return jax.tree.unflatten(jax.tree.structure(position), [got[name] for name in wanted])


def cast_like(value: PyTree, position: PyTree) -> PyTree:
    """`value` in the dtypes of the position."""
    return jax.tree.map(lambda new, old: new.astype(old.dtype), value, position)


def widened(position: PyTree, values: PyTree) -> PyTree:
    """The position in dtypes that can hold such values. Floats keep their precision."""

    def widen(leaf: Any, as_real: Any, new: Any) -> Any:
        if jnp.issubdtype(new.dtype, jnp.floating) or leaf.dtype == as_real.dtype:
            return as_real
        dtype = jnp.result_type(leaf, new)
        return leaf if dtype == leaf.dtype else leaf.astype(dtype)

    return jax.tree.map(widen, position, as_arrays(position, real=True), values)


def size_of(position: PyTree) -> int:
    """The number of entries in all leaves."""
    return sum(map(np.size, jax.tree.leaves(position)))


def is_boolean(position: PyTree) -> bool:
    """Whether all leaves are."""
    return all(jnp.result_type(leaf) == jnp.bool_ for leaf in jax.tree.leaves(position))


def precision(position: PyTree) -> Any:
    """The float dtype of densities and uniforms at this position."""
    return jnp.result_type(0.0, *jax.tree.leaves(position))


def _type_of(leaf: Any, name: str) -> Any:
    try:
        kind = jax.typeof(leaf)
    except TypeError:
        raise SamplingError(
            f"'{name}' in the position is a {type(leaf).__name__}; it must be a number or an array."
        ) from None
    if jnp.issubdtype(kind.dtype, jnp.inexact) and kind.dtype not in (jnp.float32, jnp.float64):
        raise SamplingError(
            f"'{name}' in the position is {kind.dtype}; real values must be float32 or float64."
        )
    return kind
