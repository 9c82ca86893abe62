"""The map between a user's pytree and one flat, unconstrained vector."""

import difflib
import itertools
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.core.arrays import Array, PyTree
from jaxmc.core.errors import SamplingError
from jaxmc.core.struct import Struct, static

Shape = tuple[int, ...]


class Constraint(Struct):
    """A set of arrays, with a smooth one-to-one map onto it from unconstrained arrays."""

    # How many last axes it ties together. With 0, its fields must broadcast against the value.
    tied_axes: ClassVar[int] = 32

    def free_shape(self, shape: Shape) -> Shape:
        """The unconstrained shape for a value of `shape`; `ValueError` if there is none."""
        return shape

    def constrain(self, free: Array) -> tuple[Array, Array]:
        """The value, and the log of the absolute Jacobian determinant."""
        raise NotImplementedError

    def unconstrain(self, value: Array) -> Array:
        """The inverse of `constrain`."""
        raise NotImplementedError

    def contains(self, value: Array) -> Array:
        """Whether all of `value` lies strictly inside the set."""
        raise NotImplementedError

    def fixed_entries(self, shape: Shape) -> np.ndarray:
        """A mask of the entries that have the same value throughout the set."""
        return np.zeros(shape, bool)


def leaf_names(tree: PyTree) -> tuple[str, ...]:
    """A distinct name for each leaf: "mu", "layer.weights", or "x" for a lone array."""
    paths = [path for path, _ in jax.tree.leaves_with_path(tree)]
    names = tuple(dotted_name(path) for path in paths)
    return names if len(set(names)) == len(names) else tuple(map(jax.tree_util.keystr, paths))


def _parts(path: tuple[Any, ...]) -> tuple[str, ...]:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in path)


def dotted_name(path: tuple[Any, ...]) -> str:
    """The name of the leaf or subtree at this path."""
    unnamed = not path or isinstance(path[0], jax.tree_util.SequenceKey)
    return ".".join(("x",) * unnamed + _parts(path))


def _constraint_per_leaf(position: PyTree, constraints: PyTree) -> list[Constraint | None]:
    paths = [_parts(path) for path, _ in jax.tree.leaves_with_path(position)]
    found: list[Constraint | None] = [None] * len(paths)
    given = jax.tree.leaves_with_path(constraints, is_leaf=lambda x: isinstance(x, Constraint))
    for path, constraint in given:
        name, prefix = dotted_name(path), _parts(path)
        if not isinstance(constraint, Constraint):
            raise SamplingError(
                f"The constraint on '{name}' is {constraint!r}. Use one from jaxmc.constraints, "
                "such as positive or interval(0, 1)."
            )
        covered = [i for i, parts in enumerate(paths) if parts[: len(prefix)] == prefix]
        if not covered:
            names = leaf_names(position)
            hint = "".join(
                f" Did you mean '{n}'?" for n in difflib.get_close_matches(name, names, 1)
            )
            raise SamplingError(
                f"There is a constraint on '{name}', but the position has only "
                f"{', '.join(names)}.{hint}"
            )
        for i in covered:
            found[i] = constraint
    return found


class Space(Struct):
    """The structure of a position, and the constraint on each of its leaves."""

    constraints: tuple[Constraint | None, ...]
    treedef: Any = static()
    names: tuple[str, ...] = static()
    dtypes: tuple[Any, ...] = static()
    free_shapes: tuple[Shape, ...] = static()

    @classmethod
    def of(cls, position: PyTree, constraints: PyTree) -> "Space":
        """The space of positions like this one. `constraints` is a prefix of its pytree."""
        leaves, treedef = jax.tree.flatten(position)
        names, per_leaf = leaf_names(position), _constraint_per_leaf(position, constraints)
        free_shapes = []
        for name, leaf, constraint in zip(names, leaves, per_leaf, strict=True):
            try:
                free_shapes.append(constraint.free_shape(leaf.shape) if constraint else leaf.shape)
            except ValueError as error:
                raise SamplingError(f"The constraint on '{name}' does not fit: {error}") from None
        dtypes = tuple(leaf.dtype for leaf in leaves)
        return cls(tuple(per_leaf), treedef, names, dtypes, tuple(free_shapes))

    @property
    def sizes(self) -> list[int]:
        """How many coordinates each leaf has."""
        return [math.prod(shape) for shape in self.free_shapes]

    def split(self, coordinates: Array) -> list[Array]:
        """The part of a flat vector that belongs to each leaf."""
        pieces = jnp.split(coordinates, list(itertools.accumulate(self.sizes))[:-1])
        return [piece.reshape(shape) for piece, shape in zip(pieces, self.free_shapes, strict=True)]

    def constrain(self, coordinates: Array) -> tuple[PyTree, Array | None]:
        """The position, and the log Jacobian if anything is constrained."""
        leaves, terms = [], []
        for leaf, constraint, dtype in zip(
            self.split(coordinates), self.constraints, self.dtypes, strict=True
        ):
            leaf = leaf.astype(dtype)
            if constraint:
                leaf, log_jacobian = constraint.constrain(leaf)
                terms.append(log_jacobian.astype(coordinates.dtype))
            leaves.append(leaf)
        return self.treedef.unflatten(leaves), sum(terms[1:], terms[0]) if terms else None

    def unconstrain(self, position: PyTree) -> Array:
        """The flat vector for a position."""
        pairs = zip(jax.tree.leaves(position), self.constraints, strict=True)
        return jnp.concatenate([(c.unconstrain(x) if c else x).ravel() for x, c in pairs])

    def violations(self, position: PyTree) -> Array:
        """For each leaf, whether it lies outside its constraint."""
        pairs = zip(jax.tree.leaves(position), self.constraints, strict=True)
        return jnp.array([~c.contains(x) if c else False for x, c in pairs])

    def fixed_entries(self, position: PyTree) -> tuple[tuple[int, ...], ...]:
        """For each leaf, the flat indices that its constraint holds constant."""
        pairs = zip(jax.tree.leaves(position), self.constraints, strict=True)
        return tuple(
            tuple(np.flatnonzero(c.fixed_entries(x.shape)).tolist()) if c else () for x, c in pairs
        )
