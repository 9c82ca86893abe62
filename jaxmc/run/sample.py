"""`sample`: from a log density to checked draws."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.core.arrays import Array, PyTree, is_traced, namespace
from jaxmc.core.errors import SamplingError, SamplingWarning
from jaxmc.core.kernel import Kernel
from jaxmc.core.program import call, detach
from jaxmc.core.random import seed_words
from jaxmc.core.target import Point, Target, TargetLike
from jaxmc.core.tuner import Stage, Tuner, Window
from jaxmc.kernels.gradient.nuts import NUTS
from jaxmc.run import inputs, one_function
from jaxmc.run.advance import Counts, Job, chains_first
from jaxmc.run.drive import HostLoop, run_traced
from jaxmc.run.evidence import Evidence, find_unbounded, has_run_away, start_chains
from jaxmc.run.problems import fatal_problems, start_problems
from jaxmc.run.progress import progress_bar
from jaxmc.run.result import Result, blank_if_invalid
from jaxmc.run.schedule import warmup_windows

_MAX_STEPS = 2**31 - 2**20
_CHUNK_BYTES = 2**22
_MAX_CHUNK_ROWS = 1024
# The most that `Info` adds to a draw.
_INFO_BYTES = 40


def sample(
    key: int | Array,
    target: TargetLike | Callable[..., Any],
    position: PyTree,
    kernel: Kernel | None = None,
    *,
    args: tuple[Any, ...] = (),
    constraints: PyTree = None,
    chains: int = 4,
    warmup: int | None = None,
    draws: int = 1000,
    thin: int = 1,
    record: Callable[[PyTree], PyTree] | None = None,
    progress: bool | None = None,
) -> Result:
    """Find starts, tune a kernel, draw from a log density, and check the draws.

    It works under `jit` and `vmap`. There it cannot raise or warn about what the run finds, so
    read `Result.valid` and `Result.problems`.

    Args:
        key: An integer seed, a typed key or a legacy key.
        target: `logdensity(position, *args)`, or a `Target`.
        position: One start, as any pytree in the user's own space; the chains are dispersed
            around it. `PerChain(positions)` gives each chain its exact start, and sets `chains`.
        kernel: `None` is `NUTS()`.
        args: The density's data. New data of the same shape compile nothing.
        constraints: A prefix of the position's pytree, or a function of `*args` that returns
            one. Names that are left out are free.
        chains: The number of independent chains.
        warmup: The number of steps spent tuning the settings that the kernel leaves at `None`.
            `None` picks a length; 0 runs the kernel as given, from the start as given.
        draws: The number of draws kept from each chain.
        thin: The number of steps for each draw that is kept.
        record: A function of the position, whose value is stored instead of it.
        progress: Whether to show a bar. `None` shows one for long runs, on a terminal or in a
            notebook. A traced run never shows one.

    Raises:
        SamplingError: The run cannot be right. The message says why.

    Warns:
        SamplingWarning: The run is doubtful. `Result.problems` has the findings.
    """
    chains, draws, thin = map(
        inputs.count, ("chains", "draws", "thin"), (chains, draws, thin), (1, 1, 1)
    )
    warmup = None if warmup is None else inputs.count("warmup", warmup, 0)
    kernel = NUTS() if kernel is None else kernel
    if not isinstance(kernel, Kernel):
        raise ValueError(f"kernel must be a Kernel, such as jaxmc.NUTS(); got {kernel!r}.")
    if draws * thin + (warmup or 0) > _MAX_STEPS:
        raise ValueError(f"warmup + draws * thin must be at most {_MAX_STEPS:,} steps.")

    exact = isinstance(position, inputs.PerChain)
    one, positions = inputs.starts(kernel, position, chains)
    chains = len(jax.tree.leaves(positions)[0])
    target = inputs.bind_target(target, args, constraints, one)
    space = target.space(one)
    stored = one
    if record is not None:
        record = detach(record, one)
        stored = jax.eval_shape(record, one)
    row_bytes = chains * (
        _INFO_BYTES + sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(stored))
    )
    inputs.require_memory(draws * row_bytes)

    seed = seed_words(key)
    differentiable = (kernel, target, positions, record)
    traced = is_traced(seed, differentiable)
    given_kernel = kernel
    if traced:
        kernel, target, positions, record = jax.lax.stop_gradient(differentiable)

    first, start = call(start_chains, kernel, target, positions)
    start = start if traced else jax.device_get(start)
    if warmup != 0 and not exact:
        # A missing gradient at one point does not matter if no chain has to start there.
        start = start.replace(bad_gradients=start.bad_gradients & False)
    if not traced and not start.valid:
        raise SamplingError(str(start_problems(start, space.names)[0]))

    tuner, states, gradients = Tuner(kernel), first, int(first.gradient is not None)
    if warmup != 0:
        tuner, positions = call(
            _begin_exact if exact else _begin, kernel.tuner(), seed, target, first
        )
        states, gradients = call(start_chains, kernel, target, positions)[0], 2 * gradients
    length = tuner.default_length(first) if warmup is None else warmup
    windows = warmup_windows(length, tuner.rows)

    def evidence_at(states: Point, counts: Counts, unbounded: Any) -> Evidence:
        fixed = () if record is not None else space.fixed_entries(one)
        facts = Evidence(
            start, counts, unbounded, states.log_density, space.names, draws * thin, fixed
        )
        return facts if traced else jax.device_get(facts)

    unbounded: Any = np.zeros(len(space.names), bool)
    if traced:
        last = Window(length, length + draws * thin, thin, Stage.SAMPLE)
        job = Job(seed, target, record, capacity=draws)
        (tuner, states, totals, rows), warmup_gradients = run_traced(
            job, tuner, states, [*windows, last]
        )
        counts = Counts(*totals)
        if windows and first.coordinates is not None:
            unbounded = find_unbounded(target, first, states)
    else:
        capacity = max(1, min(_CHUNK_BYTES // row_bytes, _MAX_CHUNK_ROWS))
        job = Job(seed, target, record, capacity, may_fuse=one_function.is_available())
        with progress_bar(progress, length + draws * thin) as report:
            loop = HostLoop(job, tuner, states, report)
            counts = loop.warm_up(windows, may_extend=warmup is None)
            warmup_gradients = counts.gradients
            if windows and has_run_away(first, loop.states):
                unbounded = call(find_unbounded, target, first, loop.states)
            if windows:
                clean = Counts(*np.zeros_like(counts))
                for problem in fatal_problems(evidence_at(loop.states, clean, unbounded)):
                    raise SamplingError(str(problem))
            rows, counts = loop.sample(draws, thin)
        tuner, states = loop.tuner, loop.states

    evidence = evidence_at(states, counts, unbounded)
    stored, info = chains_first(rows, states)
    stored = blank_if_invalid(stored, evidence.valid)
    if traced:
        stored = _without_derivative(stored, differentiable)
    own = tuner.num_gradients if traced else int(tuner.num_gradients)
    result = Result(
        draws=stored,
        valid=evidence.valid,
        kernel=tuner.finish(given_kernel),
        state=states,
        info=info,
        evidence=evidence,
        gradient_counts=(gradients + warmup_gradients + counts.gradients, own),
    )
    if not traced and result.problems:
        message = "\n".join(map(str, result.problems))
        if not result.valid:
            raise SamplingError(message, result)
        warnings.warn(message, SamplingWarning, stacklevel=2)
    return result


def _begin(tuner: Tuner, seed: Array, target: Target, states: Point) -> tuple[Tuner, PyTree]:
    return tuner.begin(seed, target, states, exact=False)


def _begin_exact(tuner: Tuner, seed: Array, target: Target, states: Point) -> tuple[Tuner, PyTree]:
    return tuner.begin(seed, target, states, exact=True)


def _without_derivative(draws: PyTree, inputs: PyTree) -> PyTree:
    return draws
