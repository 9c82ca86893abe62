"""An exact test of whether independent chains have the same law before and after some steps.

If they do, a chain is as likely to enter any fixed set as to leave it, whatever the kernel. So the
entries and exits are fair coin tosses, and a binomial test needs no approximation. The sets are cut
from a share of the draws that takes no other part, and Bonferroni's bound joins the tests.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

_LEVELS = (0, 0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 0.98)
_PILOT_SHARE = 8
_MOST_ENTRIES, _MOST_PAIRED, _MOST_ROTATED = 256, 8, 32


class Verdict(NamedTuple):
    """The strongest evidence against a kernel.

    Attributes:
        p_value: Corrected for the number of sets tried. For a right kernel, it is under any `p`
            with probability at most `p`.
        finding: The set whose share of the chains changed most surely.
    """

    p_value: float
    finding: str


class Snapshot(NamedTuple):
    """Independent chains at one time: `[chain, entry]` and `[chain]`."""

    entries: np.ndarray
    log_density: np.ndarray


def compare(before: Snapshot, after: Snapshot, names: list[str]) -> Verdict:
    """Test that each chain has the same law in both snapshots."""
    from scipy.special import bdtr

    pilot, tests = len(before.entries) // _PILOT_SHARE, []
    for name, values in _features(before, after, names, pilot):
        for cut in np.unique(np.quantile(values[0, :pilot], _LEVELS, method="lower")):
            first, last = values[:, pilot:] <= cut
            exits, entries = np.count_nonzero(first & ~last), np.count_nonzero(last & ~first)
            p_value = 2 * bdtr(min(exits, entries), exits + entries, 0.5)
            tests.append((p_value, -abs(exits - entries), name, cut, first.mean(), last.mean()))
    p_value, _, name, cut, first, last = min(tests)
    finding = f"the share of chains with {name} <= {cut:.4g} went from {first:.4f} to {last:.4f}"
    return Verdict(min(1.0, float(p_value) * len(tests)), finding)


def strongest(verdicts: list[Verdict]) -> Verdict:
    """Several verdicts as one."""
    p_value, finding = min(verdicts)
    return Verdict(min(1.0, p_value * len(verdicts)), finding)


def require_rate(false_alarm: float) -> None:
    """Refuse a false-alarm rate that is no probability."""
    if not 0 < false_alarm < 1:
        raise ValueError(f"false_alarm must be in (0, 1); got {false_alarm!r}.")


def _features(
    before: Snapshot, after: Snapshot, names: list[str], pilot: int
) -> Iterator[tuple[str, np.ndarray]]:
    """Functions of a position that show a wrong location, spread or dependence: `[2, chain]`."""
    from scipy.special import ndtri

    yield "the log density", np.stack([before.log_density, after.log_density])
    chosen = np.sort(np.random.default_rng(0).permutation(len(names))[:_MOST_ENTRIES])
    labels, scores = (
        [f"'{names[i]}'" for i in chosen],
        np.empty((len(chosen), 2, len(after.entries))),
    )
    for k, i in enumerate(chosen):
        values = np.stack([before.entries[:, i], after.entries[:, i]])
        ladder = np.sort(values[0, :pilot])
        ranks = np.searchsorted(ladder, values, "left") + np.searchsorted(ladder, values, "right")
        scores[k] = ndtri((ranks + 1) / (2 * pilot + 2))
        yield labels[k], values
        yield f"the absolute normal score of {labels[k]}", np.abs(scores[k])
    if len(chosen) == 1:
        return

    yield "the sum of normal scores", scores.sum(0)
    yield "the sum of squared normal scores", (scores**2).sum(0)
    neighbours = itertools.pairwise(range(len(chosen)))
    for j, k in {*neighbours, *itertools.combinations(range(min(len(chosen), _MOST_PAIRED)), 2)}:
        yield (
            f"the product of the normal scores of {labels[j]} and {labels[k]}",
            scores[j] * scores[k],
        )
    # A strong correlation hides errors across it from every entry by itself.
    axes = np.linalg.eigh(np.cov(scores[:, 0, :pilot]))[1].T[:_MOST_ROTATED]
    for k, axis in enumerate(axes):
        values = np.abs(np.tensordot(axis, scores, 1))
        yield f"the distance along principal axis {len(chosen) - k} of the normal scores", values
