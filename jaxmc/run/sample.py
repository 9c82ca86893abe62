"""`sample`: from a log density to checked draws."""

import operator
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxmc.core.arrays import AnyArray, Array, PyTree, is_traced
from jaxmc.core.cache import Cache
from jaxmc.core.checks import count
from jaxmc.core.errors import SamplingError, SamplingWarning
from jaxmc.core.kernel import Kernel, Pilot
from jaxmc.core.layered import Ensemble, Extended, plain, pooled_members
from jaxmc.core.random import seed_words
from jaxmc.core.target import Target, TargetLike
from jaxmc.kernels.gradient.nuts import NUTS
from jaxmc.run import derivatives, inputs
from jaxmc.run.advance import Counts
from jaxmc.run.batch import Job
from jaxmc.run.drive import Outcome, run_from_host, run_traced
from jaxmc.run.evidence import Evidence
from jaxmc.run.launch import launch
from jaxmc.run.result import Result, blank_if_invalid
from jaxmc.run.schedule import plan

_MAX_STEPS = 2**31 - 2**20
_CHUNK_BYTES = 2**22
# Rows of a chunk. Two sizes, so that a new number of draws rarely compiles anything.
_SHORT_CHUNK, _LONG_CHUNK = 1024, 16384
# The most that one `Info` adds to a draw, and each member of an ensemble besides.
_INFO_BYTES, _MEMBER_BYTES = 48, 16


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
            `Members(positions)` does the same for the rungs, members or walkers of a chain.
        kernel: `None` is `NUTS()`, or a lattice model's own sweep.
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
    chains = count("chains", chains, 1)
    draws, thin = count("draws", draws, 1), count("thin", thin, 1)
    warmup = None if warmup is None else count("warmup", warmup, 0)
    target = inputs.gather_target(target, args, constraints)
    kernel = (target.default_kernel() or NUTS()) if kernel is None else kernel
    if not isinstance(kernel, Kernel):
        raise ValueError(f"kernel must be a Kernel, such as jaxmc.NUTS(); got {kernel!r}.")
    kernel.validate()
    if not (record is None or callable(record)):
        raise ValueError(f"record must be a function of the position; got {record!r}.")
    if draws * thin + (warmup or 0) > _MAX_STEPS:
        raise ValueError(f"warmup + draws * thin must be at most {_MAX_STEPS:,} steps.")

    seed, pilot_gradients = seed_words(key), None
    given = position.positions if isinstance(position, inputs.PerChain) else position
    kernel = kernel.resolved(target, given)
    one, positions = inputs.starts(kernel, target, position, chains)
    target = inputs.bind_target(target, plain(one))
    exact = isinstance(position, inputs.PerChain | Extended)
    if warmup != 0 and (pilot := kernel.pilot(target, one)):
        kernel, positions, pilot_gradients = _after_pilot(
            seed, pilot, target, positions, exact, warmup, progress
        )
        exact, warmup = True, 0
    result = _run(seed, kernel, target, positions, exact, record, warmup, draws, thin, progress)
    if pilot_gradients is not None:
        counts = jax.tree.map(operator.add, result.gradient_counts, pilot_gradients)
        result = result.replace(gradient_counts=counts)
    if not is_traced(result) and result.problems:
        message = "\n".join(map(str, result.problems))
        if not result.valid:
            raise SamplingError(message, result)
        warnings.warn(message, SamplingWarning, stacklevel=2)
    return result


def _after_pilot(
    seed: Array,
    pilot: Pilot,
    target: Target,
    positions: PyTree,
    exact: bool,
    warmup: int | None,
    progress: bool | None,
) -> tuple[Kernel, PyTree, Any]:
    """The kernel and the starts that a pilot run leads to, and its gradient counts."""
    if isinstance(positions, Extended):
        positions = jax.vmap(plain)(positions)
    run = _run(
        ~seed,
        pilot.kernel,
        target,
        positions,
        exact,
        lambda _: (),
        warmup,
        pilot.draws,
        1,
        progress,
    )
    if not is_traced(run) and not run.valid:
        raise SamplingError("\n".join(map(str, run.problems)))
    return *pilot.conclude(run.kernel, run.estimates, run.state), run.gradient_counts


