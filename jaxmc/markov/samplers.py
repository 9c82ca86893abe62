"""The exact transition matrices of Metropolis-Hastings and Gibbs samplers."""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from jaxmc.core.accept import METROPOLIS, Rule
from jaxmc.core.checks import require_choice
from jaxmc.markov.inputs import as_matrix, as_weights, require_size

# The rule sees arrays of this one length, so that JAX compiles its operations once.
_CHUNK = 2**14
_ROUNDING = 4 * np.finfo(np.float64).eps
_SCANS = ("systematic", "random", "symmetric")


def metropolis_hastings(target: Any, proposal: Any, rule: Rule = METROPOLIS) -> np.ndarray:
    """The matrix of Metropolis-Hastings, from the acceptance rule that the kernels use.

    From a state with no mass, where a run cannot start, every proposal is accepted.

    Args:
        target: The probability of each state, up to a constant.
        proposal: A transition matrix. One row alone is an independence proposal.
        rule: `Metropolis()`, `Barker()`, `Hastings(gamma)`, or any function of an array of log
            ratios that returns the probabilities of accepting.
    """
    target, proposal = _checked(target, proposal)
    moves = proposal > 0
    moves[target == 0] = False
    acceptance = np.ones_like(proposal)
    acceptance[moves] = _apply(rule, _log_ratios(target, proposal)[moves])
    P = proposal * acceptance
    # Summing what is rejected leaves an exact zero where nothing is, and the period depends on it.
    P[np.diag_indices_from(P)] += (proposal - P).sum(1)
    return P


def log_ratios(target: Any, proposal: Any) -> np.ndarray:
    """The log Hastings ratio of each move `[from, to]`; NaN for a move that is never proposed.

    The arguments are those of `metropolis_hastings`.
    """
    return _log_ratios(*_checked(target, proposal))


def _checked(target: Any, proposal: Any) -> tuple[np.ndarray, np.ndarray]:
    with contextlib.suppress(TypeError, ValueError):  # `as_matrix` names what is wrong
        if np.ndim(proposal) == 1:
            proposal = np.broadcast_to(proposal, np.shape(proposal) * 2)
    proposal = as_matrix(proposal, "proposal")
    return as_weights(target, "target", len(proposal)), proposal


def _log_ratios(target: np.ndarray, proposal: np.ndarray) -> np.ndarray:
    with np.errstate(divide="ignore", invalid="ignore"):
        log_flow = np.log(target)[:, None] + np.log(proposal)
        ratios = log_flow.T - log_flow
    # A ratio of one must not round to a rare rejection, which would hide a period.
    ratios[abs(ratios) < _ROUNDING * (1 - log_flow)] = 0
    ratios[proposal == 0] = np.nan
    return ratios


def _apply(rule: Rule, log_ratio: np.ndarray) -> np.ndarray:
    if not callable(rule) or isinstance(rule, type):
        raise ValueError(f"rule must be a rule such as jaxmc.Barker(); got {rule!r}.")
    chunks = np.pad(log_ratio, (0, -len(log_ratio) % _CHUNK)).reshape(-1, _CHUNK)
    # These settings hold for this thread and this block alone.
    with jax.enable_x64(), jax.ensure_compile_time_eval():
        probability = np.concatenate([np.asarray(rule(jnp.asarray(chunk))) for chunk in chunks])
    probability = probability[: len(log_ratio)]
    if not (usable := (probability >= 0) & (probability <= 1 + _ROUNDING)).all():
        worst = usable.argmin()
        raise ValueError(
            f"rule must return probabilities; it gave {probability[worst]:.6g} for the log ratio "
            f"{log_ratio[worst]:.6g}."
        )
    return np.where(probability > 1 - _ROUNDING, 1, probability)


def gibbs(
    joint: Any, scan: str = "systematic", blocks: Sequence[int | Sequence[int]] | None = None
) -> np.ndarray:
    """The matrix of a Gibbs sampler. The states are the entries of `joint`, in row-major order.

    Where the other variables have values of no mass, a block is redrawn uniformly.

    Args:
        joint: The probabilities up to a constant, with an axis for each variable.
        scan: `"systematic"` redraws the blocks in order, `"symmetric"` in order and then in
            reverse, and `"random"` redraws one, picked uniformly.
        blocks: Each is an axis, or a tuple of axes that are redrawn together. Axes that are left
            out stay fixed. `None` is every axis, one at a time.
    """
    require_choice("scan", scan, _SCANS)
    require_size(np.size(joint))
    joint = as_weights(joint, "joint")
    given = range(joint.ndim) if blocks is None else blocks
    order = [normalize_axis_tuple(block, joint.ndim, "blocks") for block in given]
    if not order:
        raise ValueError("There is no block to redraw: joint needs an axis, and blocks an entry.")
    laws = np.eye(joint.size).reshape(*joint.shape, -1)  # a law for each start, on the last axis
    if scan == "random":
        laws = functools.reduce(np.add, (_redraw(laws, joint, axes) for axes in order)) / len(order)
    else:
        for axes in order if scan == "systematic" else order + order[-2::-1]:
            laws = _redraw(laws, joint, axes)
    return np.ascontiguousarray(laws.reshape(joint.size, -1).T)


def _redraw(laws: np.ndarray, joint: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    """The laws after one block is drawn from its conditional. It is no product of matrices."""
    rest = joint.sum(axes, keepdims=True)
    uniform = np.full_like(joint, 1 / math.prod(joint.shape[axis] for axis in axes))
    conditional = np.divide(joint, rest, out=uniform, where=rest > 0)
    return laws.sum(axes, keepdims=True) * conditional[..., None]
