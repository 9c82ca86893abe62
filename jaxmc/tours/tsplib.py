"""Reading the symmetric problems of TSPLIB (Reinelt, 1991)."""

import os
import pathlib
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from jaxmc.tours.model import MAX_CITIES, distance_matrix


class Instance(NamedTuple):
    """A problem from a file. Cities are numbered from 0.

    Attributes:
        distances: `[city, city]`, rounded as the format prescribes.
        coordinates: `[city, axis]` for plots, or `None` if the file has none.
    """

    name: str
    distances: np.ndarray
    coordinates: np.ndarray | None


def _great_circles(points: np.ndarray) -> np.ndarray:
    degrees = np.trunc(points)  # the decimals are minutes
    latitude, longitude = (3.141592 * (degrees + 5 * (points - degrees) / 3) / 180).T
    across, apart = (np.cos(x[:, None] - x) for x in (longitude, latitude))
    cosine = ((1 + across) * apart - (1 - across) * np.cos(latitude[:, None] + latitude)) / 2
    return np.floor(6378.388 * np.arccos(cosine.clip(-1, 1)) + 1)


def _rounded(metric: str) -> Callable[[np.ndarray], np.ndarray]:
    return lambda points: np.floor(cdist(points, points, metric) + 0.5)


_METRICS = {
    "ATT": lambda points: np.ceil(np.sqrt(cdist(points, points, "sqeuclidean") / 10)),
    "CEIL_2D": lambda points: np.ceil(cdist(points, points)),
    "GEO": _great_circles,
    **{
        f"{kind}_{axes}D": _rounded(metric)
        for kind, metric in (("EUC", "euclidean"), ("MAN", "cityblock"), ("MAX", "chebyshev"))
        for axes in (2, 3)
    },
}
# Which entries each format lists, row by row. One triangle by columns is the other by rows.
_LAYOUTS: dict[str, Any] = {
    "FULL_MATRIX": lambda row, column: row + column >= 0,
    "UPPER_ROW": np.less,
    "LOWER_COL": np.less,
    "LOWER_ROW": np.greater,
    "UPPER_COL": np.greater,
    "UPPER_DIAG_ROW": np.less_equal,
    "LOWER_DIAG_COL": np.less_equal,
    "LOWER_DIAG_ROW": np.greater_equal,
    "UPPER_DIAG_COL": np.greater_equal,
}
_SECTIONS = ("NODE_COORD_SECTION", "EDGE_WEIGHT_SECTION", "DISPLAY_DATA_SECTION")


def read_tsplib(path: str | os.PathLike[str]) -> Instance:
    """The problem in a `.tsp` file. Raises `ValueError`, with the cause, for any other file."""
    path = pathlib.Path(path)
    try:
        header, sections = _parsed(path.read_text("utf-8-sig", errors="replace"))
        return Instance(header.get("NAME", path.stem), *_geometry(header, sections))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _parsed(text: str) -> tuple[dict[str, str], dict[str, list[float]]]:
    header: dict[str, str] = {}
    sections: dict[str, list[float]] = {}
    numbers = None
    for i, line in enumerate(map(str.strip, text.splitlines()), 1):
        keyword, colon, value = (part.strip() for part in line.partition(":"))
        keyword = keyword.upper()
        if keyword in sections or (keyword in header and keyword != "COMMENT"):
            raise ValueError(f"line {i} gives {keyword} a second time.")
        if keyword in _SECTIONS:
            numbers = sections[keyword] = []
        elif keyword.endswith("_SECTION"):
            raise ValueError(f"line {i}: {keyword} is not supported.")
        elif colon and re.fullmatch("[A-Z_]+", keyword):
            header[keyword] = value
        elif line and keyword != "EOF":
            if numbers is None:
                raise ValueError(f"line {i} must be 'KEYWORD : value'; got {line!r:.60}.")
            try:
                numbers.extend(map(float, line.split()))
            except ValueError:
                raise ValueError(
                    f"line {i} must be numbers like 1234.5 with spaces between; got {line!r:.60}."
                ) from None
    return header, sections


def _geometry(
    header: dict[str, str], sections: dict[str, list[float]]
) -> tuple[np.ndarray, np.ndarray | None]:
    def choice(keyword: str, *known: str) -> str:
        value = header.get(keyword, "").upper().split(maxsplit=1)[:1]  # a remark may follow
        if not value or value[0] not in known:
            got = repr(header[keyword]) if keyword in header else "none"
            raise ValueError(f"{keyword} must be one of {', '.join(known)}; got {got}.")
        return value[0]

    def numbers(section: str, wanted: int) -> np.ndarray:
        if (got := len(sections.get(section, ()))) != wanted:
            raise ValueError(f"{section} must hold {wanted} numbers for {size} cities; got {got}.")
        return np.array(sections[section])

    def points(section: str, axes: int) -> np.ndarray:
        table = numbers(section, size * (1 + axes)).reshape(size, -1)
        table = table[table[:, 0].argsort()]
        if (table[:, 0] != np.arange(1, size + 1)).any() or not np.isfinite(table).all():
            raise ValueError(f"{section} must give each city from 1 to {size} one finite point.")
        return table[:, 1:]

    if "TYPE" in header:
        choice("TYPE", "TSP")
    dimension = header.get("DIMENSION", "")
    if not (dimension.isdecimal() and 1 < (size := int(dimension)) <= MAX_CITIES):
        raise ValueError(f"DIMENSION must be from 2 to {MAX_CITIES}; got {dimension!r}.")
    if (kind := choice("EDGE_WEIGHT_TYPE", "EXPLICIT", *_METRICS)) != "EXPLICIT":
        coordinates = points("NODE_COORD_SECTION", 3 if kind.endswith("3D") else 2)
        return distance_matrix(None, _METRICS[kind](coordinates)), coordinates

    is_listed = _LAYOUTS[choice("EDGE_WEIGHT_FORMAT", *_LAYOUTS)](*np.ogrid[:size, :size])
    matrix = np.zeros((size, size))
    matrix[is_listed] = numbers("EDGE_WEIGHT_SECTION", is_listed.sum())
    shown = points("DISPLAY_DATA_SECTION", 2) if "DISPLAY_DATA_SECTION" in sections else None
    return distance_matrix(None, np.where(is_listed, matrix, matrix.T)), shown
