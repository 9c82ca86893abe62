"""A short warm-up for many chains, whose states at one step already show the target's shape."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from jaxmc.core.arrays import namespace
from jaxmc.core.info import Info
from jaxmc.core.target import Point, Target
from jaxmc.core.tuner import Stage, Window
from jaxmc.tuning.euclidean import EuclideanTuner
from jaxmc.tuning.mixing import persistence_across_chains
from jaxmc.tuning.starts import Starts

_ENOUGH_CHAINS = 64
_STEPS, _MOST_STEPS = 100, 1000
# An untraced warm-up goes on until it has lasted this many correlation times.
_TIMES = 10
_DENSE_SIZE, _CHAINS_PER_DIMENSION = 128, 4
# After the windows that hold these steps, an untraced run may leave the diagonal metric.
_REVIEWS = (8, 32)
# During these first steps, trajectories stay short while this share of the chains is far down.
_DESCENT_STEPS, _STRAGGLERS = 8, 0.02


class EnsembleTuner(EuclideanTuner):
    """`EuclideanTuner` in windows of a few steps, if the chains are many. If not, it is the same.

    Attributes:
        missing_steps: How much longer the warm-up should be, for chains that mix slowly.
    """

    missing_steps: Any = None

    @property
    def is_pooled(self) -> bool:
        """Whether one step of all chains gives statistics that are sharp enough to tune by."""
        return self.is_alone and self.draws.shape[1] >= _ENOUGH_CHAINS

    @property
    def extra_window(self) -> Window | None:
        if steps := int(self.missing_steps):
            return Window(0, steps, -(-steps // self.rows), Stage.FIT)
        return super().extra_window

    def default_length(self, states: Point) -> int:
        return _STEPS if self.is_pooled else super().default_length(states)

    def started(self, starts: Starts, states: Point) -> Self:
        chains, size = states.coordinates.shape
        tuner = self.replace(missing_steps=jnp.int32(0))
        if self.kernel.metric is None and size <= min(_DENSE_SIZE, chains // _CHAINS_PER_DIMENSION):
            tuner = tuner.replace(kernel=self.kernel.replace(metric="dense"))
        tuner = super(EnsembleTuner, tuner).started(starts, states)
        if tuner.is_pooled and "step_size" in self.unset:
            # A short first step costs one more; a long one throws stragglers past the bulk.
            return tuner.replace(kernel=tuner.kernel.replace(step_size=tuner.kernel.step_size / 3))
        return tuner

    def entering(self, window: Window) -> Self:
        tuner = super().entering(window)
        floor = jnp.where(window.stage < int(Stage.SETTLE), tuner.kernel.floor, -jnp.inf)
        return tuner.replace(kernel=tuner.kernel.replace(floor=floor))

    def after_step(self, info: Info) -> Self:
        tuner, kernel = super().after_step(info), self.kernel
        if not (self.is_pooled and "step_size" in self.unset):
            return tuner
        # The rejection rate grows as the square of the step size or faster.
        rejection = 1 - info.acceptance_rate.mean(dtype=self.scale.dtype)
        ratio = (1 - kernel.target_acceptance) / jnp.maximum(rejection, 1e-6)
        gain = 0.35 / (1 + self.tallies[0] / 4)  # so that a long window averages its noise
        factor = jnp.where(rejection > 0.95, 0.3, jnp.minimum(ratio**gain, 2))
        step_size = jnp.clip(kernel.step_size * factor, 1e-15, 1e15)
        # Failures of a step size that is about to shrink anyway are no reason for more caution.
        failures = jnp.where(ratio < 0.6, self.tallies[2], tuner.tallies[2])
        return tuner.replace(
            kernel=tuner.kernel.replace(step_size=step_size),
            tallies=tuner.tallies.at[2].set(failures),
        )

    def after_window(self, target: Target, states: Point, window: Window) -> Self:
        if not self.is_pooled:
            return super().after_window(target, states, window)
        xp, reviewed = namespace(self, window), window
        is_review = xp is np and any(window.start <= step < window.stop for step in _REVIEWS)
        if is_review and self.form.name == "diagonal":
            reviewed = window._replace(stage=np.int32(Stage.LAST_FIT))
        tuner = super().after_window(target, states, reviewed)
        heights = xp.asarray(states.log_density)
        heights = heights + (0 if states.log_jacobian is None else xp.asarray(states.log_jacobian))
        floor = xp.sort(heights)[-len(heights) // 10] - (10 + 3 * len(self.scale) ** 0.5)
        kernel = tuner.kernel.replace(floor=floor)
        if "num_steps" in self.unset:
            # A long flight would turn a straggler's excess energy into distance.
            is_early = ((heights < floor).mean() > _STRAGGLERS) & (window.stop < _DESCENT_STEPS)
            # Where walls do the rejecting, more and shorter steps would gain nothing.
            steps, at_wall = xp.asarray(self.tallies)[:2]
            is_walled = at_wall > steps * (1 - xp.asarray(self.kernel.target_acceptance)) / 2
            limit = xp.where(is_early | is_walled, self.kernel.num_steps, kernel.num_steps)
            kernel = kernel.replace(num_steps=xp.minimum(kernel.num_steps, limit))
        if xp is np:
            tuner = tuner.replace(missing_steps=self._missing_steps(window))
        return tuner.replace(kernel=kernel)._uniformly_typed()

    def _missing_steps(self, window: Window) -> int:
        if window.stage != Stage.LAST_FIT or window.stop < _STEPS // 2:
            return 0
        rate = 1 - float(persistence_across_chains(np.asarray(self.draws), window))
        return max(0, round(_TIMES / max(rate, _TIMES / _MOST_STEPS)) - _STEPS)
