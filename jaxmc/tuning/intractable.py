"""Warm-up for kernels that simulate data, and so have no gradient to go by."""

from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxmc.core.arrays import Array, PyTree, is_traced, namespace, select, take
from jaxmc.core.errors import SamplingError
from jaxmc.core.info import Info
from jaxmc.core.program import call
from jaxmc.core.space import Space
from jaxmc.core.target import Point, Target
from jaxmc.core.tuner import Stage, Window
from jaxmc.tuning.euclidean import EuclideanTuner

# With nothing to go by, chains start about this far from the user's start, in coordinates.
_LEASH = 0.25
# The inner steps double at the first of these scores, and a run is reported above the second.
_SUSPECT, BIASED = 3.0, 4.0
_FIRST_SWEEPS, _MOST_SWEEPS = 4, 1024
# The test can miss a bias of a tenth of a standard deviation, so sampling takes longer chains.
_MARGIN = 4
_FEWEST_PAIRS, _STILL_PAIRS = 32, 512


class SimulationTuner(EuclideanTuner):
    """Finds starts on the target's `guide`, and fits the metric to the draws alone."""

    def begin(self, seed: Array, target: Any, states: Point, exact: bool) -> tuple[Self, PyTree]:
        first = take(states, 0)
        guide = target.guide(first.position) or _leashed(target.known, first.coordinates)
        tuner = self.replace(kernel=self.kernel.replace(stage=jnp.int32(Stage.ROUGH)))
        return super(SimulationTuner, tuner).begin(seed, guide, states, exact)

    def entering(self, window: Window) -> Self:
        return self.replace(kernel=self.kernel.replace(stage=jnp.int32(window.stage)))

    def after_window(self, target: Target, states: Any, window: Window) -> Self:
        if hasattr(states, "is_stopped") and not is_traced(states):
            for problem in self.kernel.breakdown(states).problems():
                raise SamplingError(str(problem))
        return super().after_window(target, states, window)

    def finish(self, given: Any) -> Any:
        return super().finish(given).replace(stage=None)


def _leashed(known: Target, origin: Array) -> Target:
    """A narrow normal around `origin`, cut to where the known part of the density is finite."""

    def density(position: PyTree) -> Array:
        space = known.space(position)
        coordinates = space.unconstrain(position)
        log_jacobian = space.constrain(coordinates)[1]
        value = -(((coordinates - origin) / _LEASH) ** 2).sum() / 2
        value = value if log_jacobian is None else value - log_jacobian
        is_allowed = jnp.isfinite(known(jax.lax.stop_gradient(position)))
        return jnp.where(is_allowed, value, -jnp.inf)

    return Target(density, constraints=known.constraints)


class AnchorTuner(SimulationTuner):
    """Also moves an open `anchor` to the mean of each window."""

    def begin(self, seed: Array, target: Any, states: Point, exact: bool) -> tuple[Self, PyTree]:
        tuner, positions = super().begin(seed, target, states, exact)
        if "anchor" in self.unset:
            anchor = take(positions, 0)
            tuner = tuner.replace(kernel=tuner.kernel.replace(anchor=anchor))
        return tuner, positions

    def after_step(self, info: Info) -> Self:
        return super().after_step(info.replace(acceptance_rate=info.extras["exchange_acceptance"]))

    def after_window(self, target: Target, states: Point, window: Window) -> Self:
        tuner = self
        if "anchor" in self.unset:
            space = target.space(self.kernel.anchor)
            anchor = call(_mean_position, space, self.draws, window.rows)
            tuner = self.replace(kernel=self.kernel.replace(anchor=anchor))
        return super(AnchorTuner, tuner).after_window(target, states, window)


def _mean_position(space: Space, draws: Array, rows: Array) -> PyTree:
    is_filled = jnp.arange(len(draws))[:, None, None] < rows
    return space.constrain(draws.mean((0, 1), where=is_filled))[0]


