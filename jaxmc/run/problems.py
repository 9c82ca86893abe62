"""Findings about a run, in words: what went wrong, where, and what to try."""

from collections.abc import Callable, Iterator

import jax
import numpy as np

from jaxmc.core.arrays import PyTree
from jaxmc.core.errors import Problem
from jaxmc.diagnostics.overview import mixing
from jaxmc.diagnostics.superchains import MANY_CHAINS
from jaxmc.diagnostics.weighted import Weighting
from jaxmc.run.entries import entry_names, flat_entries
from jaxmc.run.evidence import Evidence, StartReport
from jaxmc.run.many_chains import many_chain_problems

_MAX_RHAT, _FEW_PARAMETERS = 1.01, 30
_MIN_ESS_PER_CHAIN = 100
_DOUBTFUL_ROUNDING = 0.1
_MAX_TRUNCATED = 0.05
# Mixing is judged on draws thinned to about this many. Thinning cannot hide an effective size as
# small as those reported, and it keeps the check from costing more than a long, cheap run.
_JUDGED_DRAWS = 8192
_LEAST_JUDGED_PER_CHAIN = 16
# A population's errors come from the series of its averages.
_LEAST_POPULATION_STEPS = 50

_USE_FLOAT64 = 'enable float64: jax.config.update("jax_enable_x64", True), with a float64 position'
_WHERE_TRAP = (
    "A common cause is jnp.where(ok, f(x), y) with f undefined on the unused branch, which still "
    "enters the gradient; write f(jnp.where(ok, x, safe_value)) inside it."
)

_BAD_DRAW = (
    "made an exact draw outside the target's support or slice, or got a chord that is infinite "
    "or misses the current point.",
    "Check that the function that draws agrees with the density and the constraints, and that the "
    "density is -inf outside a chord's body.",
)

MISSED_MODES = Problem(
    "modes",
    "Warm-up saw a second mode, and a traced run cannot change its kernel, so the weights of the "
    "modes are probably wrong.",
    "Pass kernel=jaxmc.ModeJumps(), or call sample outside jit and vmap.",
)


def find_problems(
    evidence: Evidence, draws: PyTree, weighting: Weighting, own: Callable[[], list[Problem]]
) -> list[Problem]:
    """All findings about one run, the gravest first. `own` gives those of its method."""
    if not evidence.start.valid:
        return start_problems(evidence.start, evidence.names)
    return list(fatal_problems(evidence)) or [
        *_step_problems(evidence),
        *own(),
        *_draw_problems(evidence, draws, weighting),
    ]


def start_problems(start: StartReport, names: tuple[str, ...]) -> list[Problem]:
    """Why the chains cannot start: the first cause alone, since it brings on the others."""
    by_leaf = (
        ("non_finite_start", start.non_finite, "is NaN or infinite", "Start from finite values."),
        (
            "start_outside_constraint",
            start.violations,
            "violates its constraint",
            "Start strictly inside it, not on a bound.",
        ),
    )
    for cause, flags, fault, advice in by_leaf:
        for chain, leaf in np.argwhere(flags).tolist():
            message = f"The start of '{names[leaf]}' {fault} (chain {chain})."
            return [Problem(cause, message, advice, names[leaf], chain)]
    for chain in np.flatnonzero(~np.isfinite(start.log_density)).tolist():
        value = start.log_density[chain]
        shown = "NaN" if np.isnan(value) else f"{value:+}"
        message = f"The log density at the start of chain {chain} is {shown}."
        advice = "Start where it is finite, and check the data for NaN."
        return [Problem("bad_start_density", message, advice, chain=chain)]
    for chain, leaf in np.argwhere(start.bad_gradients).tolist():
        message = (
            f"The gradient in '{names[leaf]}' is NaN or infinite at the start of chain {chain}."
        )
        return [
            Problem(
                "bad_start_gradient", message, f"Start elsewhere. {_WHERE_TRAP}", names[leaf], chain
            )
        ]
    return []


