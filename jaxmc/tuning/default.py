"""The warm-up for `kernel=None`, which changes the kernel if the target turns out to need it."""

import functools
from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from jaxmc.core.arrays import Array, PyTree, is_traced, namespace, take
from jaxmc.core.info import Info
from jaxmc.core.program import Options, call
from jaxmc.core.struct import static
from jaxmc.core.target import Point, Target, richest_view
from jaxmc.core.tuner import Stage, Tuner, Window
from jaxmc.tuning.climbing import Spot
from jaxmc.tuning.jumps import JumpTuner, ModeMap, map_modes
from jaxmc.tuning.mixing import persistence
from jaxmc.tuning.runaway import rises_outwards
from jaxmc.tuning.scouts import is_out_of_reach
from jaxmc.tuning.starts import Starts, find_starts
from jaxmc.tuning.strain import Strain
from jaxmc.tuning.wrapping import WrappingTuner

# A fit underrates a mode's mass more often in many dimensions.
_NEGLIGIBLE, _NEGLIGIBLE_PER_DIMENSION = 8.0, 0.1
# Where NUTS's settings are kept, only a step that is on its way to diverging is halved.
_GUARDED_ERROR = 5.0
# A new kernel's metric is fitted over this many steps, or the second if its chains move slowly.
_REFIT, _SLOW_REFIT, _SLOW = 128, 512, 0.8


