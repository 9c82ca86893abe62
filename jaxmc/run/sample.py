"""`sample`: from a log density to checked draws."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxmc.core.arrays import Array, PyTree, is_traced
from jaxmc.core.cache import Cache
from jaxmc.core.checks import count
from jaxmc.core.errors import SamplingError, SamplingWarning
from jaxmc.core.kernel import Kernel
from jaxmc.core.random import seed_words
from jaxmc.core.target import TargetLike
from jaxmc.kernels.gradient.nuts import NUTS
from jaxmc.run import derivatives, inputs
from jaxmc.run.advance import Counts
from jaxmc.run.batch import Job
from jaxmc.run.drive import run_from_host, run_traced
from jaxmc.run.evidence import Evidence
from jaxmc.run.launch import launch
from jaxmc.run.result import Result, blank_if_invalid
from jaxmc.run.schedule import plan

_MAX_STEPS = 2**31 - 2**20
_CHUNK_BYTES = 2**22
# Rows of a chunk. Two sizes, so that a new number of draws rarely compiles anything.
_SHORT_CHUNK, _LONG_CHUNK = 1024, 16384
# The most that one `Info` adds to a draw.
_INFO_BYTES = 48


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

    one, positions = inputs.starts(kernel, target, position, chains)
    chains = len(jax.tree.leaves(positions)[0])
    target = inputs.bind_target(target, one)
    space = target.space(one)
    record, is_digested = inputs.bind_record(record, target, one)
    row = jax.tree.leaves(one if record is None else jax.eval_shape(record, one))
    info_bytes = _INFO_BYTES * (1 + sum(len(atom.path) for atom in kernel.atoms()))
    row_bytes = chains * (info_bytes + sum(x.size * x.dtype.itemsize for x in row))
    inputs.require_memory(draws * row_bytes)

    seed, given_kernel = seed_words(key), kernel
    sources = (kernel, target, positions, record, inputs.closed_over(kernel, target, record, one))
    traced = is_traced(seed, sources)
    if traced:
        kernel, target, positions, record, _ = jax.lax.stop_gradient(sources)
    exact = isinstance(position, inputs.PerChain)
    start = launch(seed, kernel, target, positions, tune=warmup != 0, exact=exact, traced=traced)
    schedule = plan(start.tuner, start.states, warmup, draws, thin)
    evidence = Evidence(
        start=start.report,
        counts=Counts(*np.zeros((len(Counts._fields), chains), np.int32)),
        unbounded=np.zeros(len(space.names), bool),
        log_density=start.report.log_density,
        names=space.names,
        steps=draws * thin,
        fixed=space.fixed_entries(one) if record is None else (),
        reads_density=any(atom.kernel.cache > Cache.POSITION for atom in kernel.atoms()),
    )
    if traced:
        outcome = run_traced(Job(seed, target, record, draws), start, schedule, evidence)
        outcome = derivatives.undefined(outcome, sources)
    else:
        rows = _SHORT_CHUNK if draws <= _LONG_CHUNK else _LONG_CHUNK
        job = Job(seed, target, record, max(1, min(_CHUNK_BYTES // row_bytes, rows)))
        outcome = run_from_host(job, start, schedule, evidence, progress)

    if is_digested:
        kept, digest = outcome.draws
        outcome = outcome._replace(draws=kept, evidence=outcome.evidence.replace(digest=digest))
    valid = outcome.evidence.valid
    result = Result(
        draws=blank_if_invalid(outcome.draws, valid),
        valid=valid,
        kernel=outcome.tuner.finish(given_kernel),
        state=outcome.states,
        info=outcome.info,
        evidence=outcome.evidence,
        gradient_counts=(start.gradients + outcome.gradients, outcome.tuner.num_gradients),
    )
    if not traced and result.problems:
        message = "\n".join(map(str, result.problems))
        if not valid:
            raise SamplingError(message, result)
        warnings.warn(message, SamplingWarning, stacklevel=2)
    return result
