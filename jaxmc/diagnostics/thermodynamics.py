"""Thermodynamic quantities at any temperature, from a density of states."""

from typing import Any, NamedTuple

import numpy as np

from jaxmc.core.arrays import AnyArray, namespace
from jaxmc.core.checks import require
from jaxmc.diagnostics.normalizers import log_total


class Thermodynamics(NamedTuple):
    """Totals for the whole system, each in the shape of `beta`. Boltzmann's constant is 1.

    Attributes:
        log_normalizer: The log of the partition function.
        energy: The mean energy.
        specific_heat: `beta ** 2` times the variance of the energy.
        entropy: `log_normalizer + beta * energy`.
    """

    log_normalizer: AnyArray
    energy: AnyArray
    specific_heat: AnyArray
    entropy: AnyArray


def thermodynamics(log_g: Any, energies: Any, beta: Any, log_count: Any = None) -> Thermodynamics:
    """Reweight a density of states to the inverse temperatures `beta`.

    It is exact if all states of a bin have one energy. Outside a trace it works in float64.

    Args:
        log_g: The log of the number of states in each bin, or `-inf` for an empty one.
        energies: The energy of each bin. Those of empty bins are not read.
        beta: One inverse temperature, or an array of them.
        log_count: The log of the number of all states, such as `model.log_count`. With it, `log_g`
            may be off by a constant, as `estimates["log_bin_mass"]` is.
    """
    xp = namespace(log_g, energies, beta, log_count)
    log_g, energies, beta = (xp.asarray(x, float) for x in (log_g, energies, beta))
    if log_g.ndim != 1 or log_g.shape != energies.shape:
        raise ValueError(
            "log_g and energies must have one entry for each bin; got the shapes "
            f"{log_g.shape} and {energies.shape}."
        )
    is_empty = log_g == -xp.inf
    energies = xp.where(is_empty, 0, energies)
    require("log_g", log_g, "finite or -inf, and not all -inf", lambda x: np.isfinite(x.max()))
    require("energies", energies, "finite in every bin that is not empty", np.isfinite)
    require("beta", beta, "finite", np.isfinite)
    if log_count is not None:
        log_g = log_g - log_total(log_g) + log_count

    logs = log_g - beta[..., None] * energies
    log_normalizer = log_total(logs)
    chances = xp.exp(logs - log_normalizer)
    chances = chances / chances.sum(-1, keepdims=True)  # float32 rounds a large normaliser
    mean = (chances * energies).sum(-1)
    variance = (chances * (energies - mean[..., None]) ** 2).sum(-1)
    return Thermodynamics(
        log_normalizer[..., 0], mean, beta**2 * variance, log_normalizer[..., 0] + beta * mean
    )
