"""New chains from old. Both forms keep a law that all their parts keep."""

import functools
from typing import Any

import numpy as np

from jaxmc.markov.inputs import as_law, as_matrix


def compose(*matrices: Any) -> np.ndarray:
    """The chain that applies each matrix in turn, the first one first.

    It can be irreversible, reducible or periodic although no part is.
    """
    return functools.reduce(np.matmul, _parts(matrices))


def mixture(*matrices: Any, weights: Any = None) -> np.ndarray:
    """The chain that applies one matrix, picked at random. It is reversible if its parts are.

    Args:
        *matrices: The parts.
        weights: The probability of each, summing to one. `None` makes them equal.
    """
    parts = _parts(matrices)
    size = len(parts)
    weights = np.full(size, 1 / size) if weights is None else as_law(weights, "weights", size)
    return functools.reduce(np.add, map(np.multiply, weights, parts))


def _parts(matrices: tuple[Any, ...]) -> list[np.ndarray]:
    parts = [as_matrix(P, f"matrices[{i}]") for i, P in enumerate(matrices)]
    if len({part.shape for part in parts}) != 1:
        raise ValueError(
            f"One or more matrices of one size are needed; got {[part.shape for part in parts]}."
        )
    return parts
