"""Raising on what is wrong or, where tracing prevents that, marking it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.core.arrays import AnyArray, PyTree, is_traced, namespace
from jaxmc.core.errors import SamplingError


def as_real(*values: Any) -> list[AnyArray]:
    """Numbers, lists or arrays as arrays of one float dtype. Those on the host stay there."""
    arrays = [x if np.isscalar(x) else namespace(x).asarray(x) for x in values]
    dtype = jnp.result_type(0.0, *arrays)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(f"Real numbers are needed; got {dtype}.")
    dtype = jnp.promote_types(dtype, jnp.float32)
    return [namespace(x).asarray(x, dtype) for x in arrays]


def verify(condition: AnyArray, message: str | Callable[[], str]) -> AnyArray:
    """`condition`, which must hold everywhere unless it is traced."""
    if not is_traced(condition) and not np.all(condition):
        raise SamplingError(message() if callable(message) else message)
    return condition


def all_finite(tree: PyTree) -> AnyArray:
    xp = namespace(tree)
    return xp.asarray([xp.isfinite(x).all() for x in jax.tree.leaves(tree)]).all()
