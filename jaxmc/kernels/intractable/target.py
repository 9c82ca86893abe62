"""The posterior of a model whose normaliser is unknown."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax.numpy as jnp

from jaxmc.core.arrays import Array, PyTree
from jaxmc.core.checks import require_functions
from jaxmc.core.kernel import Kernel
from jaxmc.core.layered import plain
from jaxmc.core.position import as_arrays
from jaxmc.core.target import Target
from jaxmc.kernels.intractable import models
from jaxmc.kernels.intractable.base import SimulatedTarget, as_data


class Intractable(SimulatedTarget):
    """The posterior under a likelihood `g(data | theta) / Z(theta)` whose `Z` is unknown.

    It is the target for `Exchange`, `Moller` and `DoubleMH`. It has no density to call, so other
    kernels refuse it, and a run has no derivatives.

    Attributes:
        log_prior: `log_prior(theta, *args)`.
        model: `model(theta, *args)` returns a target over the data, whose value is `log g`: a
            lattice model, or any callable. For exact draws that has a method `draw_exact(key)`,
            or `try_draw_exact(key)`, which also returns whether it succeeded.
        data: The observation, which is one position of that target.
    """

    model: Callable[..., Any]
    data: PyTree

    why_no_derivative: ClassVar[str] = (
        "The normaliser of an Intractable target is unknown, and so is its part of the derivative."
    )
    why_no_density: ClassVar[str] = (
        "An Intractable target has no log density, because the model's normaliser is unknown and "
        "changes with the parameters. Sample it with Exchange(), Moller() or DoubleMH(), which "
        "cancel it, and not with a kernel that calls the density."
    )

    def __post_init__(self) -> None:
        require_functions(log_prior=self.log_prior, model=self.model)
        vars(self).update(data=as_data(self.data))

    @property
    def known(self) -> Target:
        return self._with_prior(models.log_weight)

    def guide(self, position: PyTree) -> Target | None:
        if not self.inspected(position, models.has_pseudo_likelihood):
            return None
        return self._with_prior(models.log_pseudo_likelihood)

    def default_kernel(self) -> Kernel:
        return _Undecided()

    def model_at(self, position: PyTree) -> Any:
        """The target over the data at these parameters."""
        return models.built(self.model, position, self.args)

    def log_weight(self, position: PyTree, x: PyTree) -> Array:
        """`log g(x | position)`."""
        return models.log_weight(self.model_at(position), x)

    def inspected(self, position: PyTree, ask: Callable[[Any, PyTree], Any]) -> Any:
        """`ask(model, data)`, for an answer that follows from shapes and from concrete data."""
        data = models.on_host(self.data)
        return models.inspected(lambda model: ask(model, data), self.model, position, self.args)

    def _with_prior(self, term: Callable[[Any, PyTree], Array]) -> Target:
        def total(position: PyTree) -> Array:
            prior = self.prior(position)
            return jnp.where(
                prior == -jnp.inf, prior, prior + term(self.model_at(position), self.data)
            )

        return Target(total, constraints=self.constraints)


class _Undecided(Kernel):
    """The default kernel, until a position shows what kind of model there is."""

    def resolved(self, target: Any, position: PyTree) -> Any:
        from jaxmc.kernels.intractable.double import DoubleMH  # these import this module
        from jaxmc.kernels.intractable.exchange import Exchange

        def is_quick(model: Any, _: PyTree) -> bool:
            return models.has_exact_draws(model) and getattr(model, "draws_quickly", True)

        position = as_arrays(plain(position), real=True)
        return Exchange() if target.inspected(position, is_quick) else DoubleMH()