class DoublingTuner(SimulationTuner):
    """Also compares two lengths of the inner chain, and doubles an open `steps` while they differ.

    Open steps are compared with half as many, and sampling takes `_MARGIN` times those that passed.

    Attributes:
        most_steps: The limit of open steps in warm-up.
        margin: The factor on them that is still to be applied.
        sums: Since the last doubling, the number of pairs, of those that left the data, and the
            sums of their gains and of the squares of those.
    """

    most_steps: Any = None
    margin: Any = None
    sums: Any = None

    def begin(self, seed: Array, target: Any, states: Point, exact: bool) -> tuple[Self, PyTree]:
        sweep = target.inspected(take(states.position, 0), self.kernel.sweep)
        steps = jnp.int32(_FIRST_SWEEPS * sweep if "steps" in self.unset else self.kernel.steps)
        tuner = self.replace(
            kernel=self.kernel.replace(steps=steps, rival_steps=steps, bias_score=jnp.zeros(())),
            most_steps=jnp.int32(min(_MOST_SWEEPS * sweep, 2**27)),
            margin=jnp.int32(_MARGIN if "steps" in self.unset else 1),
            sums=jnp.zeros(4),
        )
        return super(DoublingTuner, tuner).begin(seed, target, states, exact)

    def entering(self, window: Window) -> Self:
        tuner = super().entering(window)
        factor = jnp.where(window.stage == int(Stage.SAMPLE), self.margin, 1)
        kernel = tuner.kernel.replace(steps=tuner.kernel.steps * factor)
        return tuner.replace(kernel=self._with_rival(kernel), margin=self.margin // factor)

    def after_step(self, info: Info) -> Self:
        tuner, gains = super().after_step(info), info.extras["doubling_gain"]
        kernel, is_tried = tuner.kernel, jnp.isfinite(info.log_density) & (info.faults == 0)
        terms = jnp.stack([is_tried, info.extras["has_moved"], gains, gains**2])
        pairs, moved, total, squares = sums = self.sums + terms.sum(1, dtype=self.sums.dtype)
        score = jnp.where(moved >= _FEWEST_PAIRS, total / jnp.sqrt(jnp.maximum(squares, 1e-6)), 0)
        score = jnp.where((pairs >= _STILL_PAIRS) & (moved == 0), jnp.inf, score)
        if "steps" in self.unset:
            doubles = (score > _SUSPECT) & (kernel.steps < self.most_steps)
            kernel = self._with_rival(kernel.replace(steps=kernel.steps * (1 + doubles)))
            sums, score = (jnp.where(doubles, 0, x) for x in (sums, score))
        return tuner.replace(kernel=kernel.replace(bias_score=score), sums=sums)

    def finish(self, given: Any) -> Any:
        return super().finish(given).replace(rival_steps=None, bias_score=self.kernel.bias_score)

    def _with_rival(self, kernel: Any) -> Any:
        rival = kernel.steps // 2 if "steps" in self.unset else 2 * kernel.steps
        is_warming = kernel.stage < int(Stage.SAMPLE)
        return kernel.replace(rival_steps=jnp.where(is_warming, rival, kernel.steps))


class JumpLengthTuner(SimulationTuner):
    """Tunes the step size by how much shorter the accepted jumps are than the proposed ones.

    On a normal target, the step that moves furthest on average has accepted jumps whose mean square
    is `d / (d + 2)` of that proposed. This holds however many proposals are lost at random.

    Attributes:
        has_moved: Whether any chain has moved in this window.
    """

    has_moved: Any = False

    def after_step(self, info: Info) -> Self:
        size, count = len(self.scale), info.accepted.sum()
        excess = jnp.where(info.accepted, info.extras["jump"] - size / (size + 2), 0)
        error = jnp.clip(excess.sum() / jnp.maximum(count, 1) / 2, -1, 1)
        tuner = super().after_step(
            info.replace(acceptance_rate=self.kernel.target_acceptance + error)
        )
        search = select(count > 0, tuner.search, self.search)
        return tuner.replace(search=search, has_moved=self.has_moved | (count > 0))

    def after_window(self, target: Target, states: Point, window: Window) -> Self:
        xp, kernel = namespace(self), self.kernel
        if "step_size" in self.unset:
            step_size = xp.where(self.has_moved, kernel.step_size, kernel.step_size / 4)
            kernel = kernel.replace(step_size=step_size)
        tuner = self.replace(kernel=kernel, has_moved=xp.zeros_like(self.has_moved))
        return super(JumpLengthTuner, tuner).after_window(target, states, window)
