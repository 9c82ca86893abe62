"""Paths of densities from an easy one at `beta = 0` to the user's at `beta = 1`."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp

from jaxmc.core.arrays import Array, PyTree, Scalar, full_precision
from jaxmc.core.kernel import Kernel
from jaxmc.core.position import cast_like, matched
from jaxmc.core.program import detach
from jaxmc.core.random import Noise, NoiseShape
from jaxmc.core.reweighted import Reweighted
from jaxmc.core.struct import Struct
from jaxmc.core.target import Differentiated, Point, Target, Unconstrained, as_scalar


class BaseReference(Struct):
    """A normalised density of the user's positions that can be drawn from exactly."""

    # Whether a draw that its own density rules out is a mistake, and not only rounding.
    is_users: ClassVar[bool] = True

    def at(self, target: Target, point: Point) -> Array:
        """Its log density at a point, which may have coordinates besides its position."""
        raise NotImplementedError

    def noise_shape(self, target: Target, position: PyTree) -> NoiseShape:
        return NoiseShape(words=2)

    def sample(self, noise: Noise, target: Target, like: PyTree) -> PyTree:
        """One position, shaped like this one."""
        raise NotImplementedError

    def detached(self, like: PyTree) -> Self:
        """See `Kernel.detached`."""
        return self


class Reference(BaseReference):
    """The easy end of a tempering path, such as the prior. The target stays the full density.

    Attributes:
        logdensity: `logdensity(position)`. It must be normalised for `log_evidence` to be right.
        draw: `draw(key)` returns one position.
    """

    logdensity: Callable[[PyTree], Any]
    draw: Callable[[Array], PyTree]

    def __post_init__(self) -> None:
        if not (callable(self.logdensity) and callable(self.draw)):
            raise ValueError("A Reference takes two functions: logdensity(position), draw(key).")

    def at(self, target: Target, point: Point) -> Array:
        return self._value(point.position)

    def sample(self, noise: Noise, target: Target, like: PyTree) -> PyTree:
        return self._drawn(noise.key, like)

    def detached(self, like: PyTree) -> Self:
        key = jax.eval_shape(lambda: jax.random.key(0, impl="threefry2x32"))
        draw = detach(lambda key: self._drawn(key, like), key)
        return self.replace(logdensity=detach(self._value, like), draw=draw)

    def _value(self, position: PyTree) -> Array:
        with full_precision():
            return as_scalar(self.logdensity(position), "The reference's log density", position)

    def _drawn(self, key: Array, like: PyTree) -> PyTree:
        with full_precision():
            return cast_like(matched(self.draw(key), like, "The reference's draw"), like)


def as_reference(reference: Any) -> BaseReference | None:
    """What a user passed as `reference=`: a `Reference`, its two functions, or `None`."""
    if isinstance(reference, tuple | list) and len(reference) == 2:
        return Reference(*reference)
    if not isinstance(reference, BaseReference | None):
        raise ValueError(f"reference must be Reference(logdensity, draw); got {reference!r}.")
    return reference


class Tempered(Reweighted):
    """`(1 - beta) * reference + beta * target`. Its terms are those two log densities.

    Without a reference the first is zero, so the whole density is tempered. A constraint's Jacobian
    never is.
    """

    reference: Any = None
    beta: Any = None

    def terms(self, position: PyTree) -> tuple[Array, Array]:
        value = self.function(position)
        return self.reference_at(Point(position, value)), value

    def reference_at(self, point: Point) -> Array:
        if self.reference is None:
            return jnp.zeros_like(point.log_density)
        return self.reference.at(self.function, point).astype(point.log_density.dtype)

    def combine(self, terms: tuple[Array, Array]) -> Array:
        # At either end the other term is left out, since it may be infinite.
        beta, (start, end) = jnp.asarray(self.beta, terms[1].dtype), terms
        return jnp.where(beta == 1, 0, (1 - beta) * start) + jnp.where(beta == 0, 0, beta * end)

    def refreshed(self, point: Point) -> Point:
        point = super().refreshed(point)
        if point.term_gradients is None:
            return point
        return point.replace(gradient=self.combine(point.term_gradients))

    def unconstrained(self, position: PyTree, gradient: bool) -> Unconstrained:
        return (_TemperedGradient if gradient else _TemperedView)(self, self.space(position))


class _TemperedView(Unconstrained):
    target: Tempered

    def evaluate(self, coordinates: Array) -> Point:
        point = Unconstrained(self.target.function, self.space).evaluate(coordinates)
        terms = self.target.reference_at(point), point.log_density
        return self.target.refreshed(point.replace(terms=terms))


class _TemperedGradient(Differentiated):
    """It keeps the gradient at each end of the path, Jacobian included."""

    target: Tempered

    def evaluate(self, coordinates: Array) -> Point:
        point = Differentiated(self.target.function, self.space).evaluate(coordinates)

        def start(coordinates: Array) -> tuple[Array, Array]:
            position, log_jacobian = self.space.constrain(coordinates)
            there = Point(position, point.log_density, coordinates, log_jacobian)
            value = self.target.reference_at(there)
            return value if log_jacobian is None else value + log_jacobian, value

        gradient, value = jax.grad(start, has_aux=True)(coordinates)
        terms, gradients = (value, point.log_density), (gradient, point.gradient)
        return self.target.refreshed(point.replace(terms=terms, term_gradients=gradients))


class Path(Struct):
    """The tempered forms of a target. Moving a state along it costs no density call.

    A model with a method `scaled(factor)` is tempered through its own parameters, so that kernels
    which rely on its form still can. It must have `log_density_of(state)` and `log_count` too.
    """

    target: Target
    reference: Any = None

    @property
    def is_scaled(self) -> bool:
        return self.reference is None and hasattr(self.target, "scaled")

    @property
    def log_mass_at_zero(self) -> Any:
        """The log normaliser at `beta = 0`, or `None` if it is unknown or infinite."""
        return 0.0 if self.reference is not None else getattr(self.target, "log_count", None)

    def at(self, beta: Scalar) -> Any:
        """The target at this inverse temperature."""
        target: Any = self.target
        if self.is_scaled:
            return target.scaled(beta)
        return Tempered(target, target.args, target.constraints, self.reference, beta)

    def untempered(self, state: Any) -> Array:
        """The user's log density at a state from anywhere on the path."""
        target: Any = self.target
        return target.log_density_of(state) if self.is_scaled else state.terms[1]

    def slope(self, state: Any) -> Array:
        """The derivative of its log density in `beta`: minus its energy. `-inf` if not finite."""
        value = self.untempered(state) - (0 if self.is_scaled else state.terms[0])
        return jnp.where(jnp.isfinite(value), value, -jnp.inf)

    def moved(self, beta: Scalar, state: Any) -> Any:
        """The same state under another inverse temperature."""
        if not self.is_scaled:
            return self.at(beta).refreshed(state)
        value = (beta * self.untempered(state)).astype(state.log_density.dtype)
        spoilt = ~jnp.isfinite(state.log_density)
        return state.replace(log_density=jnp.where(spoilt, state.log_density, value))

    def completed(self, kernel: Kernel, beta: Scalar, state: Any) -> Any:
        """The state that `kernel` left at this inverse temperature, ready for the methods above."""
        return state if self.is_scaled else self.at(beta).completed(kernel, state)
