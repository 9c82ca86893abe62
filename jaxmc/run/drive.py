"""Taking the compiled loop through a whole run: from the host, or inside a trace."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmc.core.arrays import Array, PyTree, take, traced_once
from jaxmc.core.errors import SamplingError
from jaxmc.core.layered import pooled_members
from jaxmc.core.program import call, has_users_code
from jaxmc.core.struct import Struct, static
from jaxmc.core.target import Point
from jaxmc.core.tuner import Stage, Tuner, Window
from jaxmc.run.advance import Chunk, Counts
from jaxmc.run.batch import Job
from jaxmc.run.checkpoint.journal import Journal
from jaxmc.run.evidence import Evidence
from jaxmc.run.host import HostLoop, typed
from jaxmc.run.launch import Launch
from jaxmc.run.loop import compiled_loop, run_loop
from jaxmc.run.problems import fatal_problems
from jaxmc.run.progress import watched
from jaxmc.run.rows import AllRows, Keeper, Rows
from jaxmc.run.schedule import Schedule
from jaxmc.run.stream import Stream, Tally, batch_length
from jaxmc.tuning.runaway import find_unbounded, has_run_away


class Keeping(Struct):
    """What a run stores.

    Attributes:
        is_digested: Whether the job's record gives a draw and its digest.
    """

    draws: int = static()
    is_streamed: bool = static()
    is_digested: bool = static()

    def keeper(self, like: PyTree, states: Point) -> Keeper:
        """For an untraced run, whose chunks have such rows and states."""

        def arrange(rows: PyTree) -> Rows:
            return Rows.of(rows, states, self.is_digested)

        if self.is_streamed:
            return Stream(like, arrange, len(states.log_density), bool(pooled_members(states)))
        return AllRows(like, arrange, self.draws)


class Outcome(NamedTuple):
    """A run that has ended. `gradients` is each chain's count over warm-up and sampling."""

    rows: Rows
    tuner: Tuner
    states: Point
    evidence: Evidence
    gradients: Any


def run_traced(
    job: Job, start: Launch, schedule: Schedule, evidence: Evidence, keeping: Keeping
) -> Outcome:
    """Run all windows, the sampling one too, in one loop."""
    windows = [typed(window) for window in (*schedule.warmup, schedule.sampling)]
    table = jax.tree.map(lambda *column: np.stack(column), *windows)
    rows, tuner, states, counts = call(_run_windows, job, start.tuner, start.states, table, keeping)
    evidence = evidence.replace(counts=Counts(*counts[1]), log_density=states.log_density)
    if start.real:
        evidence = evidence.replace(
            unbounded=call(find_unbounded, job.target, start.real, start.given, states)
        )
    return Outcome(rows, tuner, states, evidence, Counts(*counts.sum(0)).gradients)


def _run_windows(
    job: Job, tuner: Tuner, states: Point, table: Window, keeping: Keeping
) -> tuple[Rows, Tuner, Point, Array]:
    """The sampling window is cut into blocks of the job's capacity; unless streamed, one."""
    last, length = len(table.start) - 1, batch_length(len(states.log_density), keeping.draws)

    @traced_once
    def run_window(tuner: Tuner, states: Point, window: Window) -> Chunk:
        chunk = run_loop(job, tuner, states, window, window.start, window.stop)
        tuner = lax.cond(
            window.stage < int(Stage.SETTLE),
            lambda: chunk.tuner.after_window(job.target, chunk.states, window),
            lambda: chunk.tuner,
        )
        return chunk._replace(tuner=tuner)

    def take_turn(turn: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        kept, tuner, states, counts = carry
        window = jax.tree.map(lambda column: column[jnp.minimum(turn, last)], table)
        is_sampling, first = turn >= last, jnp.maximum(turn - last, 0) * job.capacity
        count = jnp.where(is_sampling, jnp.minimum(keeping.draws - first, job.capacity), 0)
        start = window.start + first * window.thin
        stop = jnp.where(is_sampling, start + count * window.thin, window.stop)
        tuner, states, new, rows = run_window(
            tuner, states, window._replace(start=start, stop=stop)
        )
        if keeping.is_streamed:
            rows = kept.added(Rows.of(rows, states, keeping.is_digested), first, count, length)
        return rows, tuner, states, counts.at[is_sampling.astype(np.int32)].add(new)

    shapes = run_window.eval_shape(tuner, states, take(table, 0))
    counts, kept = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes[2:])
    if keeping.is_streamed:
        like = Rows.of(kept, states, keeping.is_digested)
        kept = Tally.empty(like, bool(pooled_members(states)), jnp)
    turns = np.int32(last - (-keeping.draws // job.capacity))
    carry = (kept, tuner, states, jnp.stack([counts, counts]))
    kept, tuner, states, counts = lax.fori_loop(np.int32(0), turns, take_turn, carry)
    if keeping.is_streamed:
        return kept.finish(keeping.draws, length), tuner, states, counts
    return Rows.of(kept, states, keeping.is_digested), tuner, states, counts


def run_from_host(
    job: Job,
    start: Launch,
    schedule: Schedule,
    evidence: Evidence,
    keeping: Keeping,
    journal: Journal | None,
    progress: bool | None,
) -> tuple[Outcome, int | None]:
    """Run in chunks. The number is how many draws there are, if Ctrl-C ended the run.

    Stop with a `SamplingError` after a warm-up that shows the run is hopeless.
    """
    with watched(progress, schedule.sampling.stop) as watch:
        loop = HostLoop(job, start.tuner, start.states, keeping.keeper, journal, watch)
        loop.resume(keeping.draws)
        if schedule.warmup and not loop.is_sampling:
            loop.warm_up(schedule)
            _require_hope(job, start, loop.states, evidence)
        keeper = loop.sample(keeping.draws, schedule.sampling.thin)

    evidence = evidence.replace(
        counts=Counts(*loop.counts[1]),
        log_density=np.asarray(loop.states.log_density),
        steps=loop.sampled_steps,
        warmup=np.int32(loop.step - loop.sampled_steps),
    )
    gradients = Counts(*loop.counts.sum(0)).gradients
    outcome = Outcome(keeper.finish(), loop.tuner, loop.states, evidence, gradients)
    return outcome, keeper.count if watch.is_interrupted else None


def _require_hope(job: Job, start: Launch, states: Point, evidence: Evidence) -> None:
    if start.real and has_run_away(job.target, start.real, start.given, states):
        unbounded = call(find_unbounded, job.target, start.real, start.given, states)
        evidence = evidence.replace(unbounded=np.asarray(unbounded))
    for problem in fatal_problems(evidence.replace(log_density=np.asarray(states.log_density))):
        raise SamplingError(str(problem))


@contextlib.contextmanager
def compiling_ahead(job: Job, tuner: Tuner, states: Point) -> Iterator[None]:
    """Compile the loop in another thread during the block. JAX's cache hands it to the run."""
    step = np.int32(0)
    args = (job, tuner, states, Window(step, step, step, step), step, step)
    if job.mesh is not None or has_users_code(args):
        yield
        return
    lowered = compiled_loop(*args).lower(*args)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lowered.compile)  # if it fails, so will the run's own attempt
        yield
        import scipy.special  # noqa: F401  # the diagnostics will need it
