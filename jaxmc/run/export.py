"""A result in ArviZ's format."""

from typing import Any

import jax
import numpy as np

from jaxmc.core.arrays import PyTree
from jaxmc.core.info import Info
from jaxmc.core.space import leaf_names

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


def to_arviz(draws: PyTree, info: Info, step_size: Any, batch_axes: int, **options: Any) -> Any:
    """Named draws and the standard sample statistics. Batch axes follow `chain` and `draw`."""
    try:
        import arviz
    except ImportError as error:
        raise ImportError("to_arviz needs ArviZ. Install it with: pip install arviz") from error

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
    if arviz.__version__.startswith("0."):
        return arviz.from_dict(**groups, **options)
    return arviz.from_dict(groups, **options)
