"""`vmap` with the chains on the last axis of every intermediate array.

`jax.vmap` moves the batch axis to the front at the first broadcast or loop. The innermost loop of
each operation then runs over a few coordinates, which is too short to vectorise. Here the traced
program is replayed with the axis kept last, so that each instruction serves several chains. An
operation that has no rule below goes through `jax.vmap`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jaxmc.core.arrays import Array, PyTree
from jaxmc.core.lockstep import any_chain, lockstep_function

ELEMENTWISE = frozenset(
    """
    abs add add_any and asinh atan atan2 atanh ceil clamp clz convert_element_type copy cos cosh
    digamma div eq erf erf_inv erfc exp exp2 expm1 floor ge gt integer_pow is_finite le lgamma log
    log1p logistic lt max min mul ne neg not or pow rem round rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh
    xor
    """.split()  # noqa: SIM905
)
# These count axes from the front, so one more at the back changes nothing.
ALONG_AXES = frozenset(
    """
    argmax argmin concatenate cumsum optimization_barrier reduce_and reduce_max reduce_min reduce_or
    reduce_prod reduce_sum rev split squeeze stack unstack
    """.split()  # noqa: SIM905
)
_FOLDS = {
    "reduce_sum": lax.add,
    "reduce_max": lax.max,
    "reduce_and": lax.bitwise_and,
    "reduce_or": lax.bitwise_or,
}
_MAX_UNROLLED = 16
_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "custom_jvp_call": "call_jaxpr"}


class _Value(NamedTuple):
    array: Any
    batched: bool


def suits_last_axis(*, chains: int | None = None, size: int | None = None) -> bool:
    """Whether the chains fill a vector register, and each is small, as far as that is known."""
    return (chains is None or chains >= 8) and (size is None or size <= 128)


def vmap_last(
    function: Callable[..., Any], shared: PyTree, *batched: PyTree, tile: int = 0, most: int = 64
) -> PyTree:
    """`function(shared, *one)` for each chain on the last axis of `batched`, and of the result.

    The chains are taken `tile` at a time, which must divide their number. By default, on a CPU
    they are up to `most`, at which a small model's arrays stay in the fastest cache.
    """
    one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[:-1], x.dtype), batched)
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(shared, *one)
    leaves = jax.tree.leaves(batched)
    chains = leaves[0].shape[-1]
    sizes = range(min(most, chains), 31, -1) if jax.default_backend() == "cpu" else ()
    tile = tile or next((size for size in sizes if chains % size == 0), chains)

    def run(leaves: list[Array]) -> list[Array]:
        inputs = [_Value(x, False) for x in jax.tree.leaves(shared)] + [
            _Value(x, True) for x in leaves
        ]
        return [_spread(value, tile) for value in _replay(closed, inputs, tile)]

    def run_tile(index: Array, outputs: list[Array]) -> list[Array]:
        parts = run([lax.dynamic_slice_in_dim(x, index * tile, tile, x.ndim - 1) for x in leaves])
        return [
            lax.dynamic_update_slice_in_dim(x, part, index * tile, x.ndim - 1)
            for x, part in zip(outputs, parts, strict=True)
        ]

    if tile == chains:
        outputs = run(leaves)
    else:
        blank = [jnp.zeros((*x.shape, chains), x.dtype) for x in closed.out_avals]
        outputs = lax.fori_loop(0, chains // tile, run_tile, blank)
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


def _replay(closed: Any, inputs: Sequence[_Value], size: int) -> list[_Value]:
    constants = [_Value(x, False) for x in closed.consts]
    return walk(
        closed.jaxpr,
        [*constants, *inputs],
        lambda literal: _Value(literal, False),
        lambda equation, values: _apply(equation, values, size),
    )


def walk(
    jaxpr: Jaxpr, inputs: list[Any], literal: Callable[..., Any], apply: Callable[..., Any]
) -> list[Any]:
    """The outputs of a program, with `apply(equation, inputs)` standing in for each operation."""
    known = dict(zip((*jaxpr.constvars, *jaxpr.invars), inputs, strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [literal(a.val) if isinstance(a, Literal) else known[a] for a in atoms]

    for equation in jaxpr.eqns:
        known.update(zip(equation.outvars, apply(equation, read(equation.invars)), strict=True))
    return read(jaxpr.outvars)


def _apply(equation: JaxprEqn, values: list[_Value], size: int) -> list[_Value]:
    name, params, flags = equation.primitive.name, equation.params, [v.batched for v in values]
    if (body := _inlined(equation)) is not None:
        return _replay(body, values, size)
    if lockstep_function(equation) is any_chain:
        return [_Value(any_chain(jnp.any(values[0].array)), False)]
    if name == "while" and (carried := _lockstep_carry(equation, flags)) is not None:
        return _while(params, values, carried, size)
    if name == "cond" and any(flags) and not flags[0]:
        return _cond(params["branches"], values, size)

    def bind(*arrays: Any) -> list[Any]:
        return bind_equation(equation, arrays)

    if not any(flags):
        return [_Value(x, False) for x in bind(*(v.array for v in values))]
    if name in ELEMENTWISE:
        result: Any = equation.outvars[0].aval
        outputs = bind(*(_spread(v, size, result.shape) for v in values))
    elif name in _FOLDS and (rows := _short_rows(values[0].array, params["axes"])):
        outputs = [functools.reduce(_FOLDS[name], rows)]
    elif name == "dot_general" and all(flags) and (terms := _short_product(params, values)):
        outputs = [functools.reduce(lax.add, terms)]
    elif name in ALONG_AXES:
        outputs = bind(*(_spread(v, size) for v in values))
    elif (output := _rearranged(name, params, values, size)) is not None:
        outputs = [output]
    else:
        axes = tuple(-1 if flag else None for flag in flags)
        outputs = jax.vmap(bind, axes, -1)(*(v.array for v in values))
    return [_Value(x, True) for x in outputs]


def bind_equation(equation: JaxprEqn, arrays: Sequence[Any]) -> list[Any]:
    """Run one operation of a traced program on other arrays."""
    params = equation.primitive.get_bind_params(equation.params)
    outputs = equation.primitive.bind(*arrays, **params)
    return list(outputs) if equation.primitive.multiple_results else [outputs]


def _rearranged(name: str, params: Any, values: list[_Value], size: int) -> Array | None:
    """The operations that move numbers about, if what says where is the same for all chains."""
    moved = 2 if name == "dynamic_update_slice" else 1
    if any(value.batched for value in values[moved:]):
        return None
    x, rest = values[0].array, [value.array for value in values[moved:]]
    match name:
        case "broadcast_in_dim":
            axes = (*params["broadcast_dimensions"], len(params["shape"]))
            return lax.broadcast_in_dim(x, (*params["shape"], size), axes)
        case "reshape" if params["dimensions"] is None:
            return x.reshape(*params["new_sizes"], size)
        case "dynamic_slice":
            starts, sizes = (*rest, jnp.zeros_like(rest[0])), (*params["slice_sizes"], size)
            return lax.dynamic_slice(x, starts, sizes, allow_negative_indices=False)
        case "dynamic_update_slice" if rest:
            whole, part = (_spread(value, size) for value in values[:2])
            starts = (*rest, jnp.zeros_like(rest[0]))
            return lax.dynamic_update_slice(whole, part, starts, allow_negative_indices=False)
    return None


def _short_rows(x: Array, axes: tuple[int, ...]) -> list[Array]:
    """The terms of a short reduction. Written out, it vectorises and fuses; XLA's own does not."""
    if len(axes) != 1 or x.shape[axes[0]] > _MAX_UNROLLED:
        return []
    return [lax.index_in_dim(x, i, axes[0], keepdims=False) for i in range(x.shape[axes[0]])]


