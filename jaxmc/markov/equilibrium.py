"""The stationary law, and the chain's behaviour once it is there."""

from typing import Any

import numpy as np

from jaxmc.markov.elimination import log_stationary, solve_poisson
from jaxmc.markov.graph import classes_of, only_closed_class, within
from jaxmc.markov.inputs import as_matrix, as_vector, as_weights, matrix_and_tolerance, tolerance_of


def stationary(P: Any) -> np.ndarray:
    """The law that `P` leaves unchanged. It is zero on transient states.

    Small probabilities are as accurate as large ones, even if the chain is nearly reducible
    (Grassmann, Taksar and Heyman, 1985). The cost is the cube of the number of states.

    Raises:
        ValueError: The chain has several closed classes, and so many such laws.
    """
    P = as_matrix(P)
    return law_on(P, only_closed_class(P).states)


def law_on(P: np.ndarray, states: np.ndarray) -> np.ndarray:
    """The stationary law that lives on one closed class."""
    law = np.zeros(len(P))
    law[states] = np.exp(log_stationary(within(P, states)))
    return law / law.sum()


def is_reversible(P: Any, law: Any = None, *, tolerance: float | None = None) -> bool:
    """Whether `law[i] * P[i, j]` equals `law[j] * P[j, i]` for all pairs of states.

    Args:
        P: A transition matrix.
        law: Probabilities up to a constant. `None` asks it of every stationary law.
        tolerance: The relative difference to allow. `None` is 1e-9, or 1e-5 for float32 numbers.
    """
    P, rounding = matrix_and_tolerance(P)
    if tolerance is not None and not 0 <= tolerance < np.inf:
        raise ValueError(f"tolerance must be a non-negative number; got {tolerance!r}.")
    if law is None:
        blocks = (within(P, group.states) for group in classes_of(P) if group.recurrent)
        return all(
            can_balance(block, rounding if tolerance is None else tolerance) for block in blocks
        )
    with np.errstate(divide="ignore"):
        log_law = np.log(as_weights(law, "law", len(P)))
    return _balances(
        P, log_law, max(rounding, tolerance_of(law)) if tolerance is None else tolerance
    )


def can_balance(block: np.ndarray, tolerance: float) -> bool:
    """Whether some positive law is in detailed balance with the moves within one class."""
    if (block == block.T).all():
        return True
    two_way = ((block > 0) == (block.T > 0)).all()
    return bool(two_way) and _balances(block, log_stationary(block), tolerance)


def _balances(P: np.ndarray, log_law: np.ndarray, tolerance: float) -> bool:
    # Relative differences, so that rare states count as much as common ones.
    with np.errstate(divide="ignore", invalid="ignore"):
        log_flow = log_law[:, None] + np.log(P)
        return not (abs(log_flow - log_flow.T) > tolerance).any()


def asymptotic_variance(P: Any, values: Any) -> float:
    """The limit of `n` times the variance of the mean of `values[state]` over `n` steps.

    Args:
        P: A transition matrix with one closed class.
        values: A number for each state.
    """
    P = as_matrix(P)
    values, states = as_vector(values, "values", len(P)), only_closed_class(P).states
    law, P, values = law_on(P, states)[states], within(P, states), values[states]
    values = values - values[law.argmax()]  # a large offset would round the mean
    centred = values - law @ values
    return max(float(law @ (centred * (2 * solve_poisson(P, law, centred) - centred))), 0.0)
