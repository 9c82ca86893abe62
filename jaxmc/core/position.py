"""Turning what users write as a position into arrays of settled dtypes."""

from typing import Any

import jax
import jax.numpy as jnp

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
