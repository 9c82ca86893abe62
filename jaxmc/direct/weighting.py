"""Importance sampling: draws from one law, weighted to stand for another."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxmc.core.arrays import AnyArray, Array, PyTree, blank_unless, namespace
from jaxmc.core.checks import count
from jaxmc.core.random import as_key
from jaxmc.core.struct import Struct
from jaxmc.direct.checks import verify
from jaxmc.direct.estimate import Estimate, Statistics, as_draws, mean_of, summarise
from jaxmc.direct.simulate import candidates, each, log_weight, run
from jaxmc.direct.tail import as_wide_floats, pareto_k, warn_if_heavy

_ADVICE = "Use a proposal that is closer to the target and has heavier tails."


class Weighted(Struct):
    """Independent draws with importance weights.

    After `vmap` every array has the batch axes in front, and the methods keep them.

    Attributes:
        draws: The proposal's draws, on the first axis.
        log_weights: `log(f / q)` at each.
        pareto_k: The weights' tail shape. See `pareto_k`.
        valid: False if a weight is NaN or infinite, or all are zero. Estimates are then NaN.
    """

    draws: PyTree
    log_weights: Any
    pareto_k: Any
    valid: Any

    @property
    def ess(self) -> AnyArray:
        """The effective sample size, `sum(w) ** 2 / sum(w ** 2)`."""
        weights, _ = self._scaled_weights()
        return weights.sum(-1) ** 2 / (weights**2).sum(-1)

    @property
    def log_evidence(self) -> Estimate:
        """The estimate of `log ∫ f`. It needs a normalised `q`."""
        weights, log_scale = self._scaled_weights()
        mean, error = weights.mean(-1), weights.std(-1, ddof=1) / weights.shape[-1] ** 0.5
        value = namespace(mean).log(mean) + log_scale
        return Estimate(value, error / mean, self.pareto_k, self.valid)

    def expectation(self, fn: Callable[[PyTree], PyTree] | None = None) -> Estimate:
        """The self-normalised estimate of the target's mean of `fn`; without `fn`, of the draw.

        Neither density need be normalised. The bias is of order `1 / draws`.
        """
        weights, _ = self._scaled_weights()
        weights = weights / weights.mean(-1, keepdims=True)

        def statistics(values: AnyArray) -> Statistics:
            mean, _, shape = mean_of(weights * values)
            error = mean_of(weights * (values - mean[..., None])).mcse
            return Statistics(mean, error, namespace(shape, self).maximum(shape, self.pareto_k))

        return self._estimate(statistics, fn)

    def integral(self, fn: Callable[[PyTree], PyTree] | None = None) -> Estimate:
        """The plain, unbiased estimate of `∫ fn f`, which is the mean of `fn` if `f` is normalised.

        It needs a normalised `q`, but only one that covers the points where `fn f` is not zero.
        """
        weights, log_scale = self._scaled_weights()

        def statistics(values: AnyArray) -> Statistics:
            mean, error, shape = mean_of(weights * values)
            scale = namespace(log_scale).exp(log_scale)
            return Statistics(mean * scale, error * scale, shape)

        return self._estimate(statistics, fn)

    def _scaled_weights(self) -> tuple[AnyArray, AnyArray]:
        """The weights over the largest of them, and the log of that."""
        log_weights = as_wide_floats(self.log_weights)
        top = log_weights.max(-1)
        return namespace(top).exp(log_weights - top[..., None]), top

    def _estimate(self, statistics: Callable[[AnyArray], Statistics], fn: Any) -> Estimate:
        axis = np.ndim(self.valid)

        def on_support(values: AnyArray) -> Statistics:
            # Where the target has no mass, `fn` need not be defined.
            inside = as_wide_floats(self.log_weights) > -np.inf
            return statistics(namespace(values, inside).where(inside, values, 0))

        return summarise(
            self.draws if fn is None else each(fn, self.draws, axis + 1),
            on_support,
            valid=self.valid,
            axis=axis,
            what="weighted values",
            advice=_ADVICE,
            stacklevel=3,
        )


def importance(
    key: int | Array,
    logdensity: Callable[[PyTree], Any],
    propose: Callable[[Array], PyTree],
    log_q: Callable[[PyTree], Any],
    *,
    draws: int = 10_000,
) -> Weighted:
    """Draw from a proposal `q`, and weigh each draw by `f / q` (Kloek and van Dijk, 1978).

    A draw costs one call of each function. It does badly if `q` has lighter tails than `f`, and in
    many dimensions, where a few draws hold nearly all the weight.

    Args:
        key: An integer seed, a typed key or a legacy key.
        logdensity: `log f` of one point, which may be any pytree.
        propose: `propose(key)` returns one point.
        log_q: Its log density.
        draws: The number of draws.

    Raises:
        SamplingError: A weight is NaN or infinite, or all are zero.

    Warns:
        SamplingWarning: The weights have a heavy tail.
    """
    draws = count("draws", draws, 2)

    def draw(key: Array) -> tuple[PyTree, Array]:
        points, *log_densities = candidates(key, draws, logdensity, propose, log_q)
        return points, log_weight(*log_densities)

    return _checked(*run(draw, as_key(key)))


def weigh(draws: PyTree, log_weights: Any) -> Weighted:
    """As `importance`, for independent draws and log weights that are already at hand."""
    draws, log_weights = as_draws(draws), namespace(log_weights).asarray(log_weights)
    if log_weights.shape != (wanted := jax.tree.leaves(draws)[0].shape[:1]):
        raise ValueError(f"log_weights must have shape {wanted}; got {log_weights.shape}.")
    return _checked(draws, log_weights)


def _checked(draws: PyTree, log_weights: AnyArray) -> Weighted:
    logs = as_wide_floats(log_weights)
    valid = verify(
        (logs < np.inf).all(),
        "Some weights are NaN or infinite. Outside its support the target's log density must be "
        "-inf, and log_q must be finite at the proposal's own draws.",
    ) & verify((logs > -np.inf).any(), "All weights are zero: no draw is in the target's support.")
    shape = pareto_k(logs)
    warn_if_heavy(shape, "weights", _ADVICE, stacklevel=3)
    return Weighted(draws, blank_unless(valid, log_weights), shape, valid)
