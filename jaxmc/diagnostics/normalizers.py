"""Ratios of normalising constants along a ladder."""

import numpy as np

from jaxmc.core.arrays import AnyArray, namespace
from jaxmc.diagnostics.efficiency import mcse


def stepping_stones(betas: AnyArray, slopes: AnyArray) -> tuple[AnyArray, AnyArray]:
    """The log normaliser of each rung less the last one's, and the standard error of the first.

    Each pair of rungs meets at a stone halfway between them (Meng and Wong, 1996; Xie et al.,
    2011), which has less variance than a whole step from one side.

    Args:
        betas: `[rung]`.
        slopes: `[chain, draw, rung]`, the derivative of the log density in `beta`.
    """
    xp = namespace(betas, slopes)
    slopes = slopes.astype(np.float64) if xp is np else slopes
    half = xp.diff(betas) / 2
    up, from_below = _mean_of_exp(half * slopes[..., :-1])
    down, from_above = _mean_of_exp(-half * slopes[..., 1:])
    logs = xp.concatenate([xp.cumsum((down - up)[::-1])[::-1], xp.zeros(1, slopes.dtype)])
    return logs, _error((from_below - from_above).sum(-1))


def from_rung_chances(
    betas: AnyArray, log_constants: AnyArray, slopes: AnyArray
) -> tuple[AnyArray, AnyArray]:
    """The same from chains that stand on one rung at a time, whose slopes are `[chain, draw]`.

    It averages the chance of each rung given the state, which varies less than the rung itself.
    """
    xp = namespace(betas, log_constants, slopes)
    slopes = slopes.astype(np.float64) if xp is np else slopes
    logs = xp.where(betas == 0, 0, betas * slopes[..., None]) - log_constants
    shares, terms = _mean_of_exp(logs - log_total(logs))
    logs = log_constants + shares
    return logs - logs[-1], _error(terms[..., 0] - terms[..., -1])


def _error(influence: AnyArray) -> AnyArray:
    xp = namespace(influence)
    return xp.where(xp.ptp(influence) == 0, 0, mcse(influence))[()]


def _mean_of_exp(logs: AnyArray) -> tuple[AnyArray, AnyArray]:
    """The log of the mean over chains and draws, and each term as a multiple of that mean."""
    xp = namespace(logs)
    peak = xp.nan_to_num(logs.max((0, 1)), neginf=0)
    terms = xp.exp(logs - peak)
    mean = terms.mean((0, 1))
    return peak + xp.log(mean), terms / mean


def log_total(logs: AnyArray) -> AnyArray:
    """The log of the sum of exponentials over the last axis, which is kept."""
    xp, top = namespace(logs), logs.max(-1, keepdims=True)
    return top + xp.log(xp.exp(logs - top).sum(-1, keepdims=True))