def _short_product(params: Any, values: list[_Value]) -> list[Array]:
    """The terms of a small matrix times a vector, when each chain has its own of both."""
    (summed, batch), (a, b) = params["dimension_numbers"], (value.array for value in values)
    if batch[0] or min(a.ndim, b.ndim) > 2 or a.dtype != params["preferred_element_type"]:
        return []
    pairs = zip(_short_rows(a, summed[0]), _short_rows(b, summed[1]), strict=True)
    return [x * y for x, y in pairs]


def _spread(value: _Value, size: int, shape: tuple[int, ...] | None = None) -> Array:
    """The value with a last axis of chains, and broadcast to `shape` before that."""
    rank = jnp.ndim(value.array) - value.batched
    shape = jnp.shape(value.array)[:rank] if shape is None else shape
    axes = (*range(rank), len(shape))[: rank + value.batched]
    return lax.broadcast_in_dim(value.array, (*shape, size), axes)


def _inlined(equation: JaxprEqn) -> Any:
    if lockstep_function(equation) not in (None, any_chain):
        return equation.params["call"]
    return equation.params.get(_CALLS.get(equation.primitive.name, ""))


def _cond(branches: Any, values: list[_Value], size: int) -> list[_Value]:
    def run(closed: Any) -> list[Array]:
        return [_spread(value, size) for value in _replay(closed, values[1:], size)]

    outputs = lax.switch(values[0].array, [functools.partial(run, branch) for branch in branches])
    return [_Value(x, True) for x in outputs]


def _while(params: Any, values: list[_Value], carried: list[bool], size: int) -> list[_Value]:
    for_test, for_body, start = _loop_inputs(params, values)

    def run(closed: Any, constants: list[_Value], carry: list[Array]) -> list[_Value]:
        return _replay(closed, [*constants, *map(_Value, carry, carried)], size)

    def as_carry(values: list[_Value]) -> list[Array]:
        return [
            _spread(v, size) if flag else v.array for v, flag in zip(values, carried, strict=True)
        ]

    end = lax.while_loop(
        lambda carry: run(params["cond_jaxpr"], for_test, carry)[0].array,
        lambda carry: as_carry(run(params["body_jaxpr"], for_body, carry)),
        as_carry(start),
    )
    return list(map(_Value, end, carried))


def _loop_inputs(params: Any, inputs: list[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    middle, last = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    return inputs[:middle], inputs[middle:last], inputs[last:]


def _lockstep_carry(loop: JaxprEqn, flags: list[bool]) -> list[bool] | None:
    """Which of a loop's carries differ between chains, or `None` if its length does."""
    for_test, for_body, carried = _loop_inputs(loop.params, flags)
    while True:
        after = _batched_outputs(loop.params["body_jaxpr"], for_body + carried)
        widened = [a or b for a, b in zip(carried, after, strict=True)]
        if widened == carried:
            return (
                None
                if _batched_outputs(loop.params["cond_jaxpr"], for_test + carried)[0]
                else carried
            )
        carried = widened


def _batched_outputs(closed: Any, flags: list[bool]) -> list[bool]:
    """What `_replay` would give for `batched`, without running anything."""

    def apply(equation: JaxprEqn, flags: list[bool]) -> list[bool]:
        if (body := _inlined(equation)) is not None:
            return _batched_outputs(body, flags)
        if equation.primitive.name == "while" and (carried := _lockstep_carry(equation, flags)):
            return carried
        return [any(flags) and lockstep_function(equation) is not any_chain] * len(equation.outvars)

    return walk(closed.jaxpr, [False] * len(closed.consts) + flags, lambda _: False, apply)
