"""What the estimators of a model with an unknown normaliser share."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxmc.core.arrays import Array, PyTree, is_traced, take
from jaxmc.core.checks import require_functions
from jaxmc.core.position import as_arrays, as_stack
from jaxmc.core.program import trace
from jaxmc.core.space import Space
from jaxmc.core.struct import Struct
from jaxmc.core.target import Target
from jaxmc.direct.checks import verify
from jaxmc.direct.simulate import run
from jaxmc.kernels.intractable import models
from jaxmc.kernels.intractable.base import as_data
from jaxmc.run import inputs
from jaxmc.run.derivatives import refused

# The Hessian takes the square of this in memory for each draw, at worst.
_MOST_PARAMETERS = 512


class Fitting(Struct):
    """A model with its data, seen from flat, unconstrained coordinates.

    Attributes:
        data: The observations, on a first axis.
        start: The user's start.
    """

    model: Callable[..., Any]
    args: tuple[Any, ...]
    data: PyTree
    space: Space
    start: PyTree

    @classmethod
    def of(
        cls, model: Any, data: Any, start: PyTree, args: Any, constraints: PyTree, stacked: bool
    ) -> Self:
        """From the user's arguments, checked."""
        require_functions(model=model)
        given = inputs.gather_target(Target(model), args, constraints)
        start = as_arrays(start, real=True)
        data, space = as_data(data), given.space(start)
        if sum(space.sizes) > _MOST_PARAMETERS:
            raise ValueError(
                f"The model has {sum(space.sizes):,} parameters, and the limit is "
                f"{_MOST_PARAMETERS}. Fit it by stochastic gradients, with persistent chains."
            )
        data = as_stack(data, "data", "observation") if stacked else _with_axis(data)
        self = cls(model, given.args, models.on_host(data), space, start)
        self.inspected(models.require_possible)
        violations, is_finite = run(self._start_report)
        for name, is_outside in zip(space.names, models.on_host(violations), strict=True):
            verify(~is_outside, f"The start of '{name}' is not finite or violates its constraint.")
        verify(
            is_finite,
            "The model's log density of the data is not finite at the start. Check the data for "
            "NaN and for values that the model never gives, and start where it is proper.",
        )
        return self

    @property
    def first(self) -> PyTree:
        """One observation."""
        return take(self.data, 0)

    @property
    def observations(self) -> int:
        return len(jax.tree.leaves(self.data)[0])

    def inspected(self, ask: Callable[[Any, PyTree], Any]) -> Any:
        """`ask(model, observation)`, for an answer that follows from shapes and concrete data."""
        first = self.first
        return models.inspected(lambda model: ask(model, first), self.model, self.start, self.args)

    def position(self, coordinates: Array) -> PyTree:
        return self.space.constrain(coordinates)[0]

    def model_at(self, coordinates: Array) -> Any:
        return models.built(self.model, self.position(coordinates), self.args)

    def log_weight(self, coordinates: Array, x: PyTree) -> Array:
        return models.log_weight(self.model_at(coordinates), x).astype(coordinates.dtype)

    def refusal(self, name: str) -> Any:
        """Zero, which raises if it is differentiated in anything that the fit depends on."""
        sources = trace(self._start_report).constants
        if not is_traced(sources):
            return 0
        return refused(f"{name} finds its estimate by a search, which has no derivative.", sources)

    def _start_report(self) -> tuple[Array, Array]:
        start = jax.tree.map(jnp.asarray, self.start)
        non_finite = jnp.array([~jnp.isfinite(x).all() for x in jax.tree.leaves(start)])
        values = jax.vmap(self.log_weight, (None, 0))(self.space.unconstrain(start), self.data)
        return self.space.violations(start) | non_finite, jnp.isfinite(values).all()


def _with_axis(data: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x[None], models.on_host(data))
