"""Compiling once per program, not once per function object.

`jax.jit` keys its cache on a function's identity. It compiles again for each new lambda, and it
keeps using closed-over data after the user rebinds them. Here users' code is traced afresh at every
call, the arrays it closed over become arguments, and the cache key is the traced program itself.
"""

import functools
import hashlib
import os
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxprs_in_params

from jaxmc.core.arrays import PyTree
from jaxmc.core.struct import Struct, is_plain_function, static

Options = tuple[tuple[str, Any], ...]

_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
_CUSTOM_RULES = ("custom_jvp_call", "custom_vjp_call", "custom_vmap_call")
_INNER_KEYS: weakref.WeakKeyDictionary[Jaxpr, "_Keyed"] = weakref.WeakKeyDictionary()


class Program(Struct):
    """A traced function. Equal programs have equal pytree structures."""

    constants: list[Any]
    code: Any = static()
    output: Any = static()

    def __call__(self, *args: PyTree) -> PyTree:
        leaves = jax.core.eval_jaxpr(self.code.jaxpr, [], *self.constants, *jax.tree.leaves(args))
        return self.output.unflatten(leaves)

    @property
    def has_users_rules(self) -> bool:
        """Whether it hides Python that runs only when it is differentiated or batched."""
        return any(
            equation.primitive.name in _CUSTOM_RULES and not _defined_by_jax(equation)
            for equation in equations(self.code.jaxpr)
        )


def trace(function: Callable[..., Any], *args: PyTree) -> Program:
    """`function` as a program, for arguments of these shapes and dtypes."""
    # The new lambda defeats JAX's own cache of traces.
    closed, shapes = jax.make_jaxpr(lambda *a: function(*a), return_shape=True)(*args)
    key = _Keyed(closed.jaxpr, closed)
    code = _without_constants(key)
    key.closed = None  # the cache may keep the key, and must not keep the data
    return Program(list(closed.consts), code, jax.tree.structure(shapes))


def detach(function: Callable[..., Any], *args: PyTree) -> Callable[..., Any]:
    """A user's function as a program, so that jaxmc's code around it need not be traced again."""
    program = trace(function, *args)
    return function if program.has_users_rules else program


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """All equations, those of inner loops and calls included."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from equations(inner)


def has_users_code(tree: PyTree) -> bool:
    """Whether using `tree` runs Python from outside jaxmc, which may read anything."""

    def is_foreign(node: Any) -> bool:
        if isinstance(node, Struct):
            if not type(node).__module__.startswith("jaxmc."):
                return True
            return any(map(is_plain_function, vars(node).values()))
        return callable(node)  # a Partial, or a module of another library

    return any(map(is_foreign, jax.tree.leaves(tree, is_leaf=is_foreign)))


def compiled(
    function: Callable[..., Any], *like: PyTree, options: Options | Callable[[Jaxpr], Options] = ()
) -> Any:
    """One of jaxmc's own functions under `jit`, for arguments like these, in one run.

    `options` are for the compiler, and may depend on the traced program.
    """
    if not has_users_code(like):
        if not callable(options):
            return _jit(function, options)
        plain = _jit(function, ())  # keeps the trace, for the outer jit and for later runs
        return _jit(plain, options(plain.trace(*like).jaxpr.jaxpr))
    program = trace(function, *like)
    # Structures that mention users' functions stay out of the cache key.
    flat = program.replace(output=jax.tree.structure([0] * program.output.num_leaves))
    run = _jit(Program.__call__, options(program.code.jaxpr) if callable(options) else options)
    return lambda *args: program.output.unflatten(run(flat, jax.tree.leaves(args)))


def call(function: Callable[..., Any], *args: PyTree, options: Options = ()) -> Any:
    """Run one of jaxmc's own functions once, compiled."""
    return compiled(function, *args, options=options)(*args)


@functools.cache
def _jit(function: Callable[..., Any], options: Options) -> Any:
    return jax.jit(function, compiler_options=dict(options) or None)


class _Keyed:
    """A traced program that compares by its structure."""

    def __init__(self, jaxpr: Jaxpr, closed: ClosedJaxpr | None = None) -> None:
        self.closed: Any = closed
        self.key = _structure(jaxpr)
        self._hash = hash(self.key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Keyed) and self.key == other.key


@functools.lru_cache(maxsize=256)
def _without_constants(program: _Keyed) -> ClosedJaxpr:
    closed = program.closed
    inputs = [
        jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype, weak_type=v.aval.weak_type)
        for v in (*closed.jaxpr.constvars, *closed.jaxpr.invars)
    ]
    count = len(closed.consts)
    return jax.make_jaxpr(lambda *a: jax.core.eval_jaxpr(closed.jaxpr, a[:count], *a[count:]))(
        *inputs
    )


def _structure(jaxpr: Jaxpr) -> Hashable:
    numbers: dict[Any, int] = {}

    def name(atom: Any) -> Hashable:
        if isinstance(atom, Literal):
            return atom.aval, _digest(atom.val)
        return atom.aval, numbers.setdefault(atom, len(numbers))

    inputs = tuple(map(name, (*jaxpr.constvars, *jaxpr.invars)))
    body = tuple(
        (e.primitive, _parameters(e), tuple(map(name, (*e.invars, *e.outvars)))) for e in jaxpr.eqns
    )
    return inputs, body, tuple(map(name, jaxpr.outvars))


def _parameters(equation: JaxprEqn) -> Hashable:
    parameters = equation.params
    if equation.primitive.name in _CUSTOM_RULES:
        # The rules are new closures at every trace. See `Program.has_users_rules`.
        return _source(equation), tuple(map(_parameter, _bodies(equation)))
    return tuple((name, _parameter(value)) for name, value in parameters.items())


def _parameter(value: Any) -> Hashable:
    if isinstance(value, ClosedJaxpr):
        return _inner_key(value.jaxpr), tuple(map(_digest, value.consts))
    if isinstance(value, Jaxpr):
        return _inner_key(value)
    if isinstance(value, tuple | list):
        return tuple(map(_parameter, value))
    if isinstance(value, np.ndarray | jax.Array):
        return _digest(value)
    try:
        hash(value)
    except TypeError:
        return object()  # equal to nothing, so the program compiles again
    return value


def _inner_key(jaxpr: Jaxpr) -> _Keyed:
    """JAX hands out the same body for each call of a jitted function, so it is read only once."""
    if jaxpr not in _INNER_KEYS:
        _INNER_KEYS[jaxpr] = _Keyed(jaxpr)
    return _INNER_KEYS[jaxpr]


def _digest(value: Any) -> Hashable:
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    data = np.asarray(value).tobytes()
    return data if len(data) <= 32 else hashlib.sha256(data).digest()


def _bodies(equation: JaxprEqn) -> list[Any]:
    return [value for value in equation.params.values() if isinstance(value, ClosedJaxpr | Jaxpr)]


def _source(equation: JaxprEqn) -> str:
    return next(jaxprs_in_params(equation.params)).debug_info.func_src_info


def _defined_by_jax(equation: JaxprEqn) -> bool:
    return _JAX_FOLDER in _source(equation)
