"""Loops of varying length that stay cheap under `vmap`.

JAX batches such a loop by giving each member its own counter and masking the whole carry. If the
loop runs while `any_chain` wants to, the counter is shared, and indexing by it stays a plain slice.
The body must then leave the outputs of finished members alone.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jax.extend.core import JaxprEqn

from jaxmc.core.arrays import Array


@custom_vmap
def any_chain(flag: Array) -> Array:
    """`flag` itself; under `vmap`, one unbatched flag that says whether any member has it."""
    return flag


@any_chain.def_vmap
def _any_chain_batched(size: int, batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return any_chain(jnp.any(flags)), False


@custom_vmap
def set_row(rows: Array, index: Array, row: Array) -> Array:
    """`rows.at[..., index, :].set(row)`, which `vmap` would otherwise turn into a scatter."""
    return lax.dynamic_update_index_in_dim(rows, row, index, rows.ndim - 2)


@set_row.def_vmap
def _set_row_batched(size: int, batched: list[bool], *args: Any) -> tuple[Array, bool]:
    rows, index, row = (
        x if has_axis else jnp.broadcast_to(x, (size, *x.shape))
        for x, has_axis in zip(args, batched, strict=True)
    )
    if batched[1]:
        return jax.vmap(set_row.fun)(rows, index, row), True
    return set_row(rows, args[1], row), True


def repeat(count: int, body: Callable[[Array, Any], Any], carry: Any) -> Any:
    """`lax.fori_loop` from zero, as the kind of loop in which chains can stay on the last axis."""
    if count <= 1:
        return body(jnp.int32(0), carry) if count else carry
    return lax.while_loop(
        lambda pair: pair[0] < count, lambda pair: (pair[0] + 1, body(*pair)), (jnp.int32(0), carry)
    )[1]


def lockstep_function(equation: JaxprEqn) -> Any:
    """The function of this module that a traced equation calls, if any."""
    if equation.primitive.name != "custom_vmap_call":
        return None
    owners: dict[Any, Any] = {_any_chain_batched: any_chain, _set_row_batched: set_row}
    return owners.get(getattr(equation.params["rule"], "rule", None))
