"""Choosing how rich a metric is worth its cost, and building it."""

import math
from typing import NamedTuple, Self

import numpy as np

from jaxmc.core.arrays import AnyArray, namespace
from jaxmc.core.metric import DiagonalMetric, LowRankMetric, Metric
from jaxmc.tuning.metric import History, as_dense, strongest, widest_spread

FORMS = ("diagonal", "dense", "low_rank")
# Up to this dimension the metric is dense unless the user says otherwise.
ALWAYS_DENSE = 48
# Up to this dimension warm-up may gather enough draws for a dense metric, and choose it.
MAYBE_DENSE = 2048
_MAX_DENSE = 8192
_DEFAULT_RANK, _MAX_RANK = 32, 128


class Form(NamedTuple):
    """One of `FORMS`, with the number of directions of a low-rank metric."""

    name: str
    rank: int = 0

    @classmethod
    def from_shape(cls, asked: object, size: int) -> Self:
        """The form that the user named, or else the one that suits this dimension."""
        name = asked if isinstance(asked, str) else "dense" if size <= ALWAYS_DENSE else "diagonal"
        if name == "dense" and size > _MAX_DENSE:
            raise ValueError(
                f"metric='dense' is limited to {_MAX_DENSE} dimensions, and this target has "
                f"{size}. Use 'low_rank' or 'diagonal'."
            )
        return cls(name, min(_DEFAULT_RANK, size) if name == "low_rank" else 0)

    @classmethod
    def from_fit(cls, fitted: LowRankMetric) -> Self:
        """The cheapest form that keeps most of what this fit gains over a diagonal metric."""
        logs, size = np.log(fitted.stretch), len(fitted.scale)
        needed = int((np.abs(logs) > math.log(1.6)).sum())
        if np.ptp(logs) < math.log(3):
            return cls("diagonal")
        if needed > min(size // 4, _MAX_RANK) and size <= MAYBE_DENSE:
            return cls("dense")
        # Few distinct ranks mean few distinct programs to compile.
        return cls("low_rank", min(max(4, 2 ** (needed - 1).bit_length()), _MAX_RANK))

    def build(self, fitted: LowRankMetric, unit_volume: bool) -> Metric:
        """A metric of this form. With `unit_volume` it has the fit's shape but determinant one."""
        xp = namespace(fitted)
        if self.name != "dense":
            fitted = strongest(fitted, self.rank)
        if unit_volume:
            log_volume = xp.log(fitted.scale).sum() + xp.log(fitted.stretch).sum()
            fitted = fitted.replace(scale=fitted.scale / xp.exp(log_volume / len(fitted.scale)))
        if self.name == "diagonal":
            return DiagonalMetric(fitted.scale)
        return as_dense(fitted) if self.name == "dense" else fitted


def unstretched(scale: AnyArray) -> LowRankMetric:
    """A fit that knows only each coordinate's scale."""
    xp = namespace(scale)
    return LowRankMetric(scale, xp.zeros((1, len(scale)), scale.dtype), xp.ones(1, scale.dtype))


def is_anisotropic(history: History, scale: AnyArray) -> bool:
    """A cheap test for directions that a diagonal metric leaves much too wide or too narrow."""
    widest, steepest = (widest_spread(x, history.used) for x in history.scaled(scale)[:2])
    return bool(widest * max(steepest, 1) > 2.5)
