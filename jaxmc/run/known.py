"""Recording from a state that keeps its position in another form.

Such a state has `known`: by name, the values that some `jax.jit` functions have at its position.
A record that calls only those never has the position built, however deep in it the calls are.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jaxmc.core.arrays import PyTree
from jaxmc.core.chains_last import bind_equation, walk


def recorded(record: Callable[[PyTree], PyTree], state: Any) -> PyTree:
    """`record(state.position)`."""
    position, known = state.position, getattr(state, "known", None)
    if not known:
        return record(position)

    def replay(closed: Any, inputs: list[Any]) -> list[Any]:
        return walk(closed.jaxpr, [*closed.consts, *inputs], lambda literal: literal, apply)

    def apply(equation: JaxprEqn, inputs: list[Any]) -> list[Any]:
        if equation.primitive.name != "jit" or not any(x is position for x in inputs):
            return bind_equation(equation, inputs)
        if equation.params["name"] in known:
            return [jnp.asarray(known[equation.params["name"]])]
        return replay(equation.params["jaxpr"], inputs)

    closed, shapes = jax.make_jaxpr(lambda x: record(x), return_shape=True)(position)
    return jax.tree.unflatten(jax.tree.structure(shapes), replay(closed, [position]))
