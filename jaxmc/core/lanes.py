"""Mapping over the members of an ensemble, so that all members of all chains vectorise as one."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero

from jaxmc.core.arrays import PyTree, shapes_of_one
from jaxmc.core.chains_last import suits_last_axis, vmap_last
from jaxmc.core.program import Program, equations, trace

_LARGE_ARRAY, _NARROW_TILE, _WIDE_TILE = 256, 64, 1024


def map_members(function: Callable[..., Any], *stacked: PyTree, size: int) -> PyTree:
    """`jax.vmap(function)(*stacked)`, where a member's position has `size` entries.

    An outer `vmap` over chains is merged with this one, and the merged axis is kept last.
    """
    if not suits_last_axis(size=size):
        return jax.vmap(function)(*stacked)
    one = shapes_of_one(stacked)
    return _merged(trace(function, *one), jax.tree.leaves(stacked))


@jax.custom_jvp
def _merged(program: Program, stacked: list[Any]) -> PyTree:
    return _merging()(program, stacked)


@functools.partial(_merged.defjvp, symbolic_zeros=True)
def _plain_jvp(primals: Any, tangents: Any) -> tuple[PyTree, PyTree]:
    """`custom_vmap` has no transpose, so derivatives go through a plain `vmap`."""
    leaves, treedef = jax.tree.flatten(primals)
    # An explicit zero times an infinite slope would be NaN.
    slopes = {i: t for i, t in enumerate(jax.tree.leaves(tangents)) if type(t) is not SymbolicZero}

    def plain(moving: dict[int, Any]) -> PyTree:
        moved = [moving.get(i, x) for i, x in enumerate(leaves)]
        program, stacked = jax.tree.unflatten(treedef, moved)
        return jax.vmap(program)(stacked)

    # An outer `vmap` needs the values batched as they are without a derivative.
    return _merged(*primals), jax.jvp(plain, ({i: leaves[i] for i in slopes},), (slopes,))[1]


def _tile(program: Program) -> int:
    """Large arrays leave the fastest cache anyway, and XLA shares a wide tile among the cores."""
    sizes = (getattr(v.aval, "size", 0) for e in equations(program.code.jaxpr) for v in e.outvars)
    return _WIDE_TILE if max(sizes, default=0) > _LARGE_ARRAY else _NARROW_TILE


def _merging() -> Any:
    def run(program: Program, stacked: list[Any]) -> PyTree:
        if not suits_last_axis(chains=len(stacked[0])):
            return jax.vmap(program)(stacked)
        last = [jnp.moveaxis(x, 0, -1) for x in stacked]
        outputs = vmap_last(Program.__call__, program, last, most=_tile(program))
        return jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), outputs)

    def batched(chains: int, flags: list[Any], program: Program, stacked: list[Any]) -> Any:
        if any(jax.tree.leaves(flags[0])):  # each has its own data
            axes = jax.tree.map(lambda flag: 0 if flag else None, tuple(flags))
            outputs = jax.vmap(run, axes)(program, stacked)
        else:
            stacked = [
                x if flag else jnp.broadcast_to(x, (chains, *x.shape))
                for x, flag in zip(stacked, flags[1], strict=True)
            ]
            members = stacked[0].shape[1]
            outputs = mapped(program, [x.reshape(chains * members, *x.shape[2:]) for x in stacked])
            outputs = jax.tree.map(lambda x: x.reshape(chains, members, *x.shape[1:]), outputs)
        return outputs, jax.tree.map(lambda _: True, outputs)

    mapped = custom_vmap(run)
    mapped.def_vmap(batched)
    return mapped
