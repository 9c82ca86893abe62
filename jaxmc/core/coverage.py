"""Which entries of a position a kernel's parts update."""

from collections.abc import Iterable, Sequence

import jax
import numpy as np

from jaxmc.core.arrays import PyTree
from jaxmc.core.block import Block, BlockKey, marked, unmarked
from jaxmc.core.cache import Cache
from jaxmc.core.errors import SamplingError
from jaxmc.core.kernel import Atom, Kernel
from jaxmc.core.space import leaf_names


def require_full_coverage(kernel: Kernel, position: PyTree) -> None:
    """Raise if some entry would never change."""
    masks = _covered((atom for atom in kernel.atoms() if atom.share > 0), position)
    for name, mask in zip(leaf_names(position), masks, strict=True):
        if not mask.all():
            entry = str(np.argwhere(~mask)[0].tolist()) if mask.any() else ""
            raise SamplingError(
                f"No block updates '{name}{entry}'. Give it a kernel, or pass it in args if it "
                "is fixed."
            )


def real_block(kernel: Kernel, position: PyTree) -> Block | None:
    """The leaves that move freely in unconstrained coordinates, if there are any."""
    atoms = [atom for atom in kernel.atoms() if atom.kernel.cache >= Cache.COORDINATES]
    if not atoms:
        return None
    numbers = [i for i, mask in enumerate(_covered(atoms, position)) if mask.all()]
    leaves = jax.tree.leaves(position)
    return Block.of_leaves(numbers) if any(leaves[i].size for i in numbers) else None


def _covered(atoms: Iterable[Atom], position: PyTree) -> list[np.ndarray]:
    masks = unmarked(position)
    for atom in atoms:
        masks = _mark(masks, atom.blocks)
    return jax.tree.leaves(masks)


def _mark(masks: PyTree, keys: Sequence[BlockKey]) -> PyTree:
    if not keys:
        return marked(masks)
    block = Block.of(keys[0], masks)
    return block.put(masks, _mark(block.get(masks), keys[1:]))
