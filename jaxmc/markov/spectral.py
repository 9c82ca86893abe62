"""Eigenvalues, and the rate of convergence that they set."""

from typing import Any

import numpy as np

from jaxmc.markov.elimination import solve_poisson
from jaxmc.markov.equilibrium import can_balance, law_on
from jaxmc.markov.graph import CommunicatingClass, classes_of, within
from jaxmc.markov.inputs import matrix_and_tolerance

# Subtracting from one leaves a gap this small with under ten digits.
_SMALL_GAP = 1e-6


def spectrum(P: Any) -> np.ndarray:
    """All eigenvalues, by falling modulus, with 1 first. The array is real if they all are."""
    P, tolerance = matrix_and_tolerance(P)
    return _spectrum(P, classes_of(P), tolerance)


def spectral_gap(P: Any) -> float:
    """The absolute gap: 1 minus the largest modulus, after one eigenvalue 1 is removed.

    It is exactly 0 if the chain is periodic or has several closed classes. The tiny gap of a nearly
    reducible chain keeps its relative accuracy; that of a nearly periodic one is good to 1e-15.
    """
    P, tolerance = matrix_and_tolerance(P)
    classes = classes_of(P)
    closed, *others = (group for group in classes if group.recurrent)
    if others or closed.period > 1:
        return 0.0
    rest = _spectrum(P, classes, tolerance)[1:]
    near_one = abs(1 - rest) < _SMALL_GAP
    gap = 1 - abs(rest[~near_one]).max(initial=0)
    if near_one.any():
        gap = min(gap, _gap_near_one(P, closed.states, near_one.sum()))
    return max(float(gap), 0.0)


def _spectrum(P: np.ndarray, classes: list[CommunicatingClass], tolerance: float) -> np.ndarray:
    # The matrix is block triangular, with a block for each class.
    ones, rest = [], []
    for group in classes:
        values = _eigenvalues(within(P, group.states), tolerance)
        if group.recurrent:
            ones.append(1.0)
            values = np.delete(values, abs(values - 1).argmin())
        rest.append(values)
    values = np.concatenate(rest)
    values = values[np.lexsort((-values.imag, -values.real, -abs(values).round(13)))]
    return np.real_if_close(np.concatenate([ones, values]))


def _eigenvalues(block: np.ndarray, tolerance: float) -> np.ndarray:
    from scipy import linalg

    if len(block) == 1:
        return block[0]
    if can_balance(block, tolerance):
        # This equals `D ** 0.5 @ block @ D ** -0.5` for the law `D`, which itself may underflow.
        root = np.sqrt(block)
        return linalg.eigvalsh(root * root.T)
    return linalg.eigvals(block)


def _gap_near_one(P: np.ndarray, closed: np.ndarray, count: int) -> float:
    """The gap that the eigenvalues next to 1 leave, from the inverse, whose largest they become."""
    from scipy import linalg

    inverse = solve_poisson(P, law_on(P, closed), np.eye(len(P)))
    scale = abs(inverse).max()
    values = linalg.eigvals(inverse / scale)
    values = values[np.argsort(-abs(values))[:count]]
    shortfalls = 1 / (scale * values[abs(values) > _SMALL_GAP * abs(values[0])])
    return ((2 * shortfalls.real - abs(shortfalls) ** 2) / (1 + abs(1 - shortfalls))).min()
