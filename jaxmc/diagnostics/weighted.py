"""Estimates from draws that have weights, or that come from coupled members.

Errors follow by the delta method: to first order, an estimate's error is the mean of
`weight * (value - estimate)`. Averaged over the members of a chain, that is one ordinary series.
"""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmc.core.arrays import AnyArray, is_traced, namespace
from jaxmc.diagnostics.efficiency import geyer_ess
from jaxmc.diagnostics.series import per_entry, pooled, split_chains


class Weighting(NamedTuple):
    """How draws `[chain * member, draw, ...]` count.

    Attributes:
        log_weights: `[chain * member, draw]`, or `None` for equal ones.
        members: How many consecutive rows are coupled, and make one chain.
        adjust: `adjust(values, log_weights)` gives the log weights to use for each row of values
            `[entry, n]`, from the raw ones `[n]`.
    """

    log_weights: Any = None
    members: int = 1
    adjust: Callable[[AnyArray, AnyArray], AnyArray] | None = None

    @property
    def is_plain(self) -> bool:
        return self.log_weights is None and self.members == 1

    def mean(self, draws: AnyArray) -> AnyArray:
        """The self-normalised mean."""
        x = self._entries(draws)
        return (self._weights(x) * x).mean(1).reshape(draws.shape[2:])

    def sd(self, draws: AnyArray) -> AnyArray:
        """The standard deviation."""
        x = self._entries(draws)
        return (_variance(x, self._weights(x)) ** 0.5).reshape(draws.shape[2:])

    def quantiles(self, draws: AnyArray, levels: Sequence[float]) -> AnyArray:
        """For each level, the least value with that share of the weight at or below it."""
        x = self._entries(draws)
        return _quantiles(x, self._weights(x), levels).reshape(len(levels), *draws.shape[2:])

    def errors(self, draws: AnyArray) -> tuple[AnyArray, AnyArray, AnyArray]:
        """The mean's standard error, its effective sample size, and R-hat.

        R-hat is the nested one: the spread of the estimates from half-chains, against the target's.
        """
        mcse, ess, rhat = self._per_entry(self._errors, draws, 3)
        return mcse, ess, rhat

    def tail_ess(self, draws: AnyArray) -> AnyArray:
        """The effective sample size for the worse of the 5% and 95% quantiles."""

        def statistic(x: AnyArray, weights: AnyArray, length: int) -> AnyArray:
            tails = (
                (x <= q[:, None]).astype(x.dtype) for q in _quantiles(x, weights, (0.05, 0.95))
            )
            return namespace(x).fmin(*(self._errors(y, weights, length)[:, 1:2] for y in tails))

        return self._per_entry(statistic, draws, 1)[0]

    def over_batch(self, statistic: Any, draws: AnyArray, axes: int) -> AnyArray:
        """`statistic(weighting, draws)` for each run of a batch, which has this many first axes."""
        if not axes:
            with np.errstate(all="ignore"):
                return statistic(self, draws)

        def one(pair: Any) -> AnyArray:
            return self._replace(log_weights=pair[0]).over_batch(statistic, pair[1], axes - 1)

        pairs = (self.log_weights, draws)
        if is_traced(pairs):
            return jax.vmap(one)(pairs)
        return np.stack([one(jax.tree.map(itemgetter(i), pairs)) for i in range(len(draws))])

    def _per_entry(self, statistic: Any, draws: AnyArray, count: int) -> AnyArray:
        def of_group(x: AnyArray) -> AnyArray:
            return statistic(pooled(x), self._weights(pooled(x)), x.shape[-1])

        values = per_entry(of_group, self.masked(draws))
        return namespace(values).broadcast_to(values, (count, *draws.shape[2:]))

    def _errors(self, x: AnyArray, weights: AnyArray, length: int) -> AnyArray:
        xp, variance = namespace(x, weights), _variance(x, weights)
        terms = weights * (x - (weights * x).mean(1, keepdims=True)) * self._cap_factors(x)
        halves = split_chains(terms.reshape(len(x), -1, self.members, length).mean(2))
        error = pooled(halves).var(1, ddof=1) / geyer_ess(halves)
        between = halves.mean(2).var(1, ddof=1)
        # One draw that holds nearly all the weight seems to have no error at all.
        most = x.shape[1] / (weights**2).mean(1)
        ess = xp.where(most < 50, xp.minimum(variance / error, most), variance / error)
        return xp.stack([xp.sqrt(error), ess, xp.sqrt(1 + between / variance)], axis=1)

    def _cap_factors(self, x: AnyArray) -> AnyArray:
        """A lowered weight also moves its cap, a quantile, by as much as the tail is heavy."""
        if self.log_weights is None or self.adjust is None:
            return 1
        xp = namespace(x, self.log_weights)
        logs = xp.asarray(self.log_weights, x.dtype).ravel()
        if (lowered := self.adjust(x, logs)) is logs:
            return 1
        is_lowered = xp.atleast_2d(lowered < logs)
        excess = xp.where(is_lowered, logs, 0) - xp.where(is_lowered, lowered, 0)
        counts = xp.maximum(is_lowered.sum(1, keepdims=True), 1)
        return 1 + is_lowered * excess.sum(1, keepdims=True) / counts

    def masked(self, draws: AnyArray) -> AnyArray:
        """A draw of no weight may hold anything, so another takes its place."""
        xp = namespace(draws, self.log_weights)
        draws = xp.asarray(draws)
        if self.log_weights is None:
            return draws
        log_weights = xp.asarray(self.log_weights)
        heaviest = draws[xp.unravel_index(log_weights.argmax(), log_weights.shape)]
        is_void = xp.expand_dims(log_weights == -xp.inf, tuple(range(2, draws.ndim)))
        return xp.where(is_void, heaviest, draws)

    def _entries(self, draws: AnyArray) -> AnyArray:
        draws = self.masked(draws)
        x = draws.reshape(draws.shape[0] * draws.shape[1], -1).T
        xp = namespace(x)
        return x.astype(np.float64 if xp is np else xp.result_type(x, float))

    def _weights(self, x: AnyArray) -> AnyArray:
        """Weights of mean one for `[entry, n]`, in one row if all entries share them."""
        xp = namespace(x, self.log_weights)
        if self.log_weights is None:
            return xp.ones((1, x.shape[1]), x.dtype)
        logs = xp.asarray(self.log_weights, x.dtype).ravel()
        logs = xp.atleast_2d(self.adjust(x, logs) if self.adjust else logs)
        with np.errstate(all="ignore"):
            weights = xp.exp(logs - logs.max(1, keepdims=True))
        return weights / weights.mean(1, keepdims=True)


def _variance(x: AnyArray, weights: AnyArray) -> AnyArray:
    return (weights * (x - (weights * x).mean(1, keepdims=True)) ** 2).mean(1)


def _quantiles(x: AnyArray, weights: AnyArray, levels: Sequence[float]) -> AnyArray:
    xp = namespace(x, weights)
    order, rows = xp.argsort(x, axis=1), xp.arange(len(x))
    shares = xp.cumsum(xp.broadcast_to(weights, x.shape)[rows[:, None], order], axis=1)
    places = [(shares < level * shares[:, -1:]).sum(1) for level in levels]
    return xp.stack([x[rows, order[rows, place]] for place in places]) + 0 * shares[:, -1]
