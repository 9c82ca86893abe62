"""One run, from checked arguments to a `Result`."""

from typing import Any

import jax
import numpy as np

from jaxmc.core.arrays import Array, PyTree, is_traced, take
from jaxmc.core.cache import Cache
from jaxmc.core.errors import Problem
from jaxmc.core.kernel import Kernel
from jaxmc.core.layered import plain, pooled_members
from jaxmc.core.target import Target
from jaxmc.core.ticking import Pace
from jaxmc.core.tuner import Tuner
from jaxmc.run import derivatives, inputs, xla_cpu
from jaxmc.run.batch import Job
from jaxmc.run.checkpoint.journal import Journal
from jaxmc.run.drive import Keeping, Outcome, compiling_ahead, run_from_host, run_traced
from jaxmc.run.evidence import Evidence
from jaxmc.run.launch import launch
from jaxmc.run.loop import placed
from jaxmc.run.request import Request
from jaxmc.run.result import Result, blank_if_invalid, differentiable
from jaxmc.run.schedule import plan
from jaxmc.run.sizes import Sizes
from jaxmc.run.streamed import NoDraws, StreamedResult


def execute(
    seed: Array,
    kernel: Kernel,
    target: Target,
    positions: PyTree,
    exact: bool,
    request: Request,
    journal: Journal | None = None,
) -> Result:
    """Launch, tune and sample. Nothing is raised or warned about the draws."""
    chains, one = len(jax.tree.leaves(positions)[0]), take(positions, 0)
    given_kernel = kernel
    record, is_digested = inputs.bind_record(request.record, target, plain(one))
    sizes = Sizes.of(kernel, record, plain(one), chains)
    sizes.require_memory(request)

    sources = (kernel, target, positions, record, inputs.closed_over(kernel, target, record, one))
    if is_traced(sources):
        kernel, target, positions, record, _ = jax.lax.stop_gradient(sources)
    # Under a bare `grad` these are plain values again, and the run can do all that others do.
    traced = is_traced(seed, kernel, target, positions, record, sources[-1])

    def job_for(tuner: Tuner, states: Any) -> Job:
        own = sizes.with_members(states)
        own.require_memory(request)
        may_mark = not traced and xla_cpu.needs_marking()
        job = Job(seed, target, record, own.capacity(request, traced), may_mark=may_mark)
        job = placed(job, request, tuner, states, traced)
        is_roomy = job.pace is not Pace.TOGETHER or jax.default_backend() != "cpu"
        return job.replace(capacity=own.capacity(request, traced, is_roomy))

    start = launch(
        seed,
        kernel,
        target,
        positions,
        tune=request.warmup != 0,
        exact=exact,
        traced=traced,
        adaptive=request.is_default,
        is_warm=request.follows_pilot,
        meanwhile=lambda tuner, states: compiling_ahead(job_for(tuner, states), tuner, states),
    )
    job, members = job_for(start.tuner, start.states), pooled_members(start.states)
    schedule = plan(start.tuner, start.states, request.warmup, request.draws, request.thin)
    steps = request.draws * request.thin
    evidence = Evidence.at_start(start.report, target, plain(one), request.record, steps).replace(
        reads_density=any(atom.kernel.cache > Cache.POSITION for atom in kernel.atoms()),
        members=members or 1,
        warmup=np.int32(schedule.sampling.start),
        has_superchains=not exact and start.states is not start.given,
    )
    keeping, stopped_at = Keeping(request.draws, bool(request.stream), is_digested), None
    if traced:
        outcome = run_traced(job, start, schedule, evidence, keeping)
    else:
        if journal:
            journal.begin(start.report.log_density, members)
        run = (job, start, schedule, evidence, keeping)
        outcome, stopped_at = run_from_host(*run, journal, request.progress)
    outcome = derivatives.undefined(outcome, sources)

    rows = outcome.rows.by_member() if members and not request.stream else outcome.rows
    evidence = outcome.evidence.replace(
        digest=rows.digest,
        breakdown=outcome.tuner.kernel.breakdown(outcome.states),
        missed_modes=outcome.tuner.missed_modes,
    )
    valid = evidence.valid
    result = Result(
        draws=NoDraws() if request.stream else blank_if_invalid(rows.draws, valid),
        valid=valid,
        kernel=outcome.tuner.finish(given_kernel),
        state=outcome.states,
        info=rows.info,
        evidence=evidence,
        gradient_counts=(start.gradients + outcome.gradients, outcome.tuner.num_gradients),
        log_weights=rows.log_weights,
        backend=job.backend,
        estimates=blank_if_invalid(_estimates(target, outcome), valid),
        remarks=() if stopped_at is None else (_interruption(stopped_at, request),),
    )
    if request.stream:
        return StreamedResult(**vars(result), moments=rows.draws)
    return differentiable(result, sources[1]) if request.record is None else result


def _interruption(draws: int, request: Request) -> Problem:
    message = f"The run was interrupted after {draws:,} of its {request.draws:,} draws."
    if request.checkpoint is None:
        return Problem("interrupted", message, "With checkpoint=, a run can be resumed.")
    return Problem("interrupted", message, "Repeat the call to resume it.")


def _estimates(target: Target, outcome: Outcome) -> dict[str, Any]:
    kernel, states = outcome.tuner.kernel, outcome.states
    if type(kernel).estimates is Kernel.estimates:
        return {}
    if not is_traced(outcome):
        kernel, states = jax.device_get((kernel, states))
    with np.errstate(all="ignore"):
        return kernel.estimates(target, states, outcome.rows.info)
