"""Linear algebra on `I - P` without subtraction (Grassmann, Taksar and Heyman, 1985).

A pivot is the sum of the ways out of a state, never `1 - P[i, i]`. So every entry keeps its
relative accuracy, even if the chain is nearly reducible, where a general solver loses all of it.
"""

import numpy as np

_LEAST_PIVOT, _SAFE_RANGE = 1e-290, 1e100
# In a block this small, the calls that halving takes cost more than the arithmetic.
_SMALL_BLOCK = 64
_OUT_OF_RANGE = (
    "The chain is reducible to float64: it passes between some of its states with a probability "
    f"under {_LEAST_PIVOT}."
)


def log_stationary(P: np.ndarray) -> np.ndarray:
    """The log of an irreducible chain's stationary law. The diagonal of `P` is not read."""
    from scipy.linalg.blas import dtrsv

    factors = -P
    _factor(factors, np.zeros(len(P)))
    law = dtrsv(factors.T, np.eye(1, len(P), len(P) - 1)[0], diag=True)
    if 1 / _SAFE_RANGE < law.min() <= law.max() < _SAFE_RANGE:
        return np.log(law / law.sum())
    # In logs, because the law spans too much of the range of a float, or more.
    log_law = np.zeros(len(P))
    with np.errstate(divide="ignore"):
        for state in range(len(P) - 2, -1, -1):
            inflows = log_law[state + 1 :] + np.log(abs(factors[state + 1 :, state]))
            log_law[state] = _log_sum(inflows)
    return log_law - _log_sum(log_law)


def solve_poisson(P: np.ndarray, law: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The `g` of mean zero with `g - P g = values - mean`, for each column of `values`."""
    from scipy import linalg

    # Fixing `g` at the likeliest state leaves a regular system.
    anchor = law.argmax()
    rest = np.delete(np.arange(len(P)), anchor)
    solution = np.zeros_like(values)
    if len(rest):
        factors = -P[np.ix_(rest, rest)]
        _factor(factors, P[rest, anchor])
        if not factors[-1, -1] > _LEAST_PIVOT:
            raise ValueError(_OUT_OF_RANGE)
        solution[rest] = linalg.lu_solve(
            (factors, np.arange(len(rest))), (values - law @ values)[rest]
        )
    return solution - law @ solution


def _factor(block: np.ndarray, exits: np.ndarray) -> None:
    """LU factors in place, from a matrix's off-diagonal entries and row sums.

    Recursion on halves puts nearly all the work into matrix products.
    """
    from scipy.linalg.blas import dgemm, dtrsm

    if len(block) <= _SMALL_BLOCK:
        return _factor_by_rows(block, exits)
    half = len(block) // 2
    first, right, below, last = (
        block[:half, :half],
        block[:half, half:],
        block[half:, :half],
        block[half:, half:],
    )
    _factor(first, exits[:half] - right.sum(1))
    if not first[-1, -1] > _LEAST_PIVOT:
        raise ValueError(_OUT_OF_RANGE)
    right[:] = dtrsm(1, first, right, lower=True, diag=True)
    below[:] = dtrsm(1, first, below, side=1)
    last -= dgemm(1, right.T, below.T).T  # NumPy's own BLAS would fight SciPy's for the cores
    _factor(
        last,
        exits[half:] - below @ dtrsm(1, first, exits[:half, None], lower=True, diag=True)[:, 0],
    )


def _factor_by_rows(block: np.ndarray, exits: np.ndarray) -> None:
    whole = np.column_stack([block, -exits])
    for state in range(len(block) - 1):
        row, column = whole[state, state + 1 :], whole[state + 1 :, state, None]
        whole[state, state] = pivot = -row.sum()
        if not pivot > _LEAST_PIVOT:
            raise ValueError(_OUT_OF_RANGE)
        column /= pivot
        whole[state + 1 :, state + 1 :] -= column * row
    block[:] = whole[:, :-1]
    block[-1, -1] = -whole[-1, -1]


def _log_sum(logs: np.ndarray) -> float:
    if (top := logs.max()) == -np.inf:
        raise ValueError(_OUT_OF_RANGE)
    return top + np.log(np.exp(logs - top).sum())
