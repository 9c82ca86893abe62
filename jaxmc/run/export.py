"""A result in ArviZ's format."""

import warnings
from typing import Any

import jax
import numpy as np

from jaxmc.core.arrays import PyTree
from jaxmc.core.info import Info
from jaxmc.core.optional import optional
from jaxmc.core.space import leaf_names
from jaxmc.diagnostics.weighted import Weighting

_STATISTICS = {
    "lp": "log_density",
    "acceptance_rate": "acceptance_rate",
    "accepted": "accepted",
    "diverging": "diverging",
    "energy": "energy",
    "n_steps": "num_gradients",
    "tree_depth": "tree_depth",
    "reached_max_treedepth": "truncated",
}
# ArviZ 0.23 takes these as keywords, and 1.x among the groups.
_USERS_GROUPS = (
    "log_likelihood",
    "observed_data",
    "constant_data",
    "posterior_predictive",
    "predictions",
    "prior",
    "prior_predictive",
)


def resampled(draws: PyTree, weighting: Weighting) -> PyTree:
    """Equally weighted draws `[chain, draw, ...]`, in their order, by systematic resampling."""
    warnings.warn(
        "ArviZ has no weights, so the draws were resampled within each chain. Result.mean, mcse "
        "and summary use the weights themselves, and are more accurate.",
        stacklevel=3,
    )
    *batch, rows, length = weighting.log_weights.shape
    members, axis = weighting.members, len(batch) + 1

    def by_chain(x: np.ndarray) -> np.ndarray:
        tail = x.shape[axis + 1 :]
        x = x.reshape(*batch, rows // members, members, length, *tail).swapaxes(axis, axis + 1)
        return x.reshape(*batch, rows // members, length * members, *tail)

    def choose(logs: np.ndarray) -> np.ndarray:
        if not np.isfinite(logs.max()):
            raise ValueError("A chain has no draw of positive weight, so it cannot be resampled.")
        shares = np.cumsum(np.exp(logs - logs.max(), dtype=float))
        return np.searchsorted(shares, (np.arange(len(logs)) + 0.5) / len(logs) * shares[-1])

    chosen = np.apply_along_axis(choose, -1, by_chain(weighting.log_weights))

    def pick(x: np.ndarray) -> np.ndarray:
        places = np.expand_dims(chosen, tuple(range(axis + 1, x.ndim)))
        return np.take_along_axis(by_chain(x), places, axis)

    return jax.tree.map(pick, draws)


def to_arviz(draws: PyTree, info: Info, step_size: Any, batch_axes: int, **options: Any) -> Any:
    """Named draws and the standard sample statistics. Batch axes follow `chain` and `draw`."""
    arviz = optional("arviz", "arviz")
    statistics = {name: getattr(info, field) for name, field in _STATISTICS.items()}
    if step_size is not None and info.log_density is not None:
        statistics["step_size"] = np.broadcast_to(
            np.asarray(step_size)[..., None, None], info.log_density.shape
        )
    named = dict(zip(leaf_names(draws), jax.tree.leaves(draws), strict=True))
    for name in named.keys() & {"chain", "draw"}:
        raise ValueError(f"ArviZ reserves the name '{name}'; rename that parameter.")
    groups = {
        group: {
            name: np.moveaxis(np.asarray(x), (batch_axes, batch_axes + 1), (0, 1))
            for name, x in arrays.items()
            if x is not None
        }
        for group, arrays in (("posterior", named), ("sample_stats", statistics))
    }
    groups = {name: arrays for name, arrays in groups.items() if arrays}
    groups |= {name: options.pop(name) for name in _USERS_GROUPS if name in options}
    if arviz.__version__.startswith("0."):
        return arviz.from_dict(**groups, **options)
    return arviz.from_dict(groups, **options)
