"""The closed tours of some cities, as a target."""

import math
from dataclasses import KW_ONLY
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np

from jaxmc.core.arrays import AnyArray, Array, PyTree, is_traced, namespace
from jaxmc.core.checks import require
from jaxmc.core.errors import SamplingError
from jaxmc.core.target import Target

MAX_CITIES = 5000


class Salesman(Target):
    """Tours with the weight `exp(-length / temperature)`.

    A position is the cities' numbers in the order of their visits, starting with city 0.

    Args:
        coordinates: `[city, axis]`, for Euclidean distances.
        distances: In their place, a symmetric `[city, city]` matrix. Its diagonal is ignored.
        temperature: In the units of the distances.
    """

    function: ClassVar[None] = None  # type: ignore[misc]
    args: ClassVar[tuple[()]] = ()  # type: ignore[misc]
    constraints: ClassVar[None] = None  # type: ignore[misc]
    _: KW_ONLY
    distances: Any
    beta: Any

    def __init__(
        self, coordinates: Any = None, *, distances: Any = None, temperature: Any = 1.0
    ) -> None:
        matrix = distance_matrix(coordinates, distances)
        wanted = "one positive number"
        require("temperature", temperature, wanted, lambda x: x.ndim == 0 and x > 0)
        vars(self).update(distances=matrix.astype(jnp.result_type(float)), beta=1 / temperature)

    @property
    def size(self) -> int:
        """The number of cities."""
        return len(self.distances)

    @property
    def log_count(self) -> float:
        """The log of the number of tours. The two directions of one count apart."""
        return math.lgamma(self.size)

    def length(self, tour: AnyArray) -> AnyArray:
        """The length of a tour. Leading axes are kept."""
        return tour_length(self.distances, tour)

    def scaled(self, factor: Any) -> Self:
        """The model whose log density is `factor` times this one's."""
        return self.replace(beta=factor * self.beta)

    def log_density_of(self, state: Any) -> Array:
        """The log density at a state that a `scaled` copy may have made."""
        return self(state.position) if state.terms is None else self.log_weight(state.terms)

    def log_weight(self, length: Array) -> Array:
        """The log density of a tour of this length."""
        return jnp.where(length == jnp.inf, -jnp.inf, -self.beta * length).astype(length.dtype)

    def with_terms(self, position: PyTree) -> tuple[Array, Array]:
        """The log density and the length, which is infinite for what is not a tour."""
        tour = jnp.asarray(self._shaped(position))
        length = jnp.where(_is_tour(tour), self.length(tour), jnp.inf)
        return self.log_weight(length), length

    def __call__(self, position: PyTree) -> Array:
        return self.with_terms(position)[0]

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed. Code for any target may pass on its empty `args`."""
        if changes.pop("args", ()) or changes.pop("constraints", None) is not None:
            raise ValueError("Salesman takes neither args nor constraints.")
        return super().replace(**changes)

    def default_kernel(self) -> Any:
        from jaxmc.tours.two_opt import TwoOpt  # which imports this module

        return TwoOpt()

    def digest(self, position: Array) -> dict[str, Array]:
        """What `sample` judges a run of tours by."""
        return {"length": self.length(position)}

    def conform(self, position: PyTree) -> Array:
        """A start as an array. Raises `SamplingError` if it is not a tour."""
        tour = self._shaped(position)
        if not is_traced(tour) and not _is_tour(tour):
            raise SamplingError(
                f"A tour starts with city 0, and holds each of 0 to {self.size - 1} once; got "
                f"{np.array2string(tour, threshold=20)}."
            )
        return tour.astype(np.int32)

    def _shaped(self, position: Any) -> AnyArray:
        tour = namespace(position).asarray(position)
        if tour.shape != (self.size,) or tour.dtype.kind not in "iu":
            raise SamplingError(
                f"A tour is an array of {self.size} integers; got {tour.dtype} of shape "
                f"{tour.shape}."
            )
        return tour


def distance_matrix(coordinates: Any, distances: Any) -> AnyArray:
    """The checked matrix from either of a user's arguments, in float64 unless it is traced."""
    if (coordinates is None) == (distances is None):
        raise ValueError("Give either coordinates or distances=, and not both.")
    name, given = ("coordinates", coordinates) if distances is None else ("distances", distances)
    xp = namespace(given)
    given = xp.asarray(given)
    if given.dtype.kind not in "iuf" or given.ndim != 2 or not given.size:
        raise ValueError(
            f"{name} must be a table of numbers with a row for each city; got {given.dtype} of "
            f"shape {given.shape}."
        )
    if len(given) > MAX_CITIES:
        raise ValueError(f"The limit is {MAX_CITIES:,} cities; got {len(given):,}.")
    if distances is not None and given.shape[0] != given.shape[1]:
        raise ValueError(f"distances must be square; got shape {given.shape}.")
    given = given.astype(float)
    if distances is not None:
        given = xp.where(np.eye(len(given), dtype=bool), 0, given)
    if xp is np:
        _require_usable(name, given)
    if distances is not None:
        return (given + given.T) / 2
    return xp.sqrt(sum((axis[:, None] - axis) ** 2 for axis in given.T))


def tour_length(distances: AnyArray, tour: AnyArray) -> AnyArray:
    """The length of a closed tour. Leading axes are kept."""
    xp = namespace(distances, tour)
    return xp.asarray(distances)[tour, xp.roll(xp.asarray(tour), -1, -1)].sum(-1)


def spacing(distances: AnyArray) -> AnyArray:
    """The mean distance from a city to the nearest one elsewhere, or 1 if all are in one place."""
    xp = namespace(distances)
    gaps = xp.where(distances > 0, distances, xp.inf).min(1)
    return xp.where(gaps < xp.inf, gaps, 1).mean()


def as_salesman(target: Any, kernel: Any) -> Salesman:
    """The target of a kernel that works from the distances."""
    if not isinstance(target, Salesman):
        raise SamplingError(
            f"{type(kernel).__name__} works from the distances and never calls the log density, so "
            "its target must be a jaxmc.tours.Salesman itself. For another cost of a tour, use "
            "MetropolisHastings(jaxmc.tours.reverse_segment)."
        )
    return target


def _is_tour(tour: AnyArray) -> Any:
    return (tour[0] == 0) & (namespace(tour).sort(tour) == np.arange(len(tour))).all()


def _require_usable(name: str, table: np.ndarray) -> None:
    for row, column in np.argwhere(~(abs(table) < 1e30))[:1]:
        raise ValueError(
            f"{name} must be finite and under 1e30; row {row}, column {column} is "
            f"{table[row, column]}."
        )
    if name == "coordinates":
        if table.shape[0] == table.shape[1] > 3 and (table == table.T).all():
            raise ValueError("coordinates is a symmetric matrix. Pass it as distances=.")
        return
    for a, b in np.argwhere(table < 0)[:1]:
        raise ValueError(f"distances must not be negative; from {a} to {b} it is {table[a, b]}.")
    for a, b in np.argwhere(abs(table - table.T) > 1e-5 * table)[:1]:
        raise ValueError(
            f"distances must be symmetric, because moves reverse parts of a tour; from {a} to {b} "
            f"it is {table[a, b]}, and back {table[b, a]}."
        )
