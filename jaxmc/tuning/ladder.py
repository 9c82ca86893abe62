"""The warm-up of parallel tempering: a reference, the ladder, and each rung's own kernel."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.core.accept import METROPOLIS
from jaxmc.core.arrays import Array, PyTree, is_traced, namespace, take
from jaxmc.core.info import Info
from jaxmc.core.layered import Members
from jaxmc.core.struct import static
from jaxmc.core.target import Differentiated, Target, richest_view
from jaxmc.core.tuner import Tuner, Window
from jaxmc.tuning import spacing
from jaxmc.tuning.reference import FittedReference, fit_reference, overlap

_STEPS_PER_RUNG = 30
_NEAR = 0.5
# A fitted reference may be so near the target that the only distance left is that of its wide
# component. Rungs spent on that would be slow to move, so beta itself counts as distance too.
_FITTED_DISTANCE = 0.5


class LadderTuner(Tuner):
    """Tunes what a `ParallelTempering` leaves open. Its states have leaves `[chain, rung, ...]`.

    Attributes:
        tuners: The inner kernel's tuner for each rung that it moves, stacked, without the kernels.
        sums: Over this window, for each rung: a count, and the sums of the slope's gap from
            `centres`, of its square, and of the chance that a swap with the next rung fails.
        is_near: Whether a fitted reference is so good that rungs between the ends would be wasted.
    """

    tuners: Any = None
    sums: Any = None
    centres: Any = None
    own_gradients: Any = 0
    is_near: Any = False
    is_ladder_open: bool = static(default=False)
    inner_length: int = static(default=1000)
    inner_rows: int = static(default=1)

    @property
    def rows(self) -> int:
        return self.inner_rows

    @property
    def num_gradients(self) -> Any:
        counts = (self.own_gradients, 0 if self.tuners is None else self.tuners.num_gradients)
        return sum(namespace(counts).asarray(count).sum() for count in counts)

    def default_length(self, states: Any) -> int:
        return max(self.inner_length, _STEPS_PER_RUNG * states.size)

    def begin(self, seed: Array, target: Target, states: Any, exact: bool) -> tuple[Self, PyTree]:
        first = take(states, 0)
        kernel, cost = self.kernel.resolved(target, first.position), jnp.int32(0)
        positions = jax.vmap(lambda state: state.start.positions)(states)
        is_near = jnp.bool_(False)
        view = kernel.wants_reference(first.position) and richest_view(target, first.position)
        if isinstance(view, Differentiated):
            given = jax.vmap(view.space.unconstrain)(states.position)
            rungs = first.size if exact else kernel.rungs or 3 + round(given.shape[1] ** 0.5)
            reference, starts, cost = fit_reference(seed, view, given, len(given) * rungs)
            if not exact:
                starts = starts.reshape(len(given), rungs, -1)
                positions = jax.vmap(jax.vmap(view.space.constrain))(starts)[0]
            betas = jnp.linspace(0, 1, rungs, dtype=first.log_density.dtype)
            if not (exact or kernel.rungs):
                is_near = overlap(seed, view, reference) > _NEAR
            kernel, exact = kernel.replace(reference=reference), True
        else:
            betas = kernel.ladder(target, first.start)
        tuner = self.replace(
            kernel=kernel.replace(betas=betas),
            sums=jnp.zeros((4, len(betas)), betas.dtype),
            centres=jnp.zeros_like(betas),
            own_gradients=cost.astype(jnp.int32),
            is_near=is_near,
            is_ladder_open=self.kernel.betas is None,
        )
        tuner, positions = tuner._begin_rungs(seed, target, positions, exact)
        return tuner, Members(positions)

    def _begin_rungs(
        self, seed: Array, target: Target, positions: PyTree, exact: bool
    ) -> tuple[Self, PyTree]:
        inner, drawn = self.kernel.kernel, self.kernel.drawn_rungs
        own = inner.tuner().as_part(same_structure=True)
        shapes: dict[str, int] = {}
        if type(own) is Tuner or self.kernel.rung_kernels is not None:
            return self, positions

        def begin(rung: Array, beta: Array, positions: PyTree) -> tuple[Tuner, PyTree]:
            there = self.kernel.path(target).at(beta)
            states = jax.vmap(lambda x: inner.init(there, x))(positions)
            tuner, positions = own.begin(seed + rung, there, states, exact)
            shapes.update(inner_length=tuner.default_length(states), inner_rows=tuner.rows)
            return tuner, positions

        betas = self.kernel.betas[drawn:]
        tuners, moved = jax.vmap(begin, (0, 0, 1), (0, 1))(
            jnp.arange(len(betas), dtype=jnp.uint32), betas, self._moved(positions)
        )
        positions = jax.tree.map(lambda x, new: x.at[:, drawn:].set(new), positions, moved)
        return self._with(tuners).replace(**shapes), positions

    def trimmed(self, positions: PyTree) -> tuple[Self, PyTree]:
        if not isinstance(self.kernel.reference, FittedReference):
            return self, positions
        tuner, positions = jax.device_get((self, positions))
        kernel = tuner.kernel.replace(reference=tuner.kernel.reference.trimmed())
        if not tuner.is_near:
            return tuner.replace(kernel=kernel), positions
        ends = [0, -1]
        cold = jax.tree.map(lambda x: x[-1:], (kernel.rung_kernels, tuner.tuners))
        return tuner.replace(
            kernel=kernel.replace(betas=kernel.betas[ends], rung_kernels=cold[0]),
            tuners=cold[1],
            sums=tuner.sums[:, ends],
            centres=tuner.centres[ends],
        ), jax.tree.map(lambda x: x[:, ends], positions)

    def entering(self, window: Window) -> Self:
        return self._each(lambda tuner: tuner.entering(window))

    def after_step(self, info: Info) -> Self:
        slopes = info.extras["slopes"]
        # A state outside the target's support is refused however near the rungs are.
        counted = jnp.isfinite(slopes)
        centres = jnp.where(self.sums[0] > 0, self.centres, slopes.max(0))
        failures = 1 - METROPOLIS(spacing.swap_log_ratios(self.kernel.betas, slopes))
        gaps = slopes - centres
        terms = jnp.stack([jnp.ones_like(gaps), gaps, gaps**2, jnp.pad(failures, ((0, 0), (0, 1)))])
        tuner = self.replace(sums=self.sums + jnp.where(counted, terms, 0).sum(1), centres=centres)
        by_rung = jax.tree.map(lambda x: jnp.moveaxis(x, 1, 0), info.parts)
        return tuner._each(lambda tuner, info: tuner.after_step(info), by_rung)

    def after_row(self, row: Array, target: Target, states: Any) -> Self:
        return self._on_rungs(lambda tuner, *rung: tuner.after_row(row, *rung), target, states)

    def after_window(self, target: Target, states: Any, window: Window) -> Self:
        tuner, states = (self, states) if is_traced(self) else jax.device_get((self, states))
        tuner = tuner._on_rungs(lambda own, *rung: own.after_window(*rung, window), target, states)
        xp, betas = namespace(tuner), tuner.kernel.betas
        if self.is_ladder_open:
            with np.errstate(all="ignore"):
                betas = spacing.respaced(betas, tuner._distances())
        return tuner.replace(
            kernel=tuner.kernel.replace(betas=betas), sums=xp.zeros_like(tuner.sums)
        )

    def finish(self, given: Any) -> Any:
        names = ("kernel", "betas", "reference", "rung_kernels")
        return given.replace(**{name: getattr(self.kernel, name) for name in names})

    def _distances(self) -> Any:
        xp, betas = namespace(self), self.kernel.betas
        mean, square, failures = self.sums[1:] / self.sums[0]
        if self.kernel.spacing == "variance":
            spreads = xp.sqrt(xp.maximum(square - mean**2, 0))
            distances = spacing.distances_from_spreads(betas, spreads)
        else:
            distances = spacing.distances_from_rejections(failures[:-1])
        is_fitted = isinstance(self.kernel.reference, FittedReference)
        return distances + is_fitted * _FITTED_DISTANCE * xp.diff(betas)

    def _moved(self, tree: PyTree) -> PyTree:
        return jax.tree.map(lambda x: x[:, self.kernel.drawn_rungs :], tree)

    def _with(self, tuners: Tuner) -> Self:
        kernel = self.kernel.replace(rung_kernels=tuners.kernel)
        return self.replace(kernel=kernel, tuners=tuners.replace(kernel=None))

    def _on_rungs(self, update: Callable[..., Tuner], target: Target, states: Any) -> Self:
        """`update(tuner, target, states)` for each rung."""
        path, betas = self.kernel.path(target), self.kernel.betas[self.kernel.drawn_rungs :]
        by_rung = jax.tree.map(lambda x: x.swapaxes(0, 1), self._moved(states.members))
        return self._each(lambda own, beta, rung: update(own, path.at(beta), rung), betas, by_rung)

    def _each(self, update: Callable[..., Tuner], *by_rung: PyTree) -> Self:
        if self.tuners is None:
            return self
        stacked = (self.tuners.replace(kernel=self.kernel.rung_kernels), *by_rung)
        if is_traced(stacked):
            return self._with(jax.vmap(update)(*stacked))
        rungs = range(len(self.kernel.betas) - self.kernel.drawn_rungs)
        tuners = [update(*jax.tree.map(itemgetter(rung), stacked)) for rung in rungs]
        return self._with(jax.tree.map(lambda *leaves: np.stack(leaves), *tuners))
