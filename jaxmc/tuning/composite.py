"""The warm-up of a composite: each of its simple kernels has its own tuner."""

import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmc.core.arrays import Array, PyTree, is_traced, namespace, select, take, traced_once
from jaxmc.core.block import Block
from jaxmc.core.conditioned import Conditioned
from jaxmc.core.coverage import real_block
from jaxmc.core.info import Info
from jaxmc.core.kernel import Atom
from jaxmc.core.position import size_of
from jaxmc.core.target import Point, Target, richest_view
from jaxmc.core.tuner import Stage, Tuner, Window
from jaxmc.tuning.starts import find_starts

# A part that a mixture seldom chooses lengthens the warm-up at most this many times.
_MAX_STRETCH = 10


class CompositeTuner(Tuner):
    """Hands each tuner its own part's statistics, and its own block of the states.

    Attributes:
        tuners: By number in `kernel.atoms()`, for the parts that tune anything. Their kernels are
            left out, because the composite holds those.
        is_fitting: Whether the rows of this window will be used.
    """

    tuners: Any = None
    is_fitting: Any = None
    own_gradients: Any = None

    @classmethod
    def of(cls, composite: Any) -> Tuner:
        """The tuner for this composite."""
        tuners = dict(enumerate(atom.kernel.tuner().as_part() for atom in composite.atoms()))
        tuners = {i: t.replace(kernel=None) for i, t in tuners.items() if type(t) is not Tuner}
        return cls(composite, tuners) if tuners else Tuner(composite)

    @property
    def rows(self) -> int:
        return min((tuner.rows for tuner in self.tuners.values()), default=1)

    @property
    def num_gradients(self) -> Any:
        return self.own_gradients + sum(tuner.num_gradients for tuner in self.tuners.values())

    @property
    def extra_window(self) -> Window | None:
        return next(filter(None, (tuner.extra_window for _, tuner in self._parts())), None)

    def as_part(self, same_structure: bool = False) -> Self:
        return self.replace(tuners={i: t.as_part(same_structure) for i, t in self.tuners.items()})

    def default_length(self, states: Point) -> int:
        lengths = [
            tuner.default_length(states) / max(atom.share, 1 / _MAX_STRETCH)
            for atom, tuner in self._parts()
        ]
        if len(lengths) < len(self.kernel.atoms()):
            lengths.append(super().default_length(states))
        return round(max(lengths))

    def begin(self, seed: Array, target: Target, states: Point, exact: bool) -> tuple[Self, PyTree]:
        positions, cost = states.position, jnp.int32(0)
        if not exact and (real := real_block(self.kernel, take(positions, 0))):
            positions, cost = _joint_starts(seed, target, real, positions)

        def begin_part(atom: Atom, tuner: Tuner) -> Tuner:
            own = Conditioned.within(target, atom.blocks, take(positions, 0))[0]
            return tuner.begin(seed, own, _observe(atom, tuner, target, positions), exact=True)[0]

        atoms, one = self.kernel.atoms(), take(positions, 0)
        sizes = [size_of(Conditioned.within(target, atom.blocks, one)[1]) for atom in atoms]
        tuner = self.replace(tuners={i: tuner for i, tuner in self.tuners.items() if sizes[i]})
        tuner = tuner._updated(begin_part)
        return tuner.replace(is_fitting=jnp.bool_(True), own_gradients=cost), positions

    def entering(self, window: Window) -> Self:
        tuner = self._updated(lambda _, tuner: tuner.entering(window))
        return tuner.replace(is_fitting=jnp.asarray(window.stage < int(Stage.SETTLE)))

    def after_step(self, info: Info) -> Self:
        def learn(atom: Atom, tuner: Tuner) -> Tuner:
            own = functools.reduce(lambda info, i: info.parts[i], atom.path, info)
            if atom.share == 1 or own.acceptance_rate is None:
                return tuner.after_step(own)
            # Chains that chose this part stand in for those that did not.
            ran = ~jnp.isnan(own.acceptance_rate)
            chains = len(ran)
            stand_ins = jnp.nonzero(ran, size=chains)[0][jnp.arange(chains) % ran.sum()]
            learned = tuner.after_step(take(own, stand_ins))
            return jax.tree.map(
                lambda new, old: old if new is old else select(ran.any(), new, old), learned, tuner
            )

        return self._updated(learn)

    def after_row(self, row: Array, target: Target, states: Point) -> Self:
        def remember(atom: Atom, tuner: Tuner) -> Tuner:
            observe = traced_once(functools.partial(_observe, atom, tuner, target, states.position))
            blank = jax.tree.map(jnp.zeros_like, observe.eval_shape())
            own = Conditioned.within(target, atom.blocks, take(states.position, 0))[0]
            return tuner.after_row(row, own, lax.cond(self.is_fitting, observe, lambda: blank))

        return self._updated(remember)

    def after_window(self, target: Target, states: Point, window: Window) -> Self:
        positions = states.position
        positions = positions if is_traced(positions) else jax.tree.map(np.asarray, positions)

        def fit(atom: Atom, tuner: Tuner) -> Tuner:
            own, position = Conditioned.within(target, atom.blocks, take(positions, 0))
            points = Point(jax.tree.map(lambda x: x[None], position), None)
            return tuner.after_window(own, points, window)

        observers = sum(getattr(t, "gradients", None) is not None for t in self.tuners.values())
        cost = observers * window.rows * len(states.log_density)
        total = namespace(self, window).asarray(self.own_gradients) + cost
        return self._updated(fit).replace(own_gradients=total.astype(np.int32))

    def finish(self, given: Any) -> Any:
        kernels = [atom.kernel for atom in given.atoms()]
        for i, (_, tuner) in zip(self.tuners, self._parts(), strict=True):
            kernels[i] = tuner.finish(kernels[i])
        return given.with_atoms(iter(kernels))

    def _parts(self) -> list[tuple[Atom, Tuner]]:
        atoms = self.kernel.atoms()
        return [(atoms[i], t.replace(kernel=atoms[i].kernel)) for i, t in self.tuners.items()]

    def _updated(self, update: Callable[[Atom, Tuner], Tuner]) -> Self:
        kernels, tuners = [atom.kernel for atom in self.kernel.atoms()], {}
        for i, part in zip(self.tuners, self._parts(), strict=True):
            tuner = update(*part)
            kernels[i], tuners[i] = tuner.kernel, tuner.replace(kernel=None)
        return self.replace(kernel=self.kernel.with_atoms(iter(kernels)), tuners=tuners)


def _observe(atom: Atom, tuner: Tuner, target: Target, positions: PyTree) -> Point:
    """What a part's tuner sees of each chain, given the rest of that chain's position."""
    return jax.vmap(lambda x: tuner.observe(*Conditioned.within(target, atom.blocks, x)))(positions)


def _joint_starts(
    seed: Array, target: Target, real: Block, positions: PyTree
) -> tuple[PyTree, Array]:
    """Optimise the real leaves together. Block by block, a scale would collapse on its effects."""
    one = take(positions, 0)
    view = richest_view(Conditioned.of(target, real, one), real.get(one))
    given = jax.vmap(view.space.unconstrain)(real.get(positions))
    starts = find_starts(seed, view, given, exact=False)
    found = starts.positions(view)
    return real.put(positions, found), starts.num_gradients.astype(jnp.int32)
