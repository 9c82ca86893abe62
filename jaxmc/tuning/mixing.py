"""How the chains moved in one window, to tune a trajectory's length and a warm-up's by."""

from typing import Any, NamedTuple

import numpy as np

from jaxmc.core.arrays import AnyArray, namespace
from jaxmc.core.metric import Metric
from jaxmc.core.tuner import Stage, Window
from jaxmc.tuning.metric import widest_spread


class Mixing(NamedTuple):
    """A window's draws. Its statistics are worked out only when a kernel asks.

    Attributes:
        draws: `[rows * chains, d]`.
        used: True for the draws that are filled.
        metric: The metric of the next window.
        length: The mean length of a trajectory: gradients times step size.
        new_form: Whether that metric has another form than the one that the draws were made with.
        is_alone: Whether the kernel moved them by itself, and so is to blame if they moved slowly.
    """

    draws: AnyArray
    used: AnyArray
    chains: int
    metric: Metric
    length: AnyArray
    window: Window
    new_form: bool
    is_alone: bool = True

    @property
    def is_last(self) -> AnyArray:
        """Whether this window settles the metric."""
        return self.window.stage == int(Stage.LAST_FIT)

    @property
    def reach(self) -> AnyArray:
        """The largest standard deviation in any whitened direction."""
        return widest_spread(self.metric.whiten(self.draws), self.used)

    @property
    def autocorrelation(self) -> AnyArray:
        """That of the slowest coordinate over one step, within chains."""
        xp, draws = namespace(self.draws), self.draws.reshape(-1, self.chains, self.draws.shape[1])
        inside = (xp.arange(len(draws)) < self.window.rows)[:, None, None]
        draws = xp.where(inside, draws - draws[0], 0)
        draws = xp.where(inside, draws - draws.sum(0) / inside.sum(dtype=draws.dtype), 0)
        # Each chain counts equally, or one excursion into a heavy tail would decide.
        ratio = (draws[1:] * draws[:-1]).sum(0) / (draws**2).sum(0)
        between_rows = xp.nan_to_num(ratio).mean(0).max()
        return _over_one_step(between_rows, self.window) * self.is_alone


def persistence(rows: Any, window: Window) -> float:
    """The largest share of its offset that a coordinate of `[row, chain, d]` keeps over a step."""
    rows = np.asarray(rows)[: window.rows]
    if len(rows) < 2:
        return 0.0
    with np.errstate(all="ignore"):
        rows = rows - rows.mean((0, 1))
        between_rows = np.nan_to_num((rows[1:] * rows[:-1]).mean((0, 1)) / rows.var((0, 1))).max()
    return float(_over_one_step(between_rows, window))


def persistence_across_chains(rows: AnyArray, window: Window) -> AnyArray:
    """The largest correlation over one step, of any coordinate or of its distance from the mean.

    It is measured across the chains of `[row, chain, d]`, between a window's last two rows, and
    is zero unless it stands out from the noise.
    """
    xp, (_, chains, size) = namespace(rows, window), rows.shape
    last = xp.clip(window.rows, 2, len(rows)) - 1
    with np.errstate(all="ignore"):
        x = xp.stack([rows[last - 1], rows[last]])
        x = x - x.mean(1, keepdims=True)
        x = xp.concatenate([x, xp.abs(x) - xp.abs(x).mean(1, keepdims=True)], axis=2)
        x = x / xp.sqrt((x**2).mean(1, keepdims=True))
        largest = xp.clip(xp.nan_to_num((x[0] * x[1]).mean(0)).max(), 0, 1)
    noise = ((2 * np.log(2 * size)) ** 0.5 + 2) / chains**0.5
    steps = xp.clip(window.stop - window.start - last * window.thin, 1, window.thin)
    return xp.where(largest > noise, largest ** (1 / steps), 0).astype(rows.dtype)


def _over_one_step(between_rows: AnyArray, window: Window) -> AnyArray:
    """A small correlation between thinned rows is noise, and its root would be large."""
    xp = namespace(between_rows, window)
    return xp.where(between_rows > 0.3, xp.abs(between_rows) ** (1 / window.thin), 0)
