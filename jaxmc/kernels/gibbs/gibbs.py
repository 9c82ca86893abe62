"""Updating one block at a time, by any kernel or by an exact conditional."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

import jax
import numpy as np

from jaxmc.core.arrays import Array, PyTree, full_precision
from jaxmc.core.block import BlockKey
from jaxmc.core.cache import Cache
from jaxmc.core.checks import require_choice, require_functions
from jaxmc.core.info import Info
from jaxmc.core.kernel import Kernel, VisitingKernel
from jaxmc.core.keyed import with_flat_bits
from jaxmc.core.position import as_arrays, cast_like, matched, widened
from jaxmc.core.random import Noise, NoiseShape
from jaxmc.core.target import Point, Target
from jaxmc.kernels.gibbs.composite import Composite

SCANS = ("systematic", "random", "symmetric")


class Gibbs(Composite):
    """Each block by its own kernel, given the newest values of the rest (Geman and Geman, 1984).

    It leaves the joint target invariant. A step costs one step of each kernel that it visits, and
    a gradient more for each that needs one. It mixes slowly if blocks are strongly dependent.

    Attributes:
        blocks: A kernel for each block, whose value is that kernel's whole position. A key is a
            name, `"mu"` or `"layer.weights"`; a name with an index, `"z[3]"` or `"z[::2]"`; or a
            tuple of those, whose value is a dict. If the position is one array, a key is an
            integer, or a tuple or range of them. Every entry must be in some block.
        scan: "systematic" visits the blocks in the order given. "random" visits one, chosen
            uniformly, and "symmetric" goes forwards and then back; both of those are reversible if
            the kernels are.
    """

    blocks: Mapping[BlockKey, Kernel]
    scan: str = "systematic"

    def __post_init__(self) -> None:
        if not isinstance(self.blocks, Mapping):
            raise ValueError(f"blocks must be a dict of kernels by name; got {self.blocks!r}.")
        # JAX would sort a plain dict.
        vars(self).update(
            blocks=collections.OrderedDict((_plain(k), v) for k, v in self.blocks.items())
        )
        self.validate()

    def validate(self) -> None:
        super().validate()
        require_choice("scan", self.scan, SCANS)

    @property
    def parts(self) -> Sequence[Kernel]:
        return list(self.blocks.values())

    def with_parts(self, parts: Sequence[Kernel]) -> Self:
        return self.replace(blocks=collections.OrderedDict(zip(self.blocks, parts, strict=True)))

    @property
    def _keys(self) -> Sequence[BlockKey | None]:
        return list(self.blocks)

    @property
    def _order(self) -> Sequence[int]:
        forwards = list(range(len(self.blocks)))
        return forwards + forwards[-2::-1] if self.scan == "symmetric" else forwards

    @property
    def _probabilities(self) -> Any:
        count = len(self.blocks)
        return np.full(count, 1 / count) if self.scan == "random" else None


class Conditional(VisitingKernel):
    """An exact draw of a block from its full conditional, for `Gibbs` (Gelfand and Smith, 1990).

    Reversible if `draw` agrees with the target, which `jaxmc.testing.check_conditionals` tests. It
    costs no density call; a run of conditionals is followed by one, to keep the state's value. It
    mixes slowly if its block depends strongly on the others, and a ladder or a bias refuses it.

    Attributes:
        draw: `draw(key, position, *args)` gets the whole position and returns its own block.
    """

    draw: Callable[..., PyTree]

    knows_target: ClassVar[bool] = True

    def validate(self) -> None:
        require_functions(draw=self.draw)

    @property
    def cache(self) -> Cache:
        return Cache.POSITION

    def conform(self, target: Target, position: PyTree) -> PyTree:
        position = as_arrays(position)
        drawn = jax.eval_shape(
            lambda *inputs: self._draw(jax.random.key(0), *inputs),
            *(position, target.whole(position), target.args),
        )
        return widened(position, drawn)

    def noise_shape(self, target: Target, position: PyTree) -> NoiseShape:
        return NoiseShape(words=2)

    def visit(self, noise: Noise, target: Target, point: Point) -> tuple[Point, Info]:
        own = point.position
        drawn = with_flat_bits(lambda: self._draw(noise.key, own, target.whole(own), target.args))
        return Point(cast_like(drawn, own), None), Info()

    def _draw(self, key: Array, own: PyTree, whole: PyTree, args: tuple[Any, ...]) -> PyTree:
        with full_precision():
            return matched(self.draw(key, whole, *args), own, "A Conditional's draw")


def _plain(key: Any) -> BlockKey:
    def name(entry: Any) -> str | int:
        if not isinstance(entry, str | int | np.integer):
            raise ValueError(
                f"A block is a name such as 'mu' or 'z[2:5]', an integer, or a tuple or range of "
                f"those; got {key!r}."
            )
        return str(entry) if isinstance(entry, str) else int(entry)

    return tuple(map(name, key)) if isinstance(key, tuple | range) else name(key)
