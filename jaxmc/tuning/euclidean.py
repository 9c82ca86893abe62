"""The warm-up of every kernel that has a step size and a metric."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmc.core.arrays import Array, PyTree, select
from jaxmc.core.info import Fault, Info
from jaxmc.core.metric import DiagonalMetric, LowRankMetric, Metric
from jaxmc.core.program import call
from jaxmc.core.struct import static
from jaxmc.core.target import Differentiated, Point, Target, richest_view
from jaxmc.core.tuner import Tuner, Window
from jaxmc.tuning import metric as fit
from jaxmc.tuning.starts import find_starts
from jaxmc.tuning.step_size import StepSizeSearch

# Up to this dimension the metric is dense unless the user says otherwise.
_ALWAYS_DENSE = 48
# Up to this dimension a survey gathers enough draws for a dense metric.
_SURVEY_DENSE = 2048
_MAX_DENSE = 8192
_LOW_RANK = 32
_MAX_RANK = 128


class EuclideanTuner(Tuner):
    """Tunes the settings of a `EuclideanKernel` that were left open, pooled over chains.

    Attributes:
        unset: The names of those settings.
        form: The form of metric to fit: "diagonal", "dense" or "low_rank".
        may_change_form: Whether a survey may choose a richer form.
        rank: The most directions of a low-rank metric.
        scale: The scale of each coordinate.
        draws: This window's coordinates, `[row, chain, d]`.
        gradients: Their gradients, if the kernel computes them.
        tallies: This window's steps, and the sums of its shares of chains that hit a wall and
            that failed in the open.
    """

    unset: frozenset[str] = static()
    form: str = "diagonal"
    may_change_form: bool = static(False)
    rank: int = static(_LOW_RANK)
    search: Any = None
    scale: Any = None
    draws: Any = None
    gradients: Any = None
    tallies: Any = None
    own_gradients: Any = 0

    @property
    def rows(self) -> int:
        return len(self.draws)

    @property
    def num_gradients(self) -> Any:
        return self.own_gradients

    def default_length(self, states: Point) -> int:
        return 300 * self.kernel.steps_per_draw(states.coordinates.shape[1])

    def begin(self, seed: Array, target: Target, states: Point, exact: bool) -> tuple[Self, PyTree]:
        (chains, size), dtype = states.coordinates.shape, states.coordinates.dtype
        state = jax.tree.map(lambda x: x[0], states)
        view = richest_view(target, state.position)
        starts = find_starts(seed, view, states.coordinates, exact)
        positions = (
            states.position if exact else jax.vmap(view.space.constrain)(starts.coordinates)[0]
        )

        asked = self.kernel.metric
        form = asked if isinstance(asked, str) else "dense" if size <= _ALWAYS_DENSE else "diagonal"
        if form == "dense" and size > _MAX_DENSE:
            raise ValueError(
                f"metric='dense' is limited to {_MAX_DENSE} dimensions, and this target has "
                f"{size}. Use 'low_rank' or 'diagonal'."
            )
        history = jnp.zeros((_history_rows(chains, size), chains, size), dtype)
        tuner = self.replace(
            kernel=self.kernel.with_defaults(state),
            form=form,
            may_change_form=asked is None and form == "diagonal",
            search=StepSizeSearch.start(jnp.zeros((), dtype)),
            scale=starts.scale,
            draws=history,
            gradients=None if states.gradient is None else history,
            tallies=jnp.zeros(3, dtype),
            own_gradients=starts.num_gradients,
        )
        if "metric" in self.unset:
            rank = tuner._rank
            flat = LowRankMetric(
                starts.scale, jnp.zeros((rank, size), dtype), jnp.ones(rank, dtype)
            )
            tuner = tuner._with_metric(flat)
        return tuner._for_next_window(rough=jnp.bool_(True), reach=lambda: 1.0), positions

    def after_step(self, info: Info) -> Self:
        dtype = self.scale.dtype
        at_wall = (info.faults & int(Fault.ZERO_DENSITY | Fault.NAN_DENSITY)) > 0
        failed = self.kernel.failed(info) & ~at_wall
        shares = jnp.stack([jnp.ones_like(at_wall), at_wall, failed]).mean(1, dtype=dtype)
        tuner = self.replace(tallies=self.tallies + shares)
        if "step_size" not in self.unset:
            return tuner
        error = info.acceptance_rate.mean(dtype=dtype) - self.kernel.target_acceptance
        search, step_size = self.search.update(self.kernel.step_size, error)
        return tuner.replace(search=search, kernel=self.kernel.replace(step_size=step_size))

    def after_row(self, row: Array, states: Point) -> Self:
        draws, gradients = jax.tree.map(
            lambda rows, new: lax.dynamic_update_index_in_dim(rows, new, row, 0),
            (self.draws, self.gradients),
            (states.coordinates, states.gradient),
        )
        return self.replace(draws=draws, gradients=gradients)

    def after_window(self, target: Target, states: Point, window: Window) -> Self:
        tuner, history = self._history(target, states, window)
        if "metric" in self.unset:
            tuner = tuner._with_scale(history)
            richer = self.form != "diagonal"
            tuner = tuner._with_metric(fit.fit_directions(history, tuner.scale) if richer else None)
        return tuner._close_window(history, window.rough)

    def wants_survey(self, target: Target, states: Point, window: Window) -> bool:
        return self.may_change_form and bool(call(_anisotropy, self, target, states, window) > 3)

    def for_survey(self) -> Self:
        return call(_for_survey, self)

    def after_survey(self, target: Target, states: Point, window: Window) -> Self:
        tuner, history, full = call(_survey, self, target, states, window)
        logs, size = np.log(np.asarray(full.stretch)), len(full.scale)
        needed = int((np.abs(logs) > math.log(1.6)).sum())
        if np.ptp(logs) < math.log(4):
            tuner = tuner.replace(form="diagonal")
        elif needed > min(size // 4, _MAX_RANK) and size <= _SURVEY_DENSE:
            tuner = tuner.replace(form="dense")
        else:
            # Few distinct ranks mean few distinct programs to compile.
            rank = min(max(4, 2 ** (needed - 1).bit_length()), _MAX_RANK)
            tuner = tuner.replace(form="low_rank", rank=rank)
        return call(_adopt, tuner, history, full)

    def finish(self, given: Any) -> Any:
        return given.replace(**{name: getattr(self.kernel, name) for name in self.unset})

    @property
    def _rank(self) -> int:
        rows, chains, size = self.draws.shape
        return min(self.rank, size, 2 * rows * chains)

    def _history(self, target: Target, states: Point, window: Window) -> tuple[Self, fit.History]:
        rows, chains, size = self.draws.shape
        tuner, gradients = self, self.gradients
        if gradients is None:
            gradients = jnp.zeros_like(self.draws)
            view = richest_view(target, jax.tree.map(lambda x: x[0], states.position))
            if isinstance(view, Differentiated) and "metric" in self.unset:
                of_row = jax.vmap(lambda x: view.evaluate(x).gradient)
                gradients = lax.fori_loop(
                    0, window.rows, lambda i, g: g.at[i].set(of_row(self.draws[i])), gradients
                )
                tuner = self.replace(own_gradients=self.own_gradients + window.rows * chains)
        return tuner, fit.History(
            draws=self.draws.reshape(-1, size),
            gradients=jnp.where(jnp.isfinite(gradients), gradients, 0).reshape(-1, size),
            used=jnp.arange(rows * chains) < window.rows * chains,
            walled=self.tallies[1] > 0.05 * self.tallies[0],
        )

    def _with_scale(self, history: fit.History) -> Self:
        scale = fit.fit_scale(history, self.scale)
        # Where nothing moved, the shrinking step size is all that is known of the scale.
        shrink = jnp.minimum(self.kernel.step_size / self._default_step_size, 1)
        return self.replace(scale=jnp.where(scale > 0, scale, self.scale * shrink))

    def _with_metric(self, full: LowRankMetric | None) -> Self:
        if full is not None and self.form == "low_rank":
            full = fit.strongest(full, self._rank)
        scale = self.scale
        if "step_size" not in self.unset:
            # The user's step size keeps its meaning if the metric changes shape and not volume.
            stretch = 0 if full is None or self.form == "diagonal" else jnp.log(full.stretch).sum()
            scale = scale / jnp.exp(jnp.log(scale).mean() + stretch / len(scale))
        metric: Metric = DiagonalMetric(scale)
        if full is not None and self.form != "diagonal":
            full = full.replace(scale=scale)
            metric = fit.as_dense(full) if self.form == "dense" else full
        return self.replace(kernel=self.kernel.replace(metric=metric))

    def _close_window(self, history: fit.History, rough: Array) -> Self:
        kernel, (steps, _, failures) = self.kernel, self.tallies
        if {"metric", "step_size"} <= self.unset:
            # An early metric may be far from the last, and the old step size then means nothing.
            step_size = jnp.where(rough, self._default_step_size, kernel.step_size)
            kernel = kernel.replace(step_size=step_size)
        if "target_acceptance" in self.unset:
            cautious = kernel.cautious_acceptance(failures / steps)
            kernel = kernel.replace(
                target_acceptance=select(rough, kernel.target_acceptance, cautious)
            )

        def reach() -> Array:
            return fit.widest_spread(jax.vmap(kernel.metric.whiten)(history.draws), history.used)

        return self.replace(kernel=kernel)._for_next_window(rough, reach)

    def _for_next_window(self, rough: Array, reach: Any) -> Self:
        return self.replace(
            kernel=self.kernel.with_length(self.unset, rough, reach),
            search=StepSizeSearch.start(jnp.where(rough, 0, 3).astype(self.scale.dtype)),
            tallies=jnp.zeros_like(self.tallies),
        )

    @property
    def _default_step_size(self) -> float:
        return self.kernel.default_step_size(self.draws.shape[2])


def _history_rows(chains: int, size: int) -> int:
    """Enough draws for a dense metric where one may be fitted, in bounded memory."""
    draws = max(512, 3 * size // 2) if size <= _SURVEY_DENSE else min(512, 2**23 // size)
    return max(4, -(-draws // chains))


def _anisotropy(tuner: EuclideanTuner, target: Target, states: Point, window: Window) -> Array:
    """About the ratio of the widest to the narrowest direction that a diagonal metric leaves."""
    tuner, history = tuner._history(target, states, window)
    scaled = history.scaled(tuner._with_scale(history).scale)
    widest, steepest = (fit.widest_spread(x, history.used) for x in scaled[:2])
    return widest * jnp.maximum(steepest, 1)


def _for_survey(tuner: EuclideanTuner) -> EuclideanTuner:
    return tuner.replace(kernel=tuner.kernel.with_length(frozenset(), jnp.bool_(True), None))


def _survey(
    tuner: EuclideanTuner, target: Target, states: Point, window: Window
) -> tuple[EuclideanTuner, fit.History, LowRankMetric]:
    tuner, history = tuner._history(target, states, window)
    tuner = tuner._with_scale(history)
    return tuner, history, fit.fit_directions(history, tuner.scale)


def _adopt(tuner: EuclideanTuner, history: fit.History, full: LowRankMetric) -> EuclideanTuner:
    tuner = tuner._with_metric(full)._close_window(history, rough=jnp.bool_(True))
    return tuner.replace(kernel=tuner.kernel.with_length(frozenset(), jnp.bool_(False), None))
