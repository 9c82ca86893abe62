"""A grid of spins at one bit each.

The sites are split by the parity of each coordinate into sublattices, half of which make up each
colour of the checkerboard. A sublattice is cut into up to 32 blocks, and a word holds the same site
of every block. A word's neighbours are then whole words, and bits move only at a block's edge.
"""

import dataclasses
import functools
import itertools
import math
import operator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmc.core.arrays import Array
from jaxmc.lattice.grid import Grid

Parity = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Packing:
    """The layout of one bipartite grid. The words of a colour are `[sublattice, *extent]`, flat.

    Attributes:
        sides: The grid's sides.
        periodic: Which of them wrap around. The others are padded with bits that stay clear.
        blocks: Along each axis, the number of blocks.
    """

    sides: tuple[int, ...]
    periodic: tuple[bool, ...]
    blocks: tuple[int, ...]

    @classmethod
    def of(cls, grid: Grid) -> "Packing":
        """The layout with the fewest words, and among those the longest rows."""
        return _densest(grid.sides, grid.periodic)

    @property
    def grid(self) -> Grid:
        return Grid(self.sides, self.periodic)

    @property
    def extent(self) -> tuple[int, ...]:
        """The shape of a block."""
        return tuple(-(-side // (2 * n)) for side, n in zip(self.sides, self.blocks, strict=True))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the words of one colour, before they are flattened."""
        return (2 ** (len(self.sides) - 1), *self.extent)

    @property
    def size(self) -> int:
        """The number of words of one colour."""
        return math.prod(self.shape)

    def pack(self, flags: Array) -> tuple[Array, Array]:
        """The words of both colours, from one bool for each site."""
        padding = [(0, n - side) for n, side in zip(self._padded, self.sides, strict=True)]
        cut = jnp.pad(flags, padding).reshape(self._cut)
        words = (cut.astype(jnp.uint32) << self._places()).sum(self._block_axes, jnp.uint32)
        black, white = (
            jnp.stack([words[tuple(slice(p, None, 2) for p in parity)] for parity in parities])
            for parities in map(self._parities, range(2))
        )
        return black.ravel(), white.ravel()

    def unpack(self, words: tuple[Array, Array]) -> Array:
        """The inverse of `pack`. Leading axes are kept."""
        axes, batch = len(self.sides), words[0].shape[:-1]
        parts = {
            parity: lax.index_in_dim(
                words[colour].reshape(batch + self.shape), i, len(batch), False
            )
            for colour in range(2)
            for i, parity in enumerate(self._parities(colour))
        }

        def woven(parity: Parity) -> Array:
            if len(parity) == axes:
                return parts[parity]
            axis = len(parity) - axes
            both = jnp.stack([woven((*parity, 0)), woven((*parity, 1))], axis)
            return lax.collapse(both, both.ndim + axis - 1, both.ndim + axis + 1)

        cut = jnp.expand_dims(woven(()), [axis - 2 * axes for axis in self._block_axes])
        flags = ((cut >> self._places()) & 1).astype(bool).reshape(*batch, *self._padded)
        return flags[(..., *map(slice, self.sides))]

    def neighbours(self, colour: int, others: Array) -> list[Array]:
        """The neighbours of this colour among the other's words: ahead, then behind, by axis.

        Like the masks below, they have the shape `shape`.
        """
        others = others.reshape(self.shape)
        numbers = {parity: i for i, parity in enumerate(self._parities(1 - colour))}

        def neighbour(parity: Parity, axis: int, step: int) -> Array:
            words = others[numbers[(*parity[:axis], 1 - parity[axis], *parity[axis + 1 :])]]
            return words if parity[axis] == (step < 0) else self._shifted(words, axis, step)

        return [
            jnp.stack([neighbour(parity, axis, step) for parity in self._parities(colour)])
            for axis, step in self.directions
        ]

    @property
    def directions(self) -> list[tuple[int, int]]:
        """The axis and the step of each of `neighbours`."""
        return list(itertools.product(range(len(self.sides)), (1, -1)))

    def present(self, colour: int) -> Array | None:
        """The bits of this colour that are sites, or `None` if all are."""
        if 2 * 32 * self.size == math.prod(self.sides):
            return None
        masks = (self._within(colour, axis, 0) for axis in range(len(self.sides)))
        return functools.reduce(operator.and_, masks)

    def missing(self, colour: int) -> dict[int, Array]:
        """By direction, the sites that have no neighbour there. Periodic ones are left out."""
        return {
            i: ~self._within(colour, axis, step)
            for i, (axis, step) in enumerate(self.directions)
            if not self.periodic[axis]
        }

    @property
    def _padded(self) -> tuple[int, ...]:
        return tuple(2 * n * length for n, length in zip(self.blocks, self.extent, strict=True))

    @property
    def _cut(self) -> tuple[int, ...]:
        """Each padded side as a number of blocks and a length."""
        pairs = zip(self.blocks, self.extent, strict=True)
        return tuple(size for n, length in pairs for size in (n, 2 * length))

    @property
    def _block_axes(self) -> tuple[int, ...]:
        return tuple(range(0, 2 * len(self.sides), 2))

    def _places(self) -> Array:
        """Each block's bit, to broadcast against `_cut`."""
        places = lax.iota(jnp.uint32, math.prod(self.blocks))
        return places.reshape([size for n in self.blocks for size in (n, 1)])

    def _parities(self, colour: int) -> list[Parity]:
        parities = itertools.product(range(2), repeat=len(self.sides))
        return [parity for parity in parities if sum(parity) % 2 == colour]

    def _bits(self, axis: int, start: int, stop: int) -> np.uint32:
        """The mask of the blocks from `start` to `stop` along an axis."""
        numbers = np.indices(self.blocks)[axis].ravel()
        return np.uint32(sum(1 << bit for bit, n in enumerate(numbers) if start <= n < stop))

    def _shifted(self, words: Array, axis: int, step: int) -> Array:
        """The words one step along an axis. Past a block's edge they come from the next block."""
        blocks, stride = self.blocks[axis], math.prod(self.blocks[axis + 1 :])
        forward, back = (operator.rshift, operator.lshift)[::step]
        edge, inner = jnp.split(words, [1 if step > 0 else self.extent[axis] - 1], axis)[::step]
        last = self._bits(axis, blocks - 1, blocks) if step > 0 else self._bits(axis, 0, 1)
        turned = jnp.zeros_like(edge)
        if blocks > 1:
            turned = forward(edge, stride) & (self._bits(axis, 0, blocks) ^ last)
        if self.periodic[axis]:
            turned |= back(edge, stride * (blocks - 1)) & last
        return jnp.concatenate([inner, turned][::step], axis)

    def _within(self, colour: int, axis: int, step: int) -> Array:
        """The bits whose coordinate along this axis, plus `step`, is inside the grid."""
        length = 2 * self.extent[axis]
        index = lax.broadcasted_iota(jnp.int32, self.shape, axis + 1)
        parities: Any = np.array(self._parities(colour), np.int32)[:, axis]
        offset = 2 * index + parities.reshape(-1, *[1] * len(self.sides)) + step
        whole, rest = divmod(self.sides[axis], length)
        # The side ends `rest` sites into block `whole`, and an offset may reach one block further.
        most, middle, fewest = (self._bits(axis, 0, whole + more) for more in (1, 0, -1))
        mask = jnp.where(offset < rest, most, jnp.where(offset < rest + length, middle, fewest))
        return jnp.where(offset < 0, mask & ~self._bits(axis, 0, 1), mask)


@functools.cache
def _densest(sides: tuple[int, ...], periodic: tuple[bool, ...]) -> Packing:
    choices = (
        [n for n in range(1, min(32, -(-side // 2)) + 1) if not wraps or side // 2 % n == 0]
        for side, wraps in zip(sides, periodic, strict=True)
    )
    layouts = (
        Packing(sides, periodic, blocks)
        for blocks in itertools.product(*choices)
        if math.prod(blocks) <= 32
    )
    return min(layouts, key=lambda layout: (math.prod(layout.extent), layout.extent, layout.blocks))
