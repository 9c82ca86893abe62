"""A target as a density of one block, with the rest of the position held fixed."""

import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.core.arrays import Array, PyTree, namespace
from jaxmc.core.block import Block, BlockKey, Piece
from jaxmc.core.errors import SamplingError
from jaxmc.core.space import Constraint, Shape
from jaxmc.core.target import Point, Target, Unconstrained


class Conditioned(Target):
    """Its values are those of the joint density, so a point's stays valid from block to block.

    Attributes:
        function: The joint target.
        rest: A position of that target, whose own value for the block is ignored.
        walls: By leaf of `rest`, the constraints that tie the block to entries outside it. They
            have no map for the block alone, so the density is `-inf` beyond them.
    """

    function: Target
    block: Any = None
    rest: PyTree = None
    walls: Any = None

    @classmethod
    def of(cls, target: Target, block: Block, position: PyTree) -> "Conditioned":
        """`target` as a density of `block`, at the other values of `position`."""
        constraints, leaves = target.space(position).constraints, jax.tree.leaves(position)
        own, walls = [], {}
        for piece in block.pieces:
            whole = constraints[piece.leaf]
            own.append(whole and _restricted(whole, piece, np.shape(leaves[piece.leaf])))
            if whole and not own[-1]:
                walls[piece.leaf] = whole
        tree = jax.tree.unflatten(block.treedef, own) if any(own) else None
        return cls(target, target.args, tree, block, position, walls)

    @classmethod
    def within(
        cls, target: Target, keys: Iterable[BlockKey], position: PyTree
    ) -> tuple[Target, PyTree]:
        """The target and the position that a kernel sees inside these blocks, outermost first."""
        for key in keys:
            block = Block.of(key, position)
            target, position = cls.of(target, block, position), block.get(position)
        return target, position

    def __call__(self, position: PyTree) -> Array:
        return self.with_terms(position)[0]

    def with_terms(self, position: PyTree) -> tuple[Array, PyTree]:
        joint = self.block.put(self.rest, position)
        (value, terms), leaves = self.function.with_terms(joint), jax.tree.leaves(joint)
        for leaf, constraint in self.walls.items():
            value = jnp.where(constraint.contains(leaves[leaf]), value, -jnp.inf)
        return value, terms

    def logdensity(self, point: Point) -> Array:
        return self.function.logdensity(point)

    def whole(self, position: PyTree) -> PyTree:
        return self.function.whole(self.block.put(self.rest, position))

    def unconstrained(self, position: PyTree, gradient: bool) -> Unconstrained:
        space, leaves = self.function.space(self.rest), jax.tree.leaves(self.rest)
        for leaf in self.walls:
            if space.free_shapes[leaf] != leaves[leaf].shape:
                raise SamplingError(
                    f"A block holds only part of '{space.names[leaf]}', whose constraint ties its "
                    "entries together. Give the kernel all of it."
                )
        return super().unconstrained(position, gradient)


def _restricted(constraint: Constraint, piece: Piece, shape: Shape) -> Constraint | None:
    """The constraint on a piece of a leaf, if the piece splits none of its vectors or matrices."""
    if piece.subscript is None:
        return constraint
    if constraint.tied_axes == 0:
        return jax.tree.map(lambda x: piece.get(namespace(x).broadcast_to(x, shape)), constraint)
    tied = shape[-constraint.tied_axes :]
    places = np.arange(math.prod(tied)).reshape(tied)
    picked = piece.get(np.broadcast_to(places, shape))
    return constraint if picked.shape[-len(tied) :] == tied and (picked == places).all() else None
