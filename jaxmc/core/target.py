"""Targets: what a kernel samples. `evaluate` is the costly half; the rest reads its result."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc.core.arrays import Array, PyTree, full_precision
from jaxmc.core.errors import SamplingError
from jaxmc.core.position import precision
from jaxmc.core.space import Space
from jaxmc.core.struct import Struct


class Point(Struct):
    """A position with what is known there. Points are accepted and rejected whole.

    Attributes:
        position: The user's pytree, in the user's own space.
        log_density: The user's log density there. Inside a composite, `None` if out of date.
        coordinates: The flat unconstrained vector, for kernels that move in it.
        log_jacobian: The constraints' term, if the point has coordinates and constraints.
        gradient: The gradient of both terms in the coordinates, for kernels that need it.
        terms: For a `Reweighted` target, the raw parts of the log density.
        term_gradients: The parts of the gradient, if that changes with the weights too.
    """

    position: PyTree
    log_density: Any
    coordinates: Any = None
    log_jacobian: Any = None
    gradient: Any = None
    terms: Any = None
    term_gradients: Any = None

    def at(self, position: PyTree) -> "Point":
        """Its density alone, for another view of the same position: a block, or the whole."""
        return Point(position, self.log_density, terms=self.terms)


def as_scalar(value: Any, source: str, position: PyTree) -> Array:
    """What a user's log density returned, as a scalar in the position's precision."""
    if not isinstance(value, float | int) and not hasattr(value, "shape"):
        raise SamplingError(f"{source} must return a scalar; it returned a {type(value).__name__}.")
    if jnp.size(value) != 1:
        raise SamplingError(
            f"{source} must return a scalar; it returned shape {jnp.shape(value)}. "
            "Its terms must be summed, with jnp.sum."
        )
    if jnp.iscomplexobj(value):
        raise SamplingError(f"{source} must return a real number; it returned a complex one.")
    return jnp.asarray(value, precision(position)).reshape(())


class Target(Struct):
    """An unnormalised log density with its data and constraints.

    Attributes:
        function: `function(position, *args)`, which returns a scalar.
        args: The data. They are leaves, so `jit` and `vmap` trace them.
        constraints: A prefix of the position's pytree, with leaves from `jaxmc.constraints`.
    """

    function: Callable[..., Any]
    args: tuple[Any, ...] = ()
    constraints: PyTree = None

    def __call__(self, position: PyTree) -> Array:
        """The log density, as a scalar in the position's precision. Constraints are not checked."""
        with full_precision():
            value = self.function(position, *self.args)
        return as_scalar(value, "The log density", position)

    def with_terms(self, position: PyTree) -> tuple[Array, PyTree]:
        """The log density, and the `Point.terms` that it is made of."""
        return self(position), None

    def evaluate(self, position: PyTree) -> Point:
        """One density call in the user's space. Outside a constraint the value is `-inf`."""
        value, terms = self.with_terms(position)
        if self.constraints is not None:
            value = jnp.where(self.space(position).violations(position).any(), -jnp.inf, value)
        return Point(position, value, terms=terms)

    def logdensity(self, point: Point) -> Array:
        """The log density at an evaluated point."""
        return point.log_density

    def whole(self, position: PyTree) -> PyTree:
        """The user's whole position, of which this target may see only a block."""
        return position

    @property
    def is_discrete(self) -> bool:
        """Whether it is known to have only finitely many states."""
        return False

    def default_kernel(self) -> Any:
        """The kernel that suits this target's structure, or `None` for the general default."""
        return None

    def space(self, position: PyTree) -> Space:
        """The space of positions shaped like this one."""
        return Space.of(position, self.constraints)

    def unconstrained(self, position: PyTree, gradient: bool) -> "Unconstrained":
        """This target as a density of one flat vector, for positions shaped like this one."""
        return (Differentiated if gradient else Unconstrained)(self, self.space(position))


class Unconstrained(Struct):
    """A target seen from flat, unconstrained coordinates, with the Jacobian of its constraints."""

    target: Target
    space: Space

    def evaluate(self, coordinates: Array) -> Point:
        """One density call."""
        position, log_jacobian = self.space.constrain(coordinates)
        value, terms = self.target.with_terms(position)
        return Point(position, value, coordinates, log_jacobian, terms=terms)

    def logdensity(self, point: Point) -> Array:
        """The log density of the coordinates at an evaluated point."""
        value = self.target.logdensity(point)
        return value if point.log_jacobian is None else value + point.log_jacobian

    def grad(self, point: Point) -> Array:
        """The gradient at an evaluated point, with zero for entries that are not finite.

        Any fixed force field keeps a Metropolis-corrected kernel exact, so a region whose
        gradient is NaN is still visited as often as it should be.
        """
        return jnp.where(jnp.isfinite(point.gradient), point.gradient, 0)


class Differentiated(Unconstrained):
    """An unconstrained target whose points carry their gradient."""

    def evaluate(self, coordinates: Array) -> Point:
        def value(coordinates: Array) -> tuple[Array, Point]:
            point = Unconstrained.evaluate(self, coordinates)
            return self.logdensity(point), point

        gradient, point = jax.grad(value, has_aux=True)(coordinates)
        return point.replace(gradient=gradient)


TargetLike = Target | Callable[[PyTree], Any]


def as_target(target: TargetLike) -> Target:
    """A `Target` as it is, or a one-argument log density wrapped in one."""
    if not callable(target):
        raise ValueError(f"target must be a log density function or a Target; got {target!r}.")
    return target if isinstance(target, Target) else Target(target)


def richest_view(target: Target, position: PyTree) -> Unconstrained:
    """The unconstrained target, with gradients if JAX can differentiate the density."""
    view = target.unconstrained(position, gradient=True)
    try:
        jax.eval_shape(lambda: view.evaluate(view.space.unconstrain(position)))
    except (ValueError, TypeError, NotImplementedError):  # a callback or a while loop, say
        return target.unconstrained(position, gradient=False)
    return view
