"""Adaptive tempered sequential Monte Carlo."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxmc.core.arrays import Array, PyTree, is_traced, namespace
from jaxmc.core.checks import count, require
from jaxmc.core.errors import Problem, SamplingError
from jaxmc.core.layered import Extended
from jaxmc.core.path import Path
from jaxmc.core.program import call
from jaxmc.core.random import seed_words
from jaxmc.core.target import Differentiated, Target, TargetLike, richest_view
from jaxmc.estimate.stages import Particles, begin, cool
from jaxmc.kernels.tempering.ladder import LadderKernel
from jaxmc.run import derivatives, inputs
from jaxmc.run.advance import Counts
from jaxmc.run.evidence import Evidence, start_chains
from jaxmc.run.result import Result, blank_if_invalid, checked, differentiable
from jaxmc.tuning.reference import fit_reference

_WARMUPS_PER_STAGE = 0.01
_DOUBTFUL_ERROR = 0.3


class SMCResult(Result):
    """A `Result` whose draws are `[chain, particle, ...]`, with relatives next to each other."""

    __repr__ = Result.__repr__

    def _findings(self, estimates: dict[str, Any]) -> list[Problem]:
        if not (error := estimates["log_evidence_mcse"]) > _DOUBTFUL_ERROR:
            return []
        message = f"The independent runs disagree: the error of log_evidence is {error:.2g}."
        return [Problem("evidence", message, "Use more particles or steps, or a higher ess_share.")]


def smc(
    key: int | Array,
    target: TargetLike | Callable[..., Any],
    position: PyTree,
    kernel: Any = None,
    *,
    args: tuple[Any, ...] = (),
    constraints: PyTree = None,
    reference: Any = None,
    chains: int = 4,
    particles: int = 1024,
    steps: int | None = None,
    ess_share: float = 0.7,
    record: Callable[[PyTree], PyTree] | None = None,
) -> Result:
    """Carry particles from a reference to the target, and estimate the evidence on the way.

    Each stage cools as far as the weights allow, resamples, and moves every particle with the
    kernel, which tunes itself as it goes (Del Moral, Doucet and Jasra, 2006; Jasra et al., 2011).
    A stage costs `steps` steps of the kernel for each particle. The bias falls as `1 / particles`.
    A mode that loses its particles on the way stays lost.

    Args:
        key, target, args, constraints, record: As for `sample`.
        position: It gives the shapes, and the search for modes starts from it.
        kernel: As for `ParallelTempering`.
        reference: A `Reference`, such as the prior. `None` is fitted to the modes that a search
            finds; on booleans and spins it is the uniform law.
        chains: The number of independent runs, whose spread gives the errors.
        particles: Their number in each run.
        steps: Steps of the kernel in each stage. `None` suits the kernel and the dimension.
        ess_share: The share of the particles that the weights of one stage are worth.

    Returns:
        Draws `[chain, particle, ...]`, with the estimates "log_evidence", "log_evidence_mcse" and
        "stages".
    """
    chains, particles = count("chains", chains), count("particles", particles, 16)
    steps = None if steps is None else count("steps", steps, 1, 2**20)
    require("ess_share", ess_share, "in (0, 1)", lambda x: x.ndim == 0 and 0 < x < 1)
    if isinstance(position, inputs.PerChain | Extended):
        raise ValueError("smc draws its own particles, so it takes one position.")
    target = inputs.gather_target(target, args, constraints)
    ladder = LadderKernel(kernel, reference=reference).resolved(target, position)
    one = ladder.conform_one(target, position)
    inputs.require_memory(8 * chains * particles * sum(x.nbytes for x in jax.tree.leaves(one)))
    seed, target = seed_words(key), inputs.bind_target(target, one)
    ladder = ladder.detached(one)
    sources = (ladder, target, one)
    if traced := is_traced(seed, sources):
        ladder, target, one = lax.stop_gradient(sources)

    reference, cost = call(_reference, seed, ladder, target, one)
    if cost is not None and not traced:
        reference = reference.trimmed()
    path, blank = Path(target, reference), np.zeros((chains, particles), bool)
    swarm = call(begin, seed, ladder.replace(reference=reference), path, one, blank)
    steps = steps or max(4, round(swarm.tuner.default_length(swarm.states) * _WARMUPS_PER_STAGE))
    swarm, counts, info = cool(seed, path, swarm, np.int32(steps), ess_share)
    outputs = call(_finish, ladder.kernel, target, swarm, info, counts, blank)
    if is_traced(outputs):
        outputs, swarm = derivatives.undefined((outputs, swarm), (sources, reference))
    else:
        outputs, swarm = jax.device_get((outputs, swarm))
        if not np.isfinite(swarm.log_evidence).all():
            raise SamplingError(
                "In some run the target's density was zero or NaN at every particle. Check the "
                "density and the data, or use a reference that overlaps the target."
            )
    positions, info, report, counts, log_density = outputs
    evidence = Evidence.at_start(report, target, one, record, steps * particles)
    evidence = evidence.replace(counts=Counts(*counts), log_density=log_density)
    if record is None and (digest := getattr(target, "digest", None)):
        evidence = evidence.replace(digest=jax.vmap(jax.vmap(digest))(positions))
    draws = positions if record is None else jax.vmap(jax.vmap(record))(positions)
    result = SMCResult(
        draws=blank_if_invalid(draws, evidence.valid),
        valid=evidence.valid,
        kernel=swarm.tuner.finish(ladder.kernel),
        state=swarm.states,
        info=info,
        evidence=evidence,
        gradient_counts=(
            swarm.gradients,
            swarm.tuner.num_gradients + (0 if cost is None else cost),
        ),
        estimates=blank_if_invalid(_estimates(swarm), evidence.valid),
    )
    return checked(differentiable(result, sources[1]) if record is None else result)


def _reference(seed: Array, ladder: Any, target: Target, one: PyTree) -> tuple[Any, Any]:
    """The reference, and if it was fitted, the gradients that it cost."""
    if ladder.log_mass_at_zero(target, one) is not None:
        return ladder.reference, None
    view = ladder.wants_reference(one) and richest_view(target, one)
    if not isinstance(view, Differentiated):
        raise SamplingError(
            "smc can fit a reference only to a differentiable density of real values. Pass "
            "reference=Reference(logdensity, draw), such as the prior."
        )
    return fit_reference(seed, view, view.space.unconstrain(one)[None], 1)[::2]


def _finish(kernel: Any, target: Target, swarm: Any, info: Any, counts: Any, blank: Array) -> Any:
    positions, info, values = jax.tree.map(
        lambda x: x.reshape(*blank.shape, *x.shape[1:]),
        (swarm.states.position, info, swarm.states.log_density),
    )
    report = start_chains(kernel, target, jax.tree.map(lambda x: x[:, 0], positions))[1]
    report = report.replace(bad_gradients=report.bad_gradients & False)
    return positions, info, report, counts, values.min(1) + 0 * swarm.log_evidence


def _estimates(swarm: Particles) -> dict[str, Any]:
    xp, logs = namespace(swarm.log_evidence), swarm.log_evidence
    ratios = xp.exp(logs - logs.max())
    error = logs.std(ddof=1) / len(logs) ** 0.5 if len(logs) > 1 else xp.nan * logs[0]
    return {
        "log_evidence": logs.max() + xp.log(ratios.mean()),
        "log_evidence_mcse": error,
        "stages": swarm.stages,
    }