def fatal_problems(evidence: Evidence) -> Iterator[Problem]:
    """Why a run that did start is not valid."""
    if evidence.breakdown is not None and (found := evidence.breakdown.problems()):
        yield from found
        return
    for leaf in np.flatnonzero(evidence.unbounded):
        name = evidence.names[leaf]
        yield Problem(
            "improper",
            f"The chains ran away along '{name}', or up to its bound, and the density does not "
            "fall off there: it is improper, or its mass lies beyond the range of floats.",
            f"Give '{name}' a proper prior or bounds, and check that the density uses it "
            "and has the right sign.",
            name,
        )
        return
    infinite = evidence.counts.infinite_densities + (evidence.log_density == np.inf)
    if evidence.counts.nan_bins.any():
        yield Problem(
            "nan_bin",
            "The value to bin by is NaN where the density is positive, so that point has no bin.",
            "Make by= return a number wherever the log density is finite.",
            chain=int(evidence.counts.nan_bins.argmax()),
        )
    elif evidence.has_wrong_draws:
        counts, steps = evidence.counts.bad_draws, evidence.steps * len(evidence.log_density)
        message = f"{counts.sum():,} of {steps:,} steps {_BAD_DRAW[0]}"
        yield Problem("bad_draws", message, _BAD_DRAW[1], chain=int(counts.argmax()))
    elif infinite.any():
        chain = int(infinite.argmax())
        yield Problem(
            "infinite_density",
            f"The log density is +inf at points that chain {chain} tried.",
            "A density must be finite: check for a sign error, a division by zero or an overflow.",
            chain=chain,
        )
    elif not np.isfinite(evidence.log_density).all():
        chain = int(np.isfinite(evidence.log_density).argmin())
        yield Problem(
            "bad_state",
            f"Chain {chain} ended where the log density is {evidence.log_density[chain]}.",
            "A kernel must reject such points, as accept_or_reject does, and a Conditional must "
            "not draw them.",
            chain=chain,
        )
    elif evidence.is_too_coarse:
        yield _rounding_problem(evidence, "swamps")


def _rounding_problem(evidence: Evidence, effect: str) -> Problem:
    dtype = evidence.log_density.dtype
    return Problem(
        "rounding",
        f"The log density is about {evidence.log_density.max():.3g}, where {dtype} rounding of "
        f"{evidence.rounding:.2g} {effect} the accept test.",
        ("Check the density's sign. " if evidence.log_density.max() > 0 else "")
        + "Drop large constants from the density"
        + ("." if dtype == np.float64 else f", or {_USE_FLOAT64}."),
    )


def _step_problems(evidence: Evidence) -> Iterator[Problem]:
    if evidence.missed_modes:
        yield MISSED_MODES
    counts = evidence.counts
    steps = evidence.steps * len(evidence.log_density)
    findings = (
        (
            "nan_density",
            counts.nan_densities,
            0,
            "met a NaN log density, and rejected it.",
            "If a parameter has bounds, give it a constraint, such as jaxmc.constraints.positive.",
        ),
        (
            "nan_gradient",
            counts.nan_gradients,
            0,
            "met a finite density whose gradient is not finite, and moved without it.",
            _WHERE_TRAP,
        ),
        ("bad_draws", counts.bad_draws, 0, *_BAD_DRAW),
        (
            "loop_cap",
            counts.capped_loops,
            0,
            "shrank a slice to the limit without finding a point of it, and stayed put.",
            "Check that the density is the same at every call, and that step_size is not vastly "
            "too long.",
        ),
        (
            "divergences",
            counts.divergences,
            0,
            "diverged, so part of the target may be missed.",
            "Use jaxmc.WALNUTS() or raise target_acceptance, write hierarchical terms in "
            "non-centred form, and state bounds as constraints.",
        ),
        (
            "max_depth",
            counts.truncations,
            _MAX_TRUNCATED,
            "reached the longest trajectory or interval allowed.",
            "Look for parameters that the density barely identifies, or raise max_depth (NUTS) "
            "or step_size (Slice).",
        ),
    )
    for cause, per_chain, tolerated, what, advice in findings:
        total = int(per_chain.sum(dtype=np.int64))
        if total > tolerated * steps:
            message = f"{total:,} of {steps:,} steps {what}"
            yield Problem(cause, message, advice, chain=int(per_chain.argmax()))
    if evidence.rounding >= _DOUBTFUL_ROUNDING:
        yield _rounding_problem(evidence, "blurs")


