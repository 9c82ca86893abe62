"""Checks of arguments and settings, whose errors name them."""

import contextlib
import operator
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from jaxmc.core.arrays import is_traced


def count(name: str, value: Any, least: int = 1, most: int = 2**30) -> int:
    """An argument that must be a plain integer. By default it can index an int32 array."""
    with contextlib.suppress(TypeError):
        if not isinstance(value, bool) and least <= operator.index(value) <= most:
            return operator.index(value)
    raise ValueError(f"{name} must be an integer from {least} to {most:,}; got {value!r}.")


def require(name: str, value: Any, wanted: str, test: Callable[[np.ndarray], Any]) -> None:
    """Raise unless a setting passes its test. Settings that are open or traced are let through."""
    if value is None or is_traced(value):
        return
    array = np.asarray(value)
    if array.dtype.kind not in "iuf" or not np.all(test(array)):
        raise ValueError(f"{name} must be {wanted}; got {value!r}.")


def is_count(value: np.ndarray) -> Any:
    """The test for a setting that is a positive integer."""
    return value.dtype.kind != "f" and value >= 1


def require_choice(name: str, value: Any, choices: Collection[str]) -> None:
    """Raise unless a setting is one of these words."""
    if not (isinstance(value, str) and value in choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")


def require_functions(**functions: Any) -> None:
    """Raise unless each is callable."""
    for name, function in functions.items():
        if not callable(function):
            raise ValueError(f"{name} must be a function; got {function!r:.80}.")