class DefaultTuner(WrappingTuner):
    """Another kernel's tuner, with a look for modes before it and a watch for divergences.

    Only an untraced run can act on them. A traced one reports them as problems.

    Attributes:
        sturdy: The kernel to move to on divergences, with nothing set.
        jumps: The `ModeJumps` to go inside if there are several modes, with nothing set.
        is_sturdy: Whether the first has been done.
        sighting: What the scouts saw, unless it has been dealt with.
        strain: Since the rough windows.
        refit: The length of window that a new kernel's metric calls for, or zero; the longest last
            window that it has been fitted on; and the steps since then.
    """

    sturdy: Any = None
    jumps: Any = None
    is_sturdy: bool = static(default=False)
    seed: Any = None
    sighting: Any = None
    strain: Any = None
    refit: Any = None

    @property
    def missed_modes(self) -> Any:
        return None if self.sighting is None else self.sighting.has_rival

    @property
    def extra_window(self) -> Window | None:
        wanted, fitted, since = np.asarray(self.refit).tolist()
        if fitted < wanted:
            steps = wanted
        elif wanted and since < fitted // 2:
            steps = fitted // 2  # too short to be fitted on, so the step size settles
        elif fitted and self.strain.diverges and not self.is_sturdy:
            steps = 1  # the kernel can change only at the end of a window that is fitted
        else:
            return self.inner.extra_window
        return Window(0, steps, -(-steps // self.rows), Stage.LAST_FIT)

    def begin(self, seed: Array, target: Target, states: Point, exact: bool) -> tuple[Self, PyTree]:
        view = richest_view(target, take(states.position, 0))
        starts = find_starts(seed, view, states.coordinates, exact, scout=True)
        tuner = self.around(self.inner.started(starts, states)).replace(
            own_gradients=jnp.int32(0),
            seed=seed,
            sighting=starts.sighting,
            strain=Strain.none(starts.scale.dtype),
            refit=jnp.zeros(3, jnp.int32),
        )
        moved = starts.positions(view)
        return tuner, states.position if exact else moved

    def revised(
        self, fresh: Tuner, target: Target, states: Point, positions: PyTree, options: Options
    ) -> tuple[Self, PyTree]:
        """Untraced only: the results of `begin`, once any second mode has been seen to.

        `fresh` is the inner tuner as it was before that, and `states` are the user's starts.
        """
        if not self.missed_modes:
            return self, positions
        run = functools.partial(call, options=options)
        modes, starts, moved = run(_search, self.seed, target, states, self.sighting.summits)
        size = states.coordinates.shape[1]
        least = np.exp(-_NEGLIGIBLE - _NEGLIGIBLE_PER_DIMENSION * size)
        if not np.isfinite(starts.scale).all():
            return self, positions
        tuner = self.replace(own_gradients=self.num_gradients, sighting=None)
        if np.asarray(modes.masses)[1] < least:
            return tuner.around(run(_started, fresh, starts, states)), moved
        return tuner._jumping(run(_started, fresh.as_part(), starts, states), modes), moved

    def after_step(self, info: Info) -> Self:
        strain = self.strain.after_step(info, self._local.kernel.failed(info))
        return super().after_step(info).replace(strain=strain)

    def after_window(self, target: Target, states: Point, window: Window) -> Self:
        if is_traced(self):
            return self._judged(super().after_window(target, states, window), states, window)
        if window.stage < Stage.LAST_FIT or self._local.wants_rows:
            tuner = super().after_window(target, states, window)
            is_rough = window.stage != Stage.FIT or self.is_pooled
            return tuner.replace(strain=Strain.none(self.strain.sums.dtype)) if is_rough else tuner

        steps, (wanted, fitted, since) = int(window.stop - window.start), np.asarray(self.refit)
        size, slowest = states.coordinates.shape[1], persistence(self._local.draws, window)
        if steps < fitted:
            tuner = self.replace(refit=np.array([wanted, fitted, since + steps], np.int32))
        else:
            tuner = self._judged(super().after_window(target, states, window), states, window)
            wanted = _SLOW_REFIT if wanted and slowest > _SLOW else wanted
            tuner = tuner.replace(refit=np.array([wanted, steps, 0], np.int32))
        if tuner.missed_modes and not self.missed_modes:
            tuner = tuner._jumping_late(target, states)
            if isinstance(tuner.rest, JumpTuner):
                return tuner
        is_at_risk = self.strain.may_diverge(size, slowest, self._local.kernel.target_acceptance)
        if self.is_sturdy or not (self.strain.diverges or is_at_risk):
            return tuner
        if call(rises_outwards, target, states):  # WALNUTS would climb it at great length
            return tuner.replace(strain=Strain.none(self.strain.sums.dtype))
        return tuner._sturdier(self.strain.is_funnel(size))

    def finish(self, given: Any) -> Any:
        given = self.sturdy if self.is_sturdy else given
        has_jumps = isinstance(self.rest, JumpTuner)
        return self.inner.finish(self.jumps.replace(kernel=given) if has_jumps else given)

    @property
    def _local(self) -> Any:
        """The tuner of the kernel that moves within a mode."""
        return self.inner.inner if isinstance(self.rest, JumpTuner) else self.inner

    def _sturdier(self, is_funnel: bool) -> Self:
        """Outside a funnel NUTS's settings are good, and need only a guard. Others start afresh."""
        old, sturdy, wanted = self._local.kernel, self.sturdy, _REFIT
        if not is_funnel and isinstance(sturdy, type(old)):
            kept = {name: getattr(old, name) for name in self._local.unset}
            sturdy, wanted = sturdy.replace(max_error=np.float32(_GUARDED_ERROR), **kept), 0
        elif not (is_funnel or self.strain.diverges):
            return self
        local = self._local.handed_to(sturdy)
        inner = self.inner.around(local) if isinstance(self.rest, JumpTuner) else local
        return self.around(inner).replace(
            sturdy=sturdy, is_sturdy=True, refit=np.array([wanted, 0, 0], np.int32)
        )

    def _judged(self, tuner: Self, states: Point, window: Window) -> Self:
        """`tuner`, told whether a doubtful top has proved to be out of the chains' reach."""
        seen, xp = self.sighting, namespace(self)
        is_due = window.stage == int(Stage.LAST_FIT)
        if seen is None or (xp is np and not (is_due and np.isfinite(seen.doubtful.value).all())):
            return tuner
        rows = (self.inner.draws, window.rows, tuner.kernel.metric)
        is_apart = is_due & is_out_of_reach(seen.doubtful, states, *rows)
        return tuner.replace(sighting=seen._replace(has_rival=seen.has_rival | is_apart))

    def _jumping(self, local: Tuner, modes: ModeMap) -> Self:
        jumps = JumpTuner(self.jumps.replace(modes=modes.trimmed()), own_gradients=np.int32(0))
        return self.around(jumps.around(local))

    def _jumping_late(self, target: Target, states: Point) -> Self:
        modes, starts, _ = call(_search, self.seed, target, states, self.sighting.doubtful)
        if not np.isfinite(starts.scale).all():
            return self
        cost = self.own_gradients + np.asarray(starts.num_gradients)
        tuner = self.replace(own_gradients=cost, sighting=None)
        if np.size(modes.trimmed().masses) == 1:
            return tuner
        return tuner._jumping(self.inner.as_part(), modes).replace(
            refit=np.array([_REFIT, 0, 0], np.int32), strain=Strain.none(self.strain.sums.dtype)
        )


def _search(
    seed: Array, target: Target, states: Point, seen: Spot
) -> tuple[ModeMap, Starts, PyTree]:
    view = richest_view(target, take(states.position, 0))
    modes, starts = map_modes(seed, view, states.coordinates, seen)
    return modes, starts, starts.positions(view)


def _started(tuner: Any, starts: Starts, states: Point) -> Tuner:
    return tuner.started(starts, states)