def _draw_problems(evidence: Evidence, draws: PyTree, weighting: Weighting) -> Iterator[Problem]:
    leaves = jax.tree.leaves(draws)
    if not any(leaf.size for leaf in leaves):
        return
    chains, length = len(leaves[0]) // weighting.members, leaves[0].shape[1]
    stride = max(1, min(chains * length // _JUDGED_DRAWS, length // _LEAST_JUDGED_PER_CHAIN))
    stride = stride if weighting.log_weights is None else 1  # a few draws may hold the weight
    judged = flat_entries([leaf[:, ::stride] for leaf in leaves], 2)
    across: list[Problem] = []
    if weighting.is_plain and chains >= MANY_CHAINS:
        across, ess = many_chain_problems(evidence, draws)
        rhat, length = np.ones_like(ess), max(length, 4)  # such chains are never too short alone
    elif weighting.is_plain:
        rhat, bulk, tail = mixing(judged)
        ess = np.fmin(bulk, tail)
    else:
        _, ess, rhat = weighting.errors(judged)

    free = [np.ones(leaf[0, 0].size, bool) for leaf in leaves]
    for mask, fixed in zip(free, evidence.fixed, strict=False):
        mask[list(fixed)] = False
    low, high = judged.min((0, 1)), judged.max((0, 1))
    if (low == high).any() or not all(np.isfinite(leaf).all() for leaf in leaves):
        # Only now is the slow pass over every draw of every entry needed.
        low, high = (flat_entries([pick(x, (0, 1)) for x in leaves]) for pick in (np.min, np.max))
    if weighting.log_weights is not None and not np.isfinite([low, high]).all():
        counted = judged[weighting.log_weights > -np.inf]
        low, high = counted.min(0, initial=np.inf), counted.max(0, initial=-np.inf)
    broken = ~(np.isfinite(low) & np.isfinite(high))
    stuck = np.concatenate(free) & ~broken & (low == high)
    # Thinning can leave a rare value out, and a chain that holds one value has no estimate at all.
    ess = np.where(np.isnan(ess) & ~broken & (low < high), 0, ess)
    if weighting.members > 1 and chains * length < _LEAST_POPULATION_STEPS:
        message = f"{chains * length} steps of a population cannot be checked."
        yield Problem("too_short", message, "Draw more.")
        return
    yield from mixing_problems(lambda: entry_names(draws), chains, length, rhat, ess, broken, stuck)
    yield from across


def mixing_problems(
    names: Callable[[], list[str]],
    chains: int,
    length: int,
    rhat: np.ndarray,
    ess: np.ndarray,
    broken: np.ndarray,
    stuck: np.ndarray,
) -> Iterator[Problem]:
    """What these diagnostics and flags, one for each scalar, show about chains of this length."""

    def finding(cause: str, badness: np.ndarray, what: str, advice: str) -> Problem:
        worst, others = int(np.argmax(badness)), int((badness > 0).sum()) - 1
        name = names()[worst]
        what = what.format(name=f"'{name}'", rhat=rhat[worst], ess=ess[worst])
        return Problem(cause, what + (f" (and {others} more)." if others else "."), advice, name)

    if broken.any():
        yield finding(
            "non_finite_draws",
            broken,
            "Draws of {name} are NaN or infinite",
            "Check the record function and the constraints for overflow.",
        )
    if length < 4:
        yield Problem("too_short", f"Chains of {length} draws cannot be checked.", "Draw more.")
        return
    if stuck.any():
        yield finding(
            "stuck",
            stuck,
            "Draws of {name} never change",
            f"Shorten the step, check the proposal, or {_USE_FLOAT64}.",
        )
    # Among many healthy parameters the largest R-hat grows by chance, as the log of their number.
    limit = 1 + (_MAX_RHAT - 1) * max(1, np.log(len(rhat)) / np.log(_FEW_PARAMETERS))
    if (rhat > limit).any():
        yield finding(
            "rhat",
            np.where(rhat > limit, rhat, 0),
            "The chains disagree: R-hat is {rhat:.3f} for {name}",
            "Run a longer warm-up and more draws; if it stays, the target may have several modes.",
        )
    wanted = _MIN_ESS_PER_CHAIN * min(chains, 4)
    if (ess < wanted).any():
        yield finding(
            "low_ess",
            np.where(ess < wanted, wanted - ess, 0),
            f"The effective sample size is {{ess:.0f}}, under {wanted}, for {{name}}",
            "Draw more, or use a kernel that mixes faster.",
        )
