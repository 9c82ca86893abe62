"""Stein control variates (Assaraf and Caffarel, 1999; Mira, Solgi and Imparato, 2013)."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmc.core.arrays import Array, PyTree, full_precision, is_traced
from jaxmc.core.block import Block
from jaxmc.core.conditioned import Conditioned
from jaxmc.core.coverage import real_block
from jaxmc.core.errors import SamplingWarning
from jaxmc.core.info import Fault
from jaxmc.core.kernel import Kernel, require_kernel
from jaxmc.core.layered import plain
from jaxmc.core.program import call, detach
from jaxmc.core.struct import Struct, static
from jaxmc.core.target import Differentiated, Target, richest_view
from jaxmc.diagnostics.weighted import Weighting
from jaxmc.kernels.gradient.nuts import NUTS
from jaxmc.run import inputs
from jaxmc.run.result import Result
from jaxmc.run.sensitivity import Sensitivity, derivatives_of, over_draws

_DRAWS_PER_CONTROL, _MAX_ENTRIES = 20, 2**28
_RIDGE = 1e-5
# A control whose mean over this many stretches of the run is this many errors from zero is wrong.
_STRETCHES, _MAX_ERRORS = 64, 5.5
_AT_A_WALL = int(Fault.ZERO_DENSITY | Fault.NAN_DENSITY | Fault.NAN_GRADIENT)


class Controls(Struct):
    """Functions of mean zero, `laplacian(P) + grad(P) · grad(log p)` for monomials `P`.

    They are taken in the unconstrained coordinates of the leaves that the kernel moves freely, so
    they hold under constraints and beside discrete leaves. Their mean is zero at every value of the
    parameters, so their derivatives serve the derivatives of an estimate too. Each half of a run
    uses the coefficients fitted to the other, which keeps the fit from biasing the mean.

    Degree 1 has `d` of them and degree 2 has `d (d + 3) / 2`. On a normal target they remove all
    error from polynomials of that degree. They gain little on heavy tails or separate modes, and
    are wrong if the density jumps. If the run meets a wall, or their means are plainly not zero,
    they are left out.

    Attributes:
        real: Those leaves.
    """

    target: Target
    real: Block
    degree: int = static()

    @classmethod
    def for_run(
        cls, degree: int, target: Any, position: PyTree, kernel: Any, options: dict[str, Any]
    ) -> "Controls":
        """The controls for these arguments of `sample`. Raises `ValueError` if there are none."""
        target = inputs.gather_target(target, options.get("args", ()), options.get("constraints"))
        kernel = (target.default_kernel() or NUTS()) if kernel is None else kernel
        require_kernel(kernel)
        given = position.positions if isinstance(position, inputs.PerChain) else position
        kernel, name = kernel.resolved(target, given), type(kernel).__name__
        start, starts = inputs.starts(kernel, target, position, options.get("chains", 4))
        one = plain(start)
        if (real := real_block(kernel, one)) is None:
            raise ValueError(
                f"control_variates needs a part of the position that is continuous, and {name} "
                "moves none freely in unconstrained coordinates."
            )
        if type(kernel).weights_for is not Kernel.weights_for:
            raise ValueError(
                f"control_variates would be biased by the truncated weights of {name}."
            )
        target = inputs.bind_target(target, one)
        view = richest_view(Conditioned.of(target, real, one), real.get(one))
        if not isinstance(view, Differentiated):
            raise ValueError("control_variates needs a density that JAX can differentiate.")
        size = sum(view.space.sizes)
        controls = size if degree == 1 else size * (size + 3) // 2
        draws = len(jax.tree.leaves(starts)[0]) * (length := options.get("draws", 1000))
        if length < 2 or not _DRAWS_PER_CONTROL * controls <= draws <= _MAX_ENTRIES // controls:
            raise ValueError(
                f"control_variates={degree} makes {controls:,} controls in {size:,} dimensions. "
                f"They need at least {_DRAWS_PER_CONTROL * controls:,} draws in all and 2 a chain, "
                f"and have room for at most {_MAX_ENTRIES // controls:,}; got {draws:,}."
            )
        return cls(target, real, degree)

    def subtracted(self, fn: Callable[[PyTree], PyTree], result: Result) -> Result:
        """A result whose draws are the values of `fn`, less their fit to the controls."""
        draws, faults = result.draws, result.info.faults
        still = [None] * len(jax.tree.leaves(draws))
        zeros = np.zeros(jax.tree.leaves(draws)[0].shape[:2], np.float32)
        sensitivity = result.sensitivity or Sensitivity(zeros, still)  # type: ignore[arg-type]
        fn = detach(fn, jax.tree.map(lambda x: x[0, 0], draws))
        log_weights = lax.stop_gradient(result.log_weights)
        values, is_sound = call(_residuals, self, fn, draws, log_weights, sensitivity, faults)
        if not is_traced(is_sound) and not is_sound:
            warnings.warn(
                "The control variates were left out: the density has a wall or a jump, or the "
                "chains are far from equilibrium. Write walls as constraints.",
                SamplingWarning,
                stacklevel=3,
            )
        if not is_traced(values):
            return result.replace(draws=jax.device_get(values))
        shifts = list(map(derivatives_of, jax.tree.leaves(values)))
        return result.replace(draws=values, sensitivity=sensitivity._replace(shifts=shifts))

    def at(self, draws: PyTree) -> Array:
        """`[chain, draw, control]`."""

        def with_score(position: PyTree) -> tuple[Array, Array]:
            block = self.real.get(position)
            view = Conditioned.of(self.target, self.real, position).unconstrained(block, True)
            coordinates = lax.stop_gradient(view.space.unconstrain(block))
            return coordinates, view.grad(view.evaluate(coordinates))

        coordinates, scores = over_draws(with_score, draws)
        if self.degree == 1:
            return scores
        scale = _or_one(coordinates.std((0, 1)))
        z, scores = (coordinates - coordinates.mean((0, 1))) / scale, scores * scale
        i, j = np.triu_indices(len(scale))
        products = z[..., i] * scores[..., j] + z[..., j] * scores[..., i] + 2 * (i == j)
        return jnp.concatenate([scores, products], axis=-1)


def _residuals(
    controls: Controls, fn: Any, draws: PyTree, log_weights: Any, change: Sensitivity, faults: Any
) -> tuple[PyTree, Array]:
    """The values of `fn` less their fit, and whether the controls seem to have mean zero."""
    weighting = Weighting(log_weights)
    columns = controls.at(change.values(None, draws, weighting))
    columns /= _or_one(lax.stop_gradient(weighting.sd(columns)))
    logs = change.tilts.astype(columns.dtype) + (0 if log_weights is None else log_weights)
    weights = jnp.exp(logs - lax.stop_gradient(logs).max())
    is_sound = _are_centred(*lax.stop_gradient((columns, weights)))
    is_sound &= True if faults is None else ~(faults & _AT_A_WALL).any()
    first, second = np.s_[:, : logs.shape[1] // 2], np.s_[:, logs.shape[1] // 2 :]

    def residual(values: Array) -> Array:
        flat = values.reshape(*logs.shape, -1)
        with full_precision():
            fits = [
                columns[own] @ _coefficients(columns[other], flat[other], weights[other])
                for own, other in ((first, second), (second, first))
            ]
        fit = jnp.concatenate(fits, axis=1).reshape(values.shape).astype(values.dtype)
        return values - jnp.where(is_sound, fit, 0)

    return jax.tree.map(residual, change.values(fn, draws, weighting)), is_sound


def _coefficients(columns: Array, values: Array, weights: Array) -> Array:
    """Weighted least squares with an intercept, from `[chain, draw, ...]`."""
    shares = weights.reshape(-1, 1) / _or_one(weights.sum())
    x, y = (array.reshape(len(shares), -1) for array in (columns, values))
    x, y = (array - (shares * array).sum(0) for array in (x, y))
    gram = (shares * x).T @ x + _RIDGE * jnp.eye(x.shape[1], dtype=x.dtype)
    return jnp.linalg.solve(gram, (shares * x).T @ y)


def _are_centred(columns: Array, weights: Array) -> Array:
    terms = (weights[..., None] * columns).reshape(weights.size, -1)
    stretches = min(_STRETCHES, len(terms))
    means = terms[: len(terms) // stretches * stretches].reshape(stretches, -1, terms.shape[1])
    means = means.mean(1)
    return (jnp.abs(means.mean(0)) <= _MAX_ERRORS * means.std(0) / stretches**0.5).all()


def _or_one(scale: Array) -> Array:
    return jnp.where(scale > 0, scale, 1)