def _run(
    seed: Array,
    kernel: Kernel,
    target: Target,
    positions: PyTree,
    exact: bool,
    record: Any,
    warmup: int | None,
    draws: int,
    thin: int,
    progress: bool | None,
) -> Result:
    """A run from checked arguments, with nothing raised or warned about its draws."""
    chains, one = len(jax.tree.leaves(positions)[0]), jax.tree.map(lambda x: x[0], positions)
    space, given_kernel = target.space(plain(one)), kernel
    record, is_digested = inputs.bind_record(record, target, plain(one))
    row = jax.tree.leaves(plain(one) if record is None else jax.eval_shape(record, plain(one)))
    draw_bytes = sum(x.size * x.dtype.itemsize for x in row)
    info_bytes = _INFO_BYTES * (1 + sum(len(atom.path) for atom in kernel.atoms()))
    inputs.require_memory(draws * chains * (draw_bytes + info_bytes))

    sources = (kernel, target, positions, record, inputs.closed_over(kernel, target, record, one))
    traced = is_traced(seed, sources)
    if traced:
        kernel, target, positions, record, _ = jax.lax.stop_gradient(sources)
    start = launch(seed, kernel, target, positions, tune=warmup != 0, exact=exact, traced=traced)
    members = pooled_members(start.states)
    info_bytes += _MEMBER_BYTES * start.states.size if isinstance(start.states, Ensemble) else 0
    row_bytes = chains * ((members or 1) * draw_bytes + info_bytes)
    inputs.require_memory(draws * row_bytes)

    schedule = plan(start.tuner, start.states, warmup, draws, thin)
    evidence = Evidence(
        start=start.report,
        counts=Counts(*np.zeros((len(Counts._fields), chains), np.int32)),
        unbounded=np.zeros(len(space.names), bool),
        log_density=start.report.log_density,
        names=space.names,
        steps=draws * thin,
        fixed=space.fixed_entries(plain(one)) if record is None else (),
        reads_density=any(atom.kernel.cache > Cache.POSITION for atom in kernel.atoms()),
        members=members or 1,
    )
    if traced:
        outcome = run_traced(Job(seed, target, record, draws), start, schedule, evidence)
        outcome = derivatives.undefined(outcome, sources)
    else:
        rows = _SHORT_CHUNK if draws <= _LONG_CHUNK else _LONG_CHUNK
        job = Job(seed, target, record, max(1, min(_CHUNK_BYTES // row_bytes, rows)))
        outcome = run_from_host(job, start, schedule, evidence, progress)

    kept, log_weights = jax.tree.map(_members_as_rows, outcome.kept) if members else outcome.kept
    kept, digest = kept if is_digested else (kept, None)
    valid = outcome.evidence.valid
    return Result(
        draws=blank_if_invalid(kept, valid),
        valid=valid,
        kernel=outcome.tuner.finish(given_kernel),
        state=outcome.states,
        info=outcome.info,
        evidence=outcome.evidence.replace(digest=digest),
        gradient_counts=(start.gradients + outcome.gradients, outcome.tuner.num_gradients),
        log_weights=log_weights,
        estimates=blank_if_invalid(_estimates(target, outcome), valid),
    )


def _members_as_rows(x: AnyArray) -> AnyArray:
    """From `[chain, draw, member, ...]` to `[chain * member, draw, ...]`."""
    chains, draws, members, *shape = x.shape
    return x.swapaxes(1, 2).reshape(chains * members, draws, *shape)


def _estimates(target: Target, outcome: Outcome) -> dict[str, Any]:
    kernel, states = outcome.tuner.kernel, outcome.states
    if type(kernel).estimates is Kernel.estimates:
        return {}
    if not is_traced(outcome):
        kernel, states = jax.device_get((kernel, states))
    with np.errstate(all="ignore"):
        return kernel.estimates(target, states, outcome.info)
