"""How fast a chain forgets its start, in total variation: half the sum of absolute differences."""

from typing import Any

import numpy as np

from jaxmc.core.checks import count
from jaxmc.markov.equilibrium import law_on
from jaxmc.markov.graph import only_closed_class
from jaxmc.markov.inputs import as_law, as_matrix, require_size

_MAX_STEPS = 1_000_000
# Multiplications, about a minute's worth. A few rows cost as much as this many: memory limits them.
_MAX_WORK, _LEAST_ROWS = 1e12, 16
# `mixing_time` keeps a matrix for each doubling: at most 2 GB.
_MAX_DOUBLINGS, _MAX_MIXING_STATES = 62, 2048
_LEAST_DISTANCE, _ROUNDING = 1e-12, 1e-15
# Smaller probabilities change no result, and their subnormal products are very slow.
_NEGLIGIBLE = 1e-150


def total_variation(P: Any, steps: int, start: Any = None) -> np.ndarray:
    """The distance to the stationary law after 0, 1, ..., `steps` steps.

    Args:
        P: A transition matrix with one closed class.
        steps: The last step of the curve.
        start: A state's index, or a law. `None` takes the worst start at each step.
    """
    P, steps = as_matrix(P), count("steps", steps, 0, _MAX_STEPS)
    laws = _starts(start, len(P))
    _require_time(steps * max(len(laws), _LEAST_ROWS) * P.size, "Take fewer steps, or one start.")
    limit = law_on(P, only_closed_class(P).states)
    curve = [_distance(laws, limit)]
    for _ in range(steps):
        laws = _product(laws, P)
        curve.append(_distance(laws, limit))
    return np.array(curve)


def mixing_time(P: Any, distance: float = 0.25, start: Any = None) -> int:
    """The first step at which `total_variation` is at most `distance`.

    It squares the matrix, so the cost grows with the log of the answer.

    Raises:
        ValueError: The chain is periodic, has several closed classes, or needs over 2**62 steps.
    """
    P = as_matrix(P)
    require_size(len(P), _MAX_MIXING_STATES, "mixing_time")
    if not _LEAST_DISTANCE <= distance < 1:
        raise ValueError(f"distance must be from {_LEAST_DISTANCE} to under 1; got {distance!r}.")
    laws, closed = _starts(start, len(P)), only_closed_class(P)
    if closed.period > 1:
        raise ValueError(
            f"The chain has period {closed.period}, so it never mixes. Its mixture with the "
            "identity does."
        )
    limit = law_on(P, closed.states)

    def is_far(laws: np.ndarray) -> bool:
        return _distance(laws, limit) > distance + _ROUNDING

    if not is_far(laws):
        return 0
    powers = [P]
    while is_far(powers[-1] if start is None else laws @ powers[-1]):
        if len(powers) > _MAX_DOUBLINGS:
            raise ValueError(f"The chain has not mixed after 2**{_MAX_DOUBLINGS} steps.")
        powers.append(_product(powers[-1], powers[-1]))
    # The distance never rises, so the last step that is too far is found bit by bit.
    steps = 0
    for bit in reversed(range(len(powers) - 1)):
        if is_far(later := _product(laws, powers[bit])):
            laws, steps = later, steps + 2**bit
    return steps + 1


def doeblin(P: Any, steps: int = 1) -> float:
    """The largest `beta` for which all rows of the `steps`-step matrix exceed `beta` times one law.

    If it is positive, the distance after `t` steps is at most `(1 - beta) ** (t // steps)`.
    """
    P, steps = as_matrix(P), count("steps", steps, 1, _MAX_STEPS)
    products = steps.bit_length() + steps.bit_count() - 2
    _require_time(products * len(P) ** 3, "Take fewer steps.")
    power = np.linalg.matrix_power(P, steps)
    return min(float((power / power.sum(1, keepdims=True)).min(0).sum()), 1.0)


def _starts(start: Any, size: int) -> np.ndarray:
    if start is None:
        return np.eye(size)
    if np.ndim(start) == 0:
        return np.eye(1, size, count("start", start, 0, size - 1))
    return as_law(start, "start", size)[None]


def _product(laws: np.ndarray, P: np.ndarray) -> np.ndarray:
    laws = laws @ P
    laws[laws < _NEGLIGIBLE] = 0
    laws /= laws.sum(1, keepdims=True)  # or rounding would double with every squaring
    return laws


def _distance(laws: np.ndarray, limit: np.ndarray) -> float:
    return min(abs(laws - limit).sum(1).max() / 2, 1.0)


def _require_time(work: float, advice: str) -> None:
    if work > _MAX_WORK:
        raise ValueError(
            f"This takes {work:.1e} multiplications, and the limit is {_MAX_WORK:.0e}. {advice}"
        )
