"""Draws as one table with a column for each scalar, and the names of those columns."""

import math

import jax
import numpy as np

from jaxmc.core.arrays import PyTree
from jaxmc.core.space import leaf_names


def entry_names(draws: PyTree, leading: int = 2) -> list[str]:
    """Names such as "mu" and "z[3]". `leading` axes come before each leaf's own."""
    return [
        name + (f"[{', '.join(map(str, index))}]" if index else "")
        for name, leaf in zip(leaf_names(draws), jax.tree.leaves(draws), strict=True)
        for index in np.ndindex(leaf.shape[leading:])
    ]


def flat_entries(tree: PyTree, leading: int = 0) -> np.ndarray:
    """All leaves side by side on one last axis, in the order of `entry_names`."""
    leaves = [np.asarray(leaf) for leaf in jax.tree.leaves(tree)]
    columns = [x.reshape(*x.shape[:leading], math.prod(x.shape[leading:])) for x in leaves]
    return np.concatenate(columns, axis=-1) if columns else np.zeros(0)
