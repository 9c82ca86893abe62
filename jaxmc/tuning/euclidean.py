"""The warm-up of every kernel that has a step size and a metric."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmc.core.arrays import Array, PyTree, full_precision, is_traced, namespace, take
from jaxmc.core.info import Fault, Info
from jaxmc.core.program import call
from jaxmc.core.struct import static
from jaxmc.core.target import Differentiated, Point, Target, richest_view
from jaxmc.core.tuner import Stage, Tuner, Window
from jaxmc.tuning.form import MAYBE_DENSE, Form, is_anisotropic, unstretched
from jaxmc.tuning.metric import History, fit_directions, fit_scale
from jaxmc.tuning.mixing import Mixing
from jaxmc.tuning.starts import Starts, find_starts
from jaxmc.tuning.step_size import StepSizeSearch

_DRAWS_PER_WARMUP = 300
_HISTORY_DRAWS = _HISTORY_CHAINS = 512
_HISTORY_NUMBERS = 2**23


class EuclideanTuner(Tuner):
    """Tunes the settings of a `EuclideanKernel` that were left open, pooled over chains.

    Attributes:
        unset: The names of those settings.
        form: The form of the metric.
        may_change_form: Whether an untraced run may move to a richer form.
        is_alone: Whether no other kernel moves the chains.
        scale: The scale of each coordinate.
        draws: Recent coordinates, `[row, chain, d]`.
        gradients: Their gradients, if the kernel computes them.
        kept_rows: How many rows outlast their window, because a dense fit needs them all.
        wants_rows: Whether a window that fills all rows would show how rich a metric is needed.
        tallies: This window's steps, and over them the sums of the share of chains that hit a
            wall, the share that failed in the open, and the mean trajectory length.
    """

    unset: frozenset[str] = static()
    form: Form = static(default=Form("diagonal"))
    may_change_form: bool = static(default=True)
    is_alone: bool = static(default=True)
    search: Any = None
    scale: Any = None
    draws: Any = None
    gradients: Any = None
    kept_rows: Any = None
    wants_rows: Any = None
    tallies: Any = None
    own_gradients: Any = None

    @property
    def rows(self) -> int:
        return len(self.draws)

    @property
    def num_gradients(self) -> Any:
        return self.own_gradients

    @property
    def extra_window(self) -> Window | None:
        thin = self.kernel.steps_per_draw(len(self.scale))
        return Window(0, self.rows * thin, thin, Stage.LAST_FIT) if self.wants_rows else None

    def as_part(self, same_structure: bool = False) -> Self:
        return self.replace(is_alone=False, may_change_form=not same_structure)

    def observe(self, target: Target, position: PyTree) -> Point:
        view = richest_view(target, position)
        return view.evaluate(view.space.unconstrain(position))

    def default_length(self, states: Point) -> int:
        return _DRAWS_PER_WARMUP * self.kernel.steps_per_draw(len(self.scale))

    def begin(self, seed: Array, target: Target, states: Point, exact: bool) -> tuple[Self, PyTree]:
        view = richest_view(target, take(states.position, 0))
        starts = find_starts(seed, view, states.coordinates, exact)
        positions = states.position if exact else starts.positions(view)
        return self.started(starts, states), positions

    def started(self, starts: Starts, states: Point) -> Self:
        """The first settings, from what the search found. Only the shapes of `states` count."""
        (chains, size), dtype = states.coordinates.shape, states.coordinates.dtype
        state = take(states, 0)
        form = Form.from_shape(self.kernel.metric, size)
        chains = min(chains, max(_HISTORY_CHAINS, min(size, MAYBE_DENSE)))
        history = jnp.zeros((history_rows(chains, size), chains, size), dtype)
        kernel = self.kernel.with_defaults(state)
        if "metric" in self.unset:
            metric = form.build(unstretched(starts.scale), "step_size" not in self.unset)
            kernel = kernel.replace(metric=metric)
        tuner = self.replace(
            kernel=kernel.with_length(self.unset, None),
            form=form,
            may_change_form=self.may_change_form
            and self.kernel.metric is None
            and form.name == "diagonal",
            search=StepSizeSearch.start(jnp.zeros((), dtype)),
            scale=starts.scale,
            draws=history,
            gradients=None if states.gradient is None else history,
            kept_rows=jnp.int32(0),
            wants_rows=jnp.bool_(False),
            tallies=jnp.zeros(4, dtype),
            own_gradients=starts.num_gradients,
        )
        return tuner._uniformly_typed()

    def entering(self, window: Window) -> Self:
        is_extra = self.wants_rows & (window.stage == int(Stage.LAST_FIT))
        return self.replace(
            kernel=self.kernel.hurried((window.stage <= int(Stage.LAST_ROUGH)) | is_extra)
        )

    def after_step(self, info: Info) -> Self:
        dtype = self.scale.dtype
        at_wall = (info.faults & int(Fault.ZERO_DENSITY | Fault.NAN_DENSITY)) > 0
        is_blind = (info.faults & int(Fault.NAN_GRADIENT)) > 0
        failed = self.kernel.failed(info) & ~(at_wall | is_blind)
        gradients = 0 * info.faults if info.num_gradients is None else info.num_gradients
        terms = [jnp.ones_like(at_wall), at_wall, failed, gradients * self.kernel.step_size]
        shares = jnp.stack(terms).mean(1, dtype=dtype)
        tuner = self.replace(tallies=self.tallies + shares)
        if "step_size" not in self.unset:
            return tuner
        error = info.acceptance_rate.mean(dtype=dtype) - self.kernel.target_acceptance
        # Where there is no gradient, the energy error does not shrink with the step.
        is_short = self.kernel.step_size < 0.1 * self.kernel.default_step_size(len(self.scale))
        error = jnp.where(is_short & is_blind.any(), jnp.maximum(error, 0), error)
        search, step_size = self.search.update(self.kernel.step_size, error)
        return tuner.replace(search=search, kernel=self.kernel.replace(step_size=step_size))

    def after_row(self, row: Array, target: Target, states: Point) -> Self:
        kept = self.draws.shape[1]  # of very many chains, some that are far apart
        draws, gradients = jax.tree.map(
            lambda rows, new: lax.dynamic_update_index_in_dim(
                rows, new[:: len(new) // kept][:kept], row, 0
            ),
            (self.draws, self.gradients),
            (states.coordinates, states.gradient),
        )
        return self.replace(draws=draws, gradients=gradients)

    def after_window(self, target: Target, states: Point, window: Window) -> Self:
        tuner = self if is_traced(self) else jax.tree.map(np.asarray, self)
        with np.errstate(all="ignore"), full_precision():
            tuner, history = tuner._history(target, states, window)
            if "metric" in self.unset:
                tuner = tuner._fit_metric(history, window)
            tuner = tuner._next_window(history, window, new_form=tuner.form != self.form)
        return tuner._uniformly_typed()

    def finish(self, given: Any) -> Any:
        return given.replace(**{name: getattr(self.kernel, name) for name in self.unset})

    def handed_to(self, kernel: Any) -> "EuclideanTuner":
        """Untraced only: the tuner of another kernel, which goes on from this one's metric."""
        shared = {field.name: vars(self)[field.name] for field in fields(EuclideanTuner)}
        tuner, size = kernel.tuner(), len(self.scale)
        first = {
            "metric": self.kernel.metric,
            "step_size": kernel.default_step_size(size),
            "target_acceptance": kernel.default_acceptance(size),
        }
        kernel = kernel.replace(**{name: first[name] for name in first.keys() & tuner.unset})
        own = {
            "kernel": kernel.with_length(tuner.unset, None),
            "unset": tuner.unset,
            "search": StepSizeSearch.start(0 * self.search.reversals),
        }
        return tuner.replace(**shared | own)._uniformly_typed()

    def _uniformly_typed(self) -> Self:
        """NumPy widens types and JAX weakens them, and either would compile the loop again."""
        xp, dtypes = namespace(self), {"f": self.draws.dtype, "i": np.int32, "b": np.bool_}
        return jax.tree.map(lambda x: xp.asarray(x, dtypes[xp.asarray(x).dtype.kind]), self)

    def _history(self, target: Target, states: Point, window: Window) -> tuple[Self, History]:
        xp, (rows, chains, size) = namespace(self), self.draws.shape
        filled = xp.clip(window.rows, self.kept_rows, rows)
        gradients, cost = self.gradients, 0
        if gradients is None and "metric" in self.unset:
            gradients, cost = call(_gradients_at, target, states.position, self.draws, filled)
        gradients = xp.zeros_like(self.draws) if gradients is None else xp.asarray(gradients)
        rows = filled if xp is np else rows
        history = History(
            draws=self.draws[:rows].reshape(-1, size),
            gradients=xp.nan_to_num(gradients[:rows], posinf=0, neginf=0).reshape(-1, size),
            used=xp.arange(rows * chains) < filled * chains,
            walled=self.tallies[1] > 0.05 * self.tallies[0],
            is_local=not self.is_alone,
        )
        return self.replace(own_gradients=self.own_gradients + xp.asarray(cost, xp.int32)), history

    def _fit_metric(self, history: History, window: Window) -> Self:
        xp, form = namespace(self), self.form
        history = history.tamed(self.scale) if self.kernel.adapts_locally else history
        scale = fit_scale(history, self.scale)
        # Where nothing moved, the shrinking step size is all that is known of the scale.
        shrink = xp.minimum(self.kernel.step_size / self.kernel.default_step_size(len(scale)), 1)
        scale = xp.where(scale > 0, scale, self.scale * shrink)

        tuner, choose = self, False
        if self.may_change_form and xp is np:
            # A dense fit in many dimensions needs more draws than the planned windows give.
            needs_more = 3 * len(scale) // 2 > _HISTORY_DRAWS and len(scale) <= MAYBE_DENSE
            scout = window.stage == Stage.LAST_ROUGH and needs_more
            tuner = self.replace(wants_rows=np.bool_(scout and is_anisotropic(history, scale)))
            choose = window.stage == Stage.LAST_FIT and is_anisotropic(history, scale)
        needs_directions = choose or form.name != "diagonal"
        last = None if self.kernel.uses_gradient else self.kernel.metric
        fitted = fit_directions(history, scale, last) if needs_directions else unstretched(scale)
        if choose:
            form = Form.from_fit(fitted)
            kept = max(window.rows, self.kept_rows) if form.name == "dense" else 0
            tuner = tuner.replace(kept_rows=np.int32(kept))
        metric = form.build(fitted, unit_volume="step_size" not in self.unset)
        return tuner.replace(kernel=self.kernel.replace(metric=metric), form=form, scale=scale)

    def _next_window(self, history: History, window: Window, new_form: bool) -> Self:
        xp, kernel, (steps, _, failures, lengths) = namespace(self), self.kernel, self.tallies
        dtype, was_rough = self.scale.dtype, window.stage <= int(Stage.LAST_ROUGH)
        # After a large change of metric, the old step size means nothing.
        restart = (window.stage == int(Stage.ROUGH)) | new_form
        if {"metric", "step_size"} <= self.unset:
            default = kernel.default_step_size(len(self.scale))
            kernel = kernel.replace(step_size=xp.where(restart, default, kernel.step_size))
        if "target_acceptance" in self.unset:
            goal = kernel.cautious_acceptance(xp.where(was_rough, 0, failures / steps))
            kernel = kernel.replace(target_acceptance=goal)

        chains = self.draws.shape[1]
        mixing = Mixing(
            history.draws, history.used, chains, kernel.metric, lengths / steps, window, new_form
        )
        return self.replace(
            kernel=kernel.with_length(self.unset, mixing._replace(is_alone=self.is_alone)),
            search=StepSizeSearch.start(xp.where(restart, 0, 3).astype(dtype)),
            tallies=xp.zeros_like(self.tallies),
        )


def history_rows(chains: int, size: int) -> int:
    """Enough draws for a dense metric where one may be fitted, in bounded memory."""
    if size <= MAYBE_DENSE:
        draws = max(_HISTORY_DRAWS, 3 * size // 2)
    else:
        draws = min(_HISTORY_DRAWS, _HISTORY_NUMBERS // size)
    return max(4, -(-draws // chains))


def _gradients_at(target: Target, positions: PyTree, draws: Array, rows: Array) -> tuple[Any, Any]:
    """For a kernel without gradients: those at the first `rows` of the draws, and their number."""
    view = richest_view(target, take(positions, 0))
    if not isinstance(view, Differentiated):
        return None, 0
    of_row: Callable[[Array], Array] = jax.vmap(lambda x: view.evaluate(x).gradient)
    gradients = lax.fori_loop(
        0, rows, lambda i, g: g.at[i].set(of_row(draws[i])), jnp.zeros_like(draws)
    )
    return gradients, rows * draws.shape[1]
