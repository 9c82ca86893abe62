"""What `Compose`, `Mixture` and `Gibbs` share: running parts in turn, or one chosen at random."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmc.core.arrays import Array, PyTree, is_traced, select, traced_once
from jaxmc.core.block import Block, BlockKey
from jaxmc.core.cache import Cache, catch_up
from jaxmc.core.conditioned import Conditioned
from jaxmc.core.coverage import require_full_coverage
from jaxmc.core.info import Info, not_run, totals
from jaxmc.core.kernel import Atom, Kernel, VisitingKernel, noise_driven
from jaxmc.core.lockstep import any_chain
from jaxmc.core.position import as_arrays, precision, size_of, widened
from jaxmc.core.random import Noise, NoiseShape, choose
from jaxmc.core.target import Point, Target, TargetLike
from jaxmc.core.tuner import Tuner
from jaxmc.tuning.composite import CompositeTuner


class Composite(VisitingKernel):
    """A kernel made of parts. Its state is one `Point`, which they hand on."""

    @property
    def parts(self) -> Sequence[Kernel]:
        """The kernels that it is made of."""
        raise NotImplementedError

    def with_parts(self, parts: Sequence[Kernel]) -> Self:
        """The same composite of other kernels."""
        raise NotImplementedError

    @property
    def _keys(self) -> Sequence[BlockKey | None]:
        """The block of each part, or `None` for the whole position."""
        return [None] * len(self.parts)

    @property
    def _order(self) -> Sequence[int]:
        """The parts that a step visits, or chooses among."""
        return range(len(self.parts))

    @property
    def _probabilities(self) -> Any:
        """The chance of each part, or `None` if all run."""
        return None

    def validate(self) -> None:
        if not self.parts:
            raise ValueError(f"{type(self).__name__} needs at least one kernel.")
        for part in self.parts:
            if not isinstance(part, Kernel):
                hint = " Wrap a function that draws in Conditional." * callable(part)
                raise ValueError(f"{type(self).__name__} takes kernels; got {part!r}.{hint}")
            if part.takes_extended:
                raise ValueError(
                    f"{type(part).__name__} keeps more than a position, so it cannot be a part of "
                    f"{type(self).__name__}. If it wraps a kernel, put the composite inside it."
                )
            part.validate()

    @property
    def cache(self) -> Cache:
        # Coordinates and gradients belong to one block, so none outlasts its visit.
        caches = [
            part.cache if key is None else min(part.cache, Cache.DENSITY)
            for part, key in zip(self.parts, self._keys, strict=True)
        ]
        if self._probabilities is None:
            return min(caches[self._order[0]], caches[self._order[-1]])
        return max(min(caches), min(max(caches), Cache.DENSITY))

    def atoms(self) -> list[Atom]:
        chances = self._probabilities
        if chances is None or is_traced(chances):
            chances = np.full(len(self.parts), 1 if chances is None else 1 / len(self.parts))
        return [
            Atom(kernel, (i, *path), blocks if key is None else (key, *blocks), share * chance)
            for i, (part, key, chance) in enumerate(
                zip(self.parts, self._keys, np.asarray(chances).tolist(), strict=True)
            )
            for kernel, path, blocks, share in part.atoms()
        ]

    def with_atoms(self, kernels: Iterator[Kernel]) -> Self:
        """The same composite with these kernels in place of those of `atoms`."""
        return self.with_parts(
            [
                p.with_atoms(kernels) if isinstance(p, Composite) else next(kernels)
                for p in self.parts
            ]
        )

    def tuner(self) -> Tuner:
        return CompositeTuner.of(self)

    def init(self, target: TargetLike, position: PyTree) -> Point:
        state = super().init(target, position)
        require_full_coverage(self, state.position)
        return state

    def conform(self, target: Target, position: PyTree) -> PyTree:
        position = as_arrays(position)
        for part, key in zip(self.parts, self._keys, strict=True):
            if key is None:
                position = part.conform(target, position)
                continue
            block = Block.of(key, position)
            if not size_of(block.get(position)):
                continue
            own = part.conform(Conditioned.of(target, block, position), block.get(position))
            for piece, value in zip(block.pieces, jax.tree.leaves(own), strict=True):
                position = widened(position, Block.of_leaves([piece.leaf]).put(position, [value]))
        return position

    def noise_shape(self, target: Target, position: PyTree) -> NoiseShape:
        return NoiseShape.total(self._shapes(target, position), precision(position))

    def visit(self, noise: Noise, target: Target, point: Point) -> tuple[Point, Info]:
        *shares, own = noise.shared_out(self._shapes(target, point.position))
        if self._probabilities is None:
            return self._visit_all(shares, target, point)
        return self._visit_one(own.uniform[0], shares, target, point)

    def _shapes(self, target: Target, position: PyTree) -> list[NoiseShape]:
        """The noise of each visit, and last that of the choice."""
        shapes = []
        for part, key in zip(self.parts, self._keys, strict=True):
            own = Conditioned.within(target, [] if key is None else [key], position)
            shapes.append(noise_driven(part).noise_shape(*own) if size_of(own[1]) else NoiseShape())
        choice = NoiseShape(
            uniforms=int(self._probabilities is not None), dtype=precision(position)
        )
        return [*(shapes[i] for i in self._order), choice]

    def _visit_part(self, i: int, noise: Noise, target: Target, point: Point) -> tuple[Point, Info]:
        part, key = noise_driven(self.parts[i]), self._keys[i]
        if key is None:
            point, info = part.visit(noise, target, point)
        else:
            block, rest = Block.of(key, point.position), point.position
            own = point.at(block.get(rest))
            if not size_of(own.position):
                return point, Info()
            own, info = part.visit(noise, Conditioned.of(target, block, rest), own)
            point = own.at(block.put(rest, own.position))
        return point, info.replace(log_density=None)

    def _visit_all(self, shares: list[Noise], target: Target, point: Point) -> tuple[Point, Info]:
        infos: dict[int, Info] = {}
        for i, noise in zip(self._order, shares, strict=True):
            point, info = self._visit_part(i, noise, target, point)
            infos[i] = info.replace(**totals(infos.get(i, Info()), info))
        parts = tuple(infos.values())
        rates = [info.acceptance_rate for info in parts if info.acceptance_rate is not None]
        rate = sum(rates) / len(rates) if rates else None
        return point, Info(rate, parts=parts, **totals(*parts))

    def _visit_one(
        self, uniform: Array, shares: list[Noise], target: Target, point: Point
    ) -> tuple[Point, Info]:
        choice = choose(uniform, jnp.asarray(self._probabilities, uniform.dtype))
        point, cost = catch_up(self.cache, target, point)
        parts, rates = [], []
        for i, noise in enumerate(shares):
            point, info = _if_chosen(
                choice == i, functools.partial(self._visit_alike, i, noise, target), point
            )
            parts.append(info)
            if info.acceptance_rate is not None:
                rates.append(jnp.where(choice == i, info.acceptance_rate - 1, 0))
        rate = 1 + sum(rates) if rates else None  # an exact draw counts as accepted
        return point, Info(rate, parts=tuple(parts), **totals(cost, *parts))

    def _visit_alike(
        self, i: int, noise: Noise, target: Target, point: Point
    ) -> tuple[Point, Info]:
        """A visit that leaves the same fields of the point whichever part makes it."""
        point, info = self._visit_part(i, noise, target, point)
        point, cost = catch_up(self.cache, target, point)
        return point, info.replace(**totals(cost, info))


def _if_chosen(chosen: Array, visit: Any, point: Point) -> tuple[Point, Info]:
    """Under `vmap`, `lax.switch` would run every part. This skips one that no chain chose."""
    visit = traced_once(visit)  # traced once, although its shapes are needed first
    blank = not_run(visit.eval_shape(point)[1])
    return lax.cond(
        any_chain(chosen),
        lambda: select(chosen, visit(point), (point, blank)),
        lambda: (point, blank),
    )
