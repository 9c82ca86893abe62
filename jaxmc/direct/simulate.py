"""Running users' functions, written for one draw, over many."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc.core.arrays import Array, PyTree, full_precision, is_traced
from jaxmc.core.keyed import with_flat_bits
from jaxmc.core.program import Program, call, trace
from jaxmc.core.random import NoiseShape, noise_from_key
from jaxmc.core.target import as_scalar


def uniforms(key: Array, size: int, dtype: Any) -> Array:
    """Uniforms that are never 0 or 1."""
    return noise_from_key(key, NoiseShape(uniforms=size, dtype=dtype)).uniform


def run(function: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """Call a closure over users' code, compiled once for each program that it traces to."""
    with full_precision():
        program = trace(function, *args)
        if is_traced(program, args) and program.has_users_rules:
            return function(*args)  # a cached program would bring an earlier call's rules
    return call(Program.__call__, program, *args)


def each(fn: Callable[[PyTree], PyTree], draws: PyTree, axes: int = 1) -> PyTree:
    """`fn` of every draw, where the first `axes` axes count draws."""
    for _ in range(axes):
        fn = jax.vmap(fn)
    return run(fn, draws)


def candidates(
    key: Array,
    size: int,
    logdensity: Callable[[PyTree], Any],
    propose: Callable[[Array], PyTree],
    log_q: Callable[[PyTree], Any],
) -> tuple[PyTree, Array, Array]:
    """Proposed points, with the target's and the proposal's log density at each."""

    def one(key: Array) -> tuple[PyTree, Array, Array]:
        x = jax.tree.map(jnp.asarray, propose(key))
        return x, as_scalar(logdensity(x), "The log density", x), as_scalar(log_q(x), "log_q", x)

    return with_flat_bits(lambda: jax.vmap(one)(jax.random.split(key, size)))


def log_weight(log_f: Array, log_q: Array) -> Array:
    """`log(f / q)`, where a point outside the target's support weighs nothing whatever `q` is."""
    return jnp.where(log_f == -jnp.inf, -jnp.inf, log_f - log_q)
