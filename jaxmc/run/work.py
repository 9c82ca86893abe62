"""Rough counts of the arithmetic in users' functions, to choose a loop by."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from jaxmc.core.arrays import shapes_of_one
from jaxmc.core.layered import plain, start_of
from jaxmc.core.program import Program, trace
from jaxmc.core.target import Point, Target

_PRODUCTS_PER_OPERATION = 4


def work(function: Callable[..., Any] | None, states: Point) -> int:
    """About how many operations on numbers a function of one position makes."""
    if function is None:
        return 0
    if not isinstance(function, Program):
        position = jax.eval_shape(lambda state: plain(start_of(state)), shapes_of_one(states))
        function = trace(function, position)
    return _of_program(function.code.jaxpr)


def density_work(target: Target, states: Point) -> int:
    """`work` of the user's density. A model with moves of its own counts as none."""
    function = target.function
    return work(function if isinstance(function, Program | None) else target, states)


@functools.lru_cache(maxsize=256)
def _of_program(jaxpr: Jaxpr) -> int:
    return sum(map(_of_equation, jaxpr.eqns))


def _of_equation(equation: JaxprEqn) -> int:
    if inner := sum(map(_of_program, jaxprs_in_params(equation.params))):
        return inner * equation.params.get("length", 1)
    size = max((math.prod(getattr(v.aval, "shape", ())) for v in equation.outvars), default=0)
    if equation.primitive.name != "dot_general":
        return size
    (summed, _), _ = equation.params["dimension_numbers"]
    left: Any = equation.invars[0].aval
    return size * -(-math.prod(left.shape[axis] for axis in summed) // _PRODUCTS_PER_OPERATION)
