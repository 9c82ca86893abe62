"""Taking the compiled loop through a whole run: from the host, or inside a trace."""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmc.core.arrays import PyTree
from jaxmc.core.program import compiled
from jaxmc.core.target import Point
from jaxmc.core.tuner import Stage, Tuner, Window
from jaxmc.run import one_function
from jaxmc.run.advance import Chunk, Counts, Job, advance

# The host gets control about this often, for the progress bar and for Ctrl-C.
_CHUNK_SECONDS = 0.2
_FIRST_CHUNK_STEPS = 16


def run_traced(job: Job, tuner: Tuner, states: Point, windows: list[Window]) -> tuple[Chunk, Any]:
    """Run all windows in one scan.

    Returns:
        The last window's chunk, and each chain's gradients in the windows before it.
    """

    def run_window(carry: tuple[Any, ...], window: Window) -> tuple[Chunk, Any]:
        chunk = advance(job, carry[0], carry[1], window, window.start, window.stop)
        tuner = lax.cond(
            window.stage < int(Stage.SETTLE),
            lambda: chunk.tuner.after_window(job.target, chunk.states, window),
            lambda: chunk.tuner,
        )
        return chunk._replace(tuner=tuner), Counts(*chunk.counts).gradients

    table = jax.tree.map(lambda *column: np.stack(column), *map(_typed, windows))
    shapes = jax.eval_shape(run_window, (tuner, states), _typed(windows[0]))[0]
    blank = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes[2:])
    chunk, gradients = lax.scan(run_window, Chunk(tuner, states, *blank), table)
    return chunk, gradients[:-1].sum(0, dtype=jnp.int32)


class HostLoop:
    """Runs windows in chunks, and holds the run's state between them.

    Random numbers and tuning go by step number, so draws do not depend on where chunks end.
    """

    def __init__(self, job: Job, tuner: Tuner, states: Point, report: Callable[[int], Any]) -> None:
        self.job, self.tuner, self.states = job, tuner, states
        self.step = 0
        self._report = report
        self._chunk_steps = _FIRST_CHUNK_STEPS
        self._advance: Callable[..., Chunk] | None = None

    def warm_up(self, windows: list[Window], may_extend: bool) -> Counts:
        """Run and tune. With `may_extend`, the tuner can ask for one more window."""
        counts = self._no_counts()
        for window in windows:
            counts += self._tune(window, planned=True)
            if may_extend and (extra := self.tuner.extra_window):
                counts += self._tune(extra, planned=False)
        return Counts(*counts)

    def sample(self, draws: int, thin: int) -> tuple[PyTree, Counts]:
        """Run with the kernel frozen, and gather the rows in host memory."""
        counts, stored, done = self._no_counts(), None, 0
        while done < draws:
            rows = min(max(self._chunk_steps // thin, 1), self.job.capacity, draws - done)
            window = Window(self.step, self.step + rows * thin, thin, Stage.SAMPLE)
            # A row longer than a chunk is rewritten until its last step, so several calls can fill it.
            counts = counts + self._run(window, whole=rows > 1)
            if stored is None:
                stored = jax.tree.map(
                    lambda x: np.empty((draws, *x.shape[1:]), x.dtype), self._rows
                )
            for into, new in zip(*map(jax.tree.leaves, (stored, self._rows)), strict=True):
                into[done : done + rows] = np.asarray(new)[:rows]
            done += rows
        return stored, Counts(*counts)

    def _tune(self, window: Window, planned: bool) -> np.ndarray:
        window = window._replace(start=self.step, stop=self.step + window.stop - window.start)
        counts = self._run(window, planned=planned)
        if window.stage < Stage.SETTLE:
            before = jax.tree.structure(self.tuner)
            self.tuner = self.tuner.after_window(self.job.target, self.states, _typed(window))
            if jax.tree.structure(self.tuner) != before:
                self._advance = None
        return counts

    def _run(self, window: Window, whole: bool = False, planned: bool = True) -> np.ndarray:
        counts = self._no_counts()
        while self.step < window.stop:
            steps = window.stop - self.step
            steps = steps if whole else min(steps, self._chunk_steps)
            compiling, began = self._advance is None, time.perf_counter()
            chunk = self._call(_typed(window), np.int32(self.step), np.int32(self.step + steps))
            self.tuner, self.states, self._rows = chunk.tuner, chunk.states, chunk.rows
            counts += np.asarray(chunk.counts)  # waits for the device
            affordable = int(steps * _CHUNK_SECONDS / max(time.perf_counter() - began, 1e-6))
            self._chunk_steps = max(affordable, _FIRST_CHUNK_STEPS if compiling else 1)
            self.step += steps
            self._report(steps * planned)
        return counts

    def _call(self, *span: Any) -> Chunk:
        args = (self.job, self.tuner, self.states, *span)
        if self._advance is not None:
            return self._advance(*args)
        options = one_function.COMPILER_OPTIONS if self.job.may_fuse else ()
        self._advance = compiled(advance, *args, options=options)
        return self._advance(*args)

    def _no_counts(self) -> np.ndarray:
        return np.zeros((len(Counts._fields), len(self.states.log_density)), np.int64)


def _typed(window: Window) -> Window:
    return Window(*map(np.int32, window))
