"""Blocks: parts of a position, picked by name or by index."""

import ast
import difflib
import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.core.arrays import AnyArray, PyTree, namespace
from jaxmc.core.errors import SamplingError
from jaxmc.core.space import dotted_name, leaf_names
from jaxmc.core.struct import Struct, static

BlockKey = str | int | range | tuple[str | int, ...]


class Piece(Struct):
    """A leaf of the position by its number; with a `subscript` such as "2:5", part of it."""

    leaf: int = static()
    subscript: str | None = static(default=None)

    def get(self, whole: AnyArray) -> AnyArray:
        return whole if self.subscript is None else whole[_parse(self.subscript)]

    def put(self, whole: AnyArray, value: AnyArray) -> AnyArray:
        if self.subscript is None:
            return value
        if namespace(whole, value) is jnp or isinstance(whole, jax.Array):
            return jnp.asarray(whole).at[_parse(self.subscript)].set(value)
        whole = np.array(whole)
        whole[_parse(self.subscript)] = value
        return whole


class Block(Struct):
    """A part of a position, which is itself a position to the kernel that updates it.

    Attributes:
        pieces: One for each leaf of the block.
        treedef: The block's own structure.
    """

    pieces: tuple[Piece, ...]
    treedef: Any = static()

    @classmethod
    def of(cls, key: BlockKey, position: PyTree) -> "Block":
        """The block that `key` names; see `Gibbs`. Raises `SamplingError` if there is none."""
        is_array = jax.tree_util.all_leaves([position])
        if isinstance(key, str | int):
            tree = _find(key, position)
        elif is_array and all(isinstance(entry, int) for entry in key):
            tree = _find(f"x[{list(key)}]", position)
        else:
            tree = {name: _find(name, position) for name in key}
        pieces, treedef = jax.tree.flatten(tree, is_leaf=lambda x: isinstance(x, Piece))
        block = cls(tuple(pieces), treedef)
        block._validate(key, position)
        return block

    @classmethod
    def of_leaves(cls, numbers: Iterable[int]) -> "Block":
        """Whole leaves, as a list."""
        pieces = tuple(map(Piece, numbers))
        return cls(pieces, jax.tree.structure([0] * len(pieces)))

    def get(self, position: PyTree) -> PyTree:
        """The block's value in a position."""
        leaves = jax.tree.leaves(position)
        return jax.tree.unflatten(self.treedef, [p.get(leaves[p.leaf]) for p in self.pieces])

    def put(self, position: PyTree, value: PyTree) -> PyTree:
        """The position with another value for the block."""
        leaves, treedef = jax.tree.flatten(position)
        for piece, part in zip(self.pieces, jax.tree.leaves(value), strict=True):
            leaves[piece.leaf] = piece.put(leaves[piece.leaf], part)
        return jax.tree.unflatten(treedef, leaves)

    def _validate(self, key: BlockKey, position: PyTree) -> None:
        try:
            picked = sum(x.size for x in jax.tree.leaves(self.get(unmarked(position))))
        except (IndexError, SyntaxError, TypeError, ValueError) as error:
            raise SamplingError(f"The block {key!r} has a bad index: {error}.") from None
        if not picked and any(piece.subscript for piece in self.pieces):
            raise SamplingError(f"The block {key!r} has no entries.")
        marks = self.put(unmarked(position), marked(self.get(unmarked(position))))
        if picked != sum(map(np.count_nonzero, jax.tree.leaves(marks))):
            raise SamplingError(f"The block {key!r} names an entry twice.")


def unmarked(position: PyTree) -> PyTree:
    """A mask of a position that is false throughout. It takes no memory."""
    return jax.tree.map(lambda x: np.broadcast_to(False, np.shape(x)), position)


def marked(position: PyTree) -> PyTree:
    """The same, but true."""
    return jax.tree.map(lambda x: np.broadcast_to(True, np.shape(x)), position)


def _find(name: str | int, position: PyTree) -> PyTree:
    """The subtree of this name, with a `Piece` for each leaf."""
    leaves, treedef = jax.tree.flatten(position)
    numbered = jax.tree.unflatten(treedef, range(len(leaves)))
    if isinstance(name, int) and not isinstance(position, dict):
        name = f"x[{name}]" if jax.tree_util.all_leaves([position]) else f"x.{name}"
    name = str(name)

    def subtrees(name: str) -> list[PyTree]:
        found = jax.tree.leaves_with_path(
            numbered, lambda path, _: bool(path) and dotted_name(path) == name, True
        )
        return [node for path, node in found if dotted_name(path) == name]

    for node in subtrees(name):
        return jax.tree.map(Piece, node)
    stem, _, subscript = name.partition("[")
    for node in subtrees(stem):
        if isinstance(node, int) and subscript.endswith("]"):
            return Piece(node, subscript[:-1])
    names = leaf_names(position)
    hint = "".join(f" Did you mean '{n}'?" for n in difflib.get_close_matches(stem, names, 1))
    raise SamplingError(
        f"There is a block '{name}', but the position has only {', '.join(names)}.{hint}"
    )


@functools.lru_cache(maxsize=1024)
def _parse(subscript: str) -> Any:
    """The NumPy index that this text spells. Only literals and slices of them are read."""

    def read(node: Any) -> Any:
        if isinstance(node, ast.Tuple):
            return tuple(map(read, node.elts))
        if isinstance(node, ast.Slice):
            return slice(*(part and read(part) for part in (node.lower, node.upper, node.step)))
        value = ast.literal_eval(node)
        return np.array(value) if isinstance(value, list) else value

    expression: Any = ast.parse(f"x[{subscript}]", mode="eval").body
    return read(expression.slice)
