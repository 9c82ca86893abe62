"""The spectrum of the independence sampler, in closed form (Liu, 1996)."""

from typing import Any

import numpy as np

from jaxmc.markov.inputs import as_law, as_weights, require_size


def independence_eigenvalues(target: Any, proposal: Any) -> np.ndarray:
    """The eigenvalues of `metropolis_hastings(target, proposal)`, falling, without the matrix.

    The second is `1 - 1 / max(target / proposal)`. There is no limit on the number of states, since
    it costs one sort (Liu, 1996).

    Args:
        target: The positive probability of each state, up to a constant.
        proposal: The positive probability of proposing each state.
    """
    target, proposal, _ = _by_falling_weight(target, proposal)
    # Neighbours differ by non-negative terms, so their sums cancel nothing.
    steps = _tail_sums(target)[1:] * np.diff(proposal / target)
    return np.concatenate([[1.0], _tail_sums(steps)])


def independence_eigenvectors(target: Any, proposal: Any) -> np.ndarray:
    """The right eigenvectors, as columns in the order of `independence_eigenvalues`."""
    require_size(np.size(target))
    target, _, order = _by_falling_weight(target, proposal)
    size = len(target)
    vectors = np.tril(np.broadcast_to(-target, (size, size)), -1)[:, :-1]
    np.fill_diagonal(vectors, _tail_sums(target)[1:])
    return np.column_stack([np.ones(size), vectors])[np.argsort(order)]


def _by_falling_weight(target: Any, proposal: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    target = as_weights(target, "target").ravel()
    proposal = as_law(proposal, "proposal", len(target))
    for name, law in (("target", target), ("proposal", proposal)):
        if not law.all():
            raise ValueError(f"{name} must be positive; it is zero at state {law.argmin()}.")
    order = np.argsort(proposal / target, kind="stable")
    return target[order], proposal[order], order


def _tail_sums(values: np.ndarray) -> np.ndarray:
    return np.cumsum(values[::-1])[::-1]
