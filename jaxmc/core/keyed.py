"""Users' calls of `jax.random`, with the same numbers drawn two or three times as fast on a CPU.

There JAX runs its generator as a loop, which copies its arrays at every turn and is slow to
compile. Here the traced code is replayed with the flat generator of `core/random.py` in its place.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_batching import custom_vmap
from jax.extend.core import JaxprEqn

from jaxmc.core.arrays import Array, PyTree
from jaxmc.core.chains_last import bind_equation, walk
from jaxmc.core.program import equations
from jaxmc.core.random import stored, threefry

_THREEFRY = "threefry2x32"


def with_flat_bits(function: Callable[[], PyTree]) -> PyTree:
    """`function()`, which returns arrays. What it draws inside a loop or a branch stays JAX's."""
    if jax.default_backend() != "cpu":
        return function()
    closed, shapes = jax.make_jaxpr(lambda: function(), return_shape=True)()
    return jax.tree.unflatten(jax.tree.structure(shapes), _replay(closed, []))


def _replay(closed: Any, inputs: list[Any]) -> list[Any]:
    return walk(closed.jaxpr, [*closed.consts, *inputs], lambda literal: literal, _apply)


def _apply(equation: JaxprEqn, values: list[Any]) -> list[Any]:
    name, params = equation.primitive.name, equation.params
    if name == "jit" and any(map(_is_known, equations(params["jaxpr"].jaxpr))):
        return _replay(params["jaxpr"], values)
    if not _is_known(equation):
        with equation.ctx.manager:
            return bind_equation(equation, values)
    seeds, shape = jax.random.key_data(values[0]), params["shape"]
    return [_generated(seeds, shape, params.get("bit_width"))]


def _is_known(equation: JaxprEqn) -> bool:
    if equation.primitive.name not in ("random_bits", "random_split"):
        return False
    keys: Any = equation.invars[0].aval
    params = equation.params
    return (
        keys.dtype == jax.random.key_dtype(_THREEFRY)
        and jax.config.jax_threefry_partitionable  # type: ignore[attr-defined]
        and params.get("bit_width", 32) >= 32
        and params.get("num_streams", 1) == 1
        and params.get("order") is None
        and 0 < keys.size * math.prod(params["shape"]) < 2**32
    )


@jax.jit(static_argnums=(1, 2))
def _generated(seeds: Array, shape: tuple[int, ...], bits: int | None) -> Array:
    """For each key of `[..., 2]`, random words of so many bits; with `None`, new keys."""

    @custom_vmap
    def generate(seeds: Array) -> Array:
        full = (*seeds.shape[:-1], math.prod(shape))
        words = [jnp.broadcast_to(seeds[..., i, None], full).ravel() for i in (0, 1)]
        counter = jax.lax.broadcasted_iota(jnp.uint32, full, len(full) - 1).ravel()

        def hashed() -> Any:
            high, low = threefry(words, jnp.uint32(0), counter)
            if bits == 64:
                return high.astype(np.uint64) << 32 | low
            return high ^ low if bits else (high, low)

        found = stored(hashed, seeds.ravel()[:1].sum(dtype=np.uint32))  # a batch may be empty
        found = found if bits else jnp.stack(found, -1)
        return found.reshape(*full[:-1], *shape, *found.shape[1:])

    generate.def_vmap(lambda size, batched, seeds: (generate(seeds), True))
    found = generate(seeds)
    return found if bits else jax.random.wrap_key_data(found, impl=_THREEFRY)
