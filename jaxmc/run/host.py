"""An untraced run: calls of the compiled loop, and what the host does between them.

Random numbers and tuning go by step number, so draws do not depend on where chunks end.
"""

import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxmc.core.arrays import PyTree
from jaxmc.core.target import Point
from jaxmc.core.ticking import Pace
from jaxmc.core.tuner import Stage, Tuner, Window
from jaxmc.run import pacing, sharding
from jaxmc.run.advance import Chunk, Counts
from jaxmc.run.batch import Job
from jaxmc.run.checkpoint.journal import Journal
from jaxmc.run.loop import compiled_loop, run_loop
from jaxmc.run.progress import Watch
from jaxmc.run.rows import Keeper
from jaxmc.run.schedule import Schedule

# The host gets control about this often, for the progress bar, checkpoints and Ctrl-C.
_CHUNK_SECONDS = 0.2
_FIRST_CHUNK_STEPS = 16
# Chains that tick freely wait for each other only where a chunk ends, so theirs are longer.
_FREE_STRETCH = 10


class HostLoop:
    """Holds a run's state between calls of the compiled loop.

    Attributes:
        step: How many steps each chain has taken.
        window: The window that is under way, if one is.
        counts: The `Counts` of warm-up and of sampling, stacked.
        keeper: Where the rows go, once there are any.
    """

    def __init__(
        self,
        job: Job,
        tuner: Tuner,
        states: Point,
        keeper_for: Callable[[PyTree, Point], Keeper],
        journal: Journal | None,
        watch: Watch,
    ) -> None:
        self.tuner, self.states, self.step = tuner, states, 0
        self.counts = np.zeros((2, len(Counts._fields), len(states.log_density)), np.int64)
        self.window: Window | None = None
        self.keeper: Keeper | None = None
        self._job, self._keeper_for, self._journal, self._watch = job, keeper_for, journal, watch
        # Even turns are the planned windows. An odd one lasts while the tuner wants extra ones.
        self._turn, self._shown, self._saved_step = 0, 0, 0
        self._chunk_steps = _FIRST_CHUNK_STEPS
        self._advance: Callable[..., Chunk] | None = None
        self._waiting: tuple[PyTree, int] | None = None

    @property
    def is_sampling(self) -> bool:
        return self.window is not None and self.window.stage == Stage.SAMPLE

    @property
    def sampled_steps(self) -> int:
        return self.step - self.window.start if self.window and self.is_sampling else 0

    def resume(self, draws: int) -> None:
        """Go to where the checkpoint is, if there is one."""
        if not self._journal:
            return
        for link in self._journal.milestones:
            self._restore(self._journal, link, draws)
            self._learn()
        if self._journal.latest:
            self._restore(self._journal, self._journal.latest, draws)
        self._watch.report(self._shown)

    def warm_up(self, schedule: Schedule) -> None:
        """Run the windows that are left, and learn from each."""
        while window := self.window or self._next_window(schedule):
            self.window = window
            while self.step < window.stop:
                self._run(window, min(window.stop - self.step, self._chunk_steps))
                if self._pause():
                    raise KeyboardInterrupt
            before = self._place(), self._state()
            if self._learn() and self._journal:
                self._journal.add_milestone(*before)

    def sample(self, draws: int, thin: int) -> Keeper:
        """Run with the kernel frozen, to the end or to a Ctrl-C."""
        origin = self.step - self.sampled_steps
        self.window = Window(origin, origin + draws * thin, thin, Stage.SAMPLE)
        while self.step < self.window.stop:
            # A chunk may end within a row. The next one then starts with that row.
            row, within = divmod(self.step - origin, thin)
            steps = min(self._chunk_steps, min(self._job.capacity, draws - row) * thin - within)
            window = Window(self.step - within, self.step + steps, thin, Stage.SAMPLE)
            self._waiting = self._run(window, steps), (within + steps) // thin
            if self._pause():
                break
        self._save()
        if not (self.keeper and self.keeper.count):
            raise KeyboardInterrupt
        return self.keeper

    def _next_window(self, schedule: Schedule) -> Window | None:
        window = self.tuner.extra_window if self._turn % 2 and schedule.may_extend else None
        if window is None:
            self._turn += self._turn % 2
            if self._turn == 2 * len(schedule.warmup):
                return None
            window = schedule.warmup[self._turn // 2]
        return window._replace(start=self.step, stop=self.step + window.stop - window.start)

    def _learn(self) -> bool:
        """End the window. Returns whether that changed the tuner's structure or shapes."""
        window, layout = self.window, _layout(self.tuner)
        self.window, self._turn = None, self._turn | 1
        if window and window.stage < Stage.SETTLE:
            self.tuner = self.tuner.after_window(self._job.target, self.states, typed(window))
        if has_changed := layout != _layout(self.tuner):
            self._job, self._advance = pacing.paced(self._job, self.tuner, self.states), None
        return has_changed

    def _run(self, window: Window, steps: int) -> PyTree:
        args = self._arguments(window, steps)
        is_first, began = self._advance is None, time.perf_counter()
        if self._advance is None:
            self._advance = compiled_loop(*args)
        self.tuner, self.states, counts, rows = self._advance(*args)
        self._keep_waiting()  # the last chunk's rows, while this one runs
        self.counts[int(self.is_sampling)] += np.asarray(counts)  # waits for the device
        is_free = self.is_sampling and self._job.pace is not Pace.TOGETHER
        seconds = _CHUNK_SECONDS * (_FREE_STRETCH if is_free else 1)
        affordable = int(steps * seconds / max(time.perf_counter() - began, 1e-6))
        least = _FIRST_CHUNK_STEPS if is_first else 1
        self._chunk_steps = sharding.agreed(self._job, max(affordable, least))
        planned = 0 if self._turn % 2 else steps
        self.step, self._shown = self.step + steps, self._shown + planned
        self._watch.report(planned)
        return rows

    def _arguments(self, window: Window, steps: int) -> tuple[Any, ...]:
        span = (typed(window), np.int32(self.step), np.int32(self.step + steps))
        return (self._job, self.tuner, self.states, *span)

    def _keep_waiting(self) -> None:
        if self._waiting:
            (rows, count), self._waiting = self._waiting, None
            self.keeper = self.keeper or self._keeper_for(rows, self.states)
            self.keeper.add(jax.tree.map(np.asarray, rows), count)

    def _pause(self) -> bool:
        """Save if that is due. Returns whether the user has asked to stop."""
        is_interrupted = bool(sharding.agreed(self._job, self._watch.is_interrupted))
        self._watch.is_interrupted |= is_interrupted
        if self._journal and (is_interrupted or self._journal.is_due):
            self._save()
        return is_interrupted

    def _save(self) -> None:
        self._keep_waiting()
        if self._journal and self._saved_step != self.step:
            rows = self.keeper.so_far() if self.keeper else None
            self._journal.save(self._place(), self._state(), rows)
            self._saved_step = self.step

    def _place(self) -> dict[str, Any]:
        window = [int(x) for x in self.window or ()]
        return {"step": self.step, "window": window, "turn": self._turn, "shown": self._shown}

    def _state(self) -> dict[str, Any]:
        kept = self.keeper and self.keeper.state
        return {"tuner": self.tuner, "states": self.states, "counts": self.counts, "kept": kept}

    def _restore(self, journal: Journal, link: Any, draws: int) -> None:
        place = journal.place(link)
        start, stop, thin, stage = place["window"]
        self.window = Window(start, stop, thin, Stage(stage))
        self.step, self._turn, self._shown = place["step"], place["turn"], place["shown"]
        if self.sampled_steps > draws * thin:
            raise journal.different(f"more draws: {-(-self.sampled_steps // thin):,} so far")
        if self.is_sampling:
            rows = jax.eval_shape(run_loop, *self._arguments(self.window, 0)).rows
            self.keeper = self._keeper_for(rows, self.states)
        state, self._saved_step = journal.state(link, self._state()), self.step
        self.tuner, self.states, self.counts = state["tuner"], state["states"], state["counts"]
        if self.keeper:
            self.keeper.count, self.keeper.state = self.sampled_steps // thin, state["kept"]
            if held := self.keeper.so_far():
                journal.read_rows(held)


def typed(window: Window) -> Window:
    """The window as the compiled loop takes it."""
    return Window(*map(np.int32, window))


def _layout(tree: PyTree) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [np.shape(leaf) for leaf in leaves]
