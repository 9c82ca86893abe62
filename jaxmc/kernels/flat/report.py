"""The estimates of a flat-histogram run, and the signs that they have not converged."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxmc.core.arrays import AnyArray, namespace
from jaxmc.core.errors import Problem
from jaxmc.diagnostics.normalizers import log_total
from jaxmc.kernels.flat.learning import Learning

_MAX_ERROR, _MAX_VISIT_GAP = 0.25, 0.4
# The gap in a bin's visits is judged only if that bin is due this share of the mean.
_JUDGED_SHARE = 0.05
_ADVICE = "Run longer (thin= keeps the draws few), with fewer bins, or with a better inner kernel."


def pooled(log_mass: AnyArray, learning: Learning, wanted: AnyArray) -> dict[str, Any]:
    """The estimates from all chains' own, `[chain, bin]`.

    A chain counts by its steps since it last found a bin, and for the bins that it has found.
    """
    xp, dtype = namespace(log_mass, learning), learning.log_constants.dtype
    found, chains = log_mass > -xp.inf, len(log_mass)
    own = xp.where(found, log_mass - log_total(log_mass), 0)
    shares = found * (learning.visits_since(learning.restarted) + 1)[:, None]
    shares = shares / xp.maximum(shares.sum(0), 1)
    mean = (shares * own).sum(0)
    error = xp.sqrt((shares * (own - mean) ** 2).sum(0) / (chains - 1 or xp.nan))
    mean = xp.where(found.any(0), mean, -xp.inf)
    visits = learning.recent_visits
    estimates = {
        "log_bin_mass": mean - log_total(mean),
        "log_bin_mass_mcse": xp.where(found.any(0) & ~found.all(0), xp.inf, error),
        "visit_frequencies": visits.sum(0) / visits.sum(),
        "wanted_frequencies": (wanted * visits.sum(1, keepdims=True)).sum(0) / visits.sum(),
    }
    return {name: value.astype(dtype) for name, value in estimates.items()}


def findings(estimates: dict[str, Any], edges: np.ndarray) -> Iterator[Problem]:
    """The gravest sign, if there is one."""
    error, wanted = estimates["log_bin_mass_mcse"], estimates["wanted_frequencies"]
    is_judged = wanted > _JUDGED_SHARE / np.count_nonzero(wanted)
    ratios = np.where(is_judged, estimates["visit_frequencies"] / np.where(wanted, wanted, 1), 1)
    ends = [-np.inf, *edges.ravel(), np.inf]

    def named(i: Any) -> str:
        return f"bin {i}" + (f", ({ends[i]:g}, {ends[i + 1]:g}]" if edges.ndim == 1 else "")

    if np.isinf(error).any():
        what = f"only some chains have reached {named(np.isinf(error).argmax())}"
    elif not estimates["is_settled"]:
        what = "the search for them was still going on when the run ended"
    elif abs(ratios[worst := abs(ratios - 1).argmax()] - 1) > _MAX_VISIT_GAP:
        what = f"there were {ratios[worst]:.0%} of the wanted visits to {named(worst)}"
    elif error.max() > _MAX_ERROR:
        what = (
            f"the standard error is {error.max():.2f} for the log mass of {named(error.argmax())}"
        )
    else:
        return
    yield Problem("weights_not_converged", f"The bin weights have not converged: {what}.", _ADVICE)
