"""How much independent information correlated draws hold."""

import math
from collections.abc import Callable
from typing import Literal

import jax
import numpy as np

from jaxmc.core.arrays import AnyArray, PyTree, namespace
from jaxmc.core.checks import require_choice
from jaxmc.diagnostics.series import per_entry, pooled, rank_normalise, split_chains
from jaxmc.diagnostics.superchains import are_many_and_short, ess_across_chains


def ess(draws: PyTree, method: Literal["bulk", "tail", "mean"] = "bulk") -> PyTree:
    """The effective sample size of all chains together (Geyer, 1992; Vehtari et al., 2021).

    For 128 chains or more of under 200 draws, it comes from the spread of the chains' means. It is
    too high for chains that are shorter than their slowest correlation.

    Args:
        draws: `[chain, draw, ...]`.
        method: "bulk" for the rank-normalised draws, "tail" for the worse of the 5% and 95%
            quantiles, "mean" for the draws as they are.
    """
    methods = {"bulk": _bulk_ess, "tail": tail_ess, "mean": _mean_ess}
    require_choice("method", method, methods)
    return _where_computable(methods[method], draws)


def mcse(draws: PyTree) -> PyTree:
    """The Monte Carlo standard error of the mean, from `ess(draws, "mean")`.

    It has no meaning if the draws have no finite variance.
    """
    return _where_computable(lambda x: pooled(x).std(1, ddof=1) / _mean_ess(x) ** 0.5, draws)


def autocorrelation(draws: PyTree) -> PyTree:
    """Each chain's autocorrelation at lags 0, 1, ..., shaped like the draws."""

    def statistic(x: AnyArray) -> AnyArray:
        covariance = _autocovariance(_power(x), x.shape[-1])
        return covariance / covariance[..., :1]

    return per_entry(statistic, draws, least_draws=1)


def _where_computable(statistic: Callable[[AnyArray], AnyArray], draws: PyTree) -> PyTree:
    def of_leaf(leaf: AnyArray) -> AnyArray:
        is_enough = np.ndim(leaf) > 1 and are_many_and_short(*np.shape(leaf)[:2])
        return per_entry(statistic, leaf, least_draws=1 if is_enough else 4)

    return jax.tree.map(of_leaf, draws)


def _bulk_ess(x: AnyArray) -> AnyArray:
    if are_many_and_short(*x.shape[1:]):
        return ess_across_chains(rank_normalise(x))
    return geyer_ess(rank_normalise(split_chains(x)))


def _mean_ess(x: AnyArray) -> AnyArray:
    if are_many_and_short(*x.shape[1:]):
        return ess_across_chains(x)
    return geyer_ess(split_chains(x))


def tail_ess(x: AnyArray) -> AnyArray:
    xp = namespace(x)
    quantiles = xp.quantile(pooled(x), xp.asarray([0.05, 0.95]), axis=1)[..., None, None]
    # A discrete draw can have nothing above its upper quantile; the other tail then decides.
    return xp.fmin(*(_mean_ess((x <= quantile).astype(x.dtype)) for quantile in quantiles))


def _power(x: AnyArray) -> AnyArray:
    """The power spectrum, padded so that lags do not wrap around."""
    padded = 2 ** (2 * x.shape[-1] - 1).bit_length()
    spectrum = namespace(x).fft.rfft(x - x.mean(-1, keepdims=True), padded)
    return spectrum.real**2 + spectrum.imag**2


def _autocovariance(power: AnyArray, length: int) -> AnyArray:
    return namespace(power).fft.irfft(power)[..., :length] / length


def geyer_ess(x: AnyArray) -> AnyArray:
    """Sum autocorrelations in pairs while the pairs stay positive, forcing them to decrease."""
    xp, (_, chains, length) = namespace(x), x.shape
    covariance = _autocovariance(_power(x).mean(1), length)
    within = covariance[:, :1] * length / (length - 1)
    total = covariance[:, :1] + x.mean(2).var(1, ddof=1, keepdims=True)
    correlation = xp.where(xp.arange(length) == 0, 1, 1 - (within - covariance) / total)

    count = max(1, (length - 1) // 2)
    even = correlation[:, 0 : 2 * count : 2]
    pairs = even + correlation[:, 1 : 2 * count : 2]
    index = xp.arange(count)
    end = xp.where(pairs > 0, count - 1, index).min(1, keepdims=True)
    body = xp.where(index < end, xp.minimum.accumulate(pairs, axis=1), 0).sum(1)
    remainder = xp.where((index == end) & ((even > 0) | (pairs >= 0)), even, 0).sum(1)
    time = xp.maximum(2 * body + remainder - 1, 1 / math.log10(chains * length))
    # Chains that never move hold at most one value each, however short they are.
    moves = (x.max(2) > x.min(2)).any(1)
    return xp.where(moves, chains * length / time, xp.nan)
