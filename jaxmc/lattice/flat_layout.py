"""The tables behind `BiasedSweep`: sites in order of colour, and the levels of an integer sum."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import numpy as np

from jaxmc.core.arrays import is_traced
from jaxmc.lattice.geometry import Geometry
from jaxmc.lattice.graph import Graph
from jaxmc.lattice.grid import Grid

# Every site is padded to the most bonds that any has, and each colour is compiled by itself.
_MAX_DEGREE = 8


class Colour(NamedTuple):
    """Sites that share no bond.

    Attributes:
        sites: Their numbers in the model.
        neighbours: `[degree, site]`, places among the sites of all other colours, in order.
        bonds: `[degree, site]`, flat indices into the couplings, or -1 for no bond.
    """

    sites: np.ndarray
    neighbours: np.ndarray
    bonds: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    """A geometry, colour by colour."""

    colours: tuple[Colour, ...]

    @property
    def order(self) -> np.ndarray:
        return np.concatenate([colour.sites for colour in self.colours])


class Levels(NamedTuple):
    """The values that an integer sum can take: from `low` to `high`, and `unit` apart.

    Attributes:
        counts_bonds: Whether it is the bond sum, and not the sum of the spins.
        reach: The most units by which one site can change it.
        is_mirrored: Whether flipping one colour negates it.
    """

    counts_bonds: bool
    low: int
    high: int
    unit: int
    reach: int
    is_mirrored: bool

    @classmethod
    def of_bonds(cls, layout: Layout, is_spins: bool) -> "Levels":
        degrees = np.concatenate([(colour.bonds >= 0).sum(0) for colour in layout.colours])
        bonds, most = int(degrees.sum()) // 2, int(degrees.max())
        if not is_spins:
            return cls(True, 0, bonds, 1, most, False)
        unit = 2 if (degrees % 2).any() else 4
        return cls(True, -bonds, bonds, unit, 2 * most // unit, len(layout.colours) == 2)

    @classmethod
    def of_spins(cls, layout: Layout) -> "Levels":
        return cls(False, -len(layout.order), len(layout.order), 2, 1, False)

    @property
    def size(self) -> int:
        return (self.high - self.low) // self.unit + 1


def layout_of(geometry: Geometry) -> Layout | None:
    """The layout, or `None` if the geometry is traced or has too many bonds at a site."""
    if isinstance(geometry, Grid):
        return _of_grid(geometry) if geometry.num_bonds else None
    if isinstance(geometry, Graph) and not is_traced(geometry):
        return _of_graph(geometry, np.arange(len(geometry.edges)))
    return None


@functools.lru_cache(maxsize=8)
def _of_grid(grid: Grid) -> Layout | None:
    sites = np.arange(grid.size, dtype=np.int32).reshape(grid.shape)
    with jax.ensure_compile_time_eval():
        ends, exists = jax.device_get(jax.jit(lambda x: (grid.ends(x), grid.exists()))(sites))
    bonds = np.flatnonzero(np.broadcast_to(exists, grid.bond_shape))
    return _of_graph(Graph(np.stack([x.ravel()[bonds] for x in ends], 1), grid.size), bonds)


def _of_graph(graph: Graph, bond_numbers: np.ndarray) -> Layout | None:
    if graph.most_arcs > _MAX_DEGREE:
        return None
    colours, (sites, others, bonds), first = jax.device_get(
        (graph.colours, graph.arcs, graph.first_arcs)
    )
    neighbours = np.zeros((graph.most_arcs, graph.size), np.int32)
    numbers, turn = np.full_like(neighbours, -1), np.arange(len(sites)) - first[sites]
    neighbours[turn, sites], numbers[turn, sites] = others, bond_numbers[bonds]
    order = np.argsort(colours, kind="stable").astype(np.int32)

    def of_colour(colour: int) -> Colour:
        own, rest = order[colours[order] == colour], order[colours[order] != colour]
        places = np.zeros(graph.size, np.int32)
        places[rest] = np.arange(len(rest))
        return Colour(own, places[neighbours[:, own]], numbers[:, own])

    return Layout(tuple(map(of_colour, range(colours.max() + 1))))
