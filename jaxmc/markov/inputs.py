"""Checking matrices and laws, and bringing them to float64."""

import contextlib
from typing import Any

import numpy as np

from jaxmc.core.arrays import is_traced

# A matrix then takes 200 MB, and a function holds several.
MAX_STATES = 5000
# How far from one a sum may be, and how far below zero a remainder such as `1 - sum` may round.
_TOLERANCE = {np.float32: 1e-5, np.float64: 1e-9}
_NEGATIVE_ROUNDINGS = 8


def require_size(states: int, limit: int = MAX_STATES, what: str = "Exact analysis") -> None:
    if states > limit:
        raise ValueError(
            f"{what} takes at most {limit:,} states; got {states:,}. Lump states together, or "
            "run the chain with jaxmc.sample."
        )


def as_finite(values: Any, name: str) -> np.ndarray:
    """A float64 copy of finite real numbers."""
    try:
        if np.iscomplexobj(values):
            raise TypeError("it is complex")
        array = np.array(values.toarray() if hasattr(values, "toarray") else values, np.float64)
    except (TypeError, ValueError) as error:
        if is_traced(values):
            raise TypeError(f"{name} is traced; call jaxmc.markov outside jit and vmap.") from None
        raise ValueError(f"{name} must be a rectangular array of real numbers: {error}") from None
    if not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite; {_first(name, array, ~np.isfinite(array))}.")
    return array


def as_matrix(P: Any, name: str = "P") -> np.ndarray:
    """A transition matrix whose rows sum to one in float64."""
    return matrix_and_tolerance(P, name)[0]


def matrix_and_tolerance(P: Any, name: str = "P") -> tuple[np.ndarray, float]:
    """`as_matrix`, and the relative error to allow for in what was given."""
    with contextlib.suppress(TypeError):  # before anything is copied
        require_size(max(P.shape, default=0) if hasattr(P, "shape") else len(P))
    P = as_finite(P, name)
    if P.ndim != 2 or P.shape[0] != P.shape[1] or not P.size:
        raise ValueError(f"{name} must be a square matrix; got shape {P.shape}.")
    precision = _precision(P)
    tolerance = _TOLERANCE[precision]
    if (negative := -_NEGATIVE_ROUNDINGS * np.finfo(precision).eps > P).any():
        raise ValueError(
            f"{name} is not stochastic: {_first(name, P, negative)}, a negative number."
        )
    sums = np.maximum(P, 0, out=P).sum(1)
    if abs(sums - 1).max() > tolerance:
        row, transposed = abs(sums - 1).argmax(), abs(P.sum(0) - 1).max() <= tolerance
        raise ValueError(
            f"{name} is not stochastic: row {row} sums to {sums[row]:.12g}, not 1."
            + (" Its columns do sum to 1, so pass its transpose." if transposed else "")
        )
    P /= sums[:, None]
    return P, tolerance


def as_weights(weights: Any, name: str, size: int | None = None) -> np.ndarray:
    """Probabilities known up to a constant, normalised. With `size`, as a vector that long."""
    weights = _non_negative(weights, name, size)
    if not weights.any():
        raise ValueError(f"{name} has no mass: it needs a positive entry.")
    weights /= weights.max()
    return weights / weights.sum()


def as_law(law: Any, name: str, size: int) -> np.ndarray:
    """A vector of probabilities that must already sum to one."""
    law = _non_negative(law, name, size)
    if abs(law.sum() - 1) > _TOLERANCE[_precision(law)]:
        raise ValueError(f"{name} must sum to 1; the sum is {law.sum():.12g}.")
    return law / law.sum()


def tolerance_of(values: Any) -> float:
    """The relative error to allow for in these numbers."""
    return _TOLERANCE[_precision(np.asarray(values, np.float64))]


def as_vector(values: Any, name: str, size: int) -> np.ndarray:
    """One finite number for each of `size` things. A table of them is read in row-major order."""
    values = as_finite(values, name)
    if values.size != size:
        raise ValueError(f"{name} must have {size} entries; got shape {values.shape}.")
    return values.ravel()


def _non_negative(values: Any, name: str, size: int | None) -> np.ndarray:
    values = as_finite(values, name) if size is None else as_vector(values, name, size)
    if (values < 0).any():
        raise ValueError(
            f"{name} must be probabilities, not their logs; {_first(name, values, values < 0)}."
        )
    return values


def _precision(values: np.ndarray) -> Any:
    # Judged by the values, because float32 numbers often arrive as lists or cast to float64.
    with np.errstate(over="ignore"):
        return np.float32 if (values.astype(np.float32) == values).all() else np.float64


def _first(name: str, values: np.ndarray, where: np.ndarray) -> str:
    index = np.unravel_index(where.argmax(), where.shape)
    return f"{name}[{', '.join(map(str, index))}] is {values[index]:.6g}"
