"""How the chains moved in one window, for kernels that tune a trajectory length."""

from typing import NamedTuple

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
        # A small correlation between thinned rows is noise, and its root would be large.
        is_telling = (between_rows > 0.3) & self.is_alone
        return xp.where(is_telling, xp.abs(between_rows) ** (1 / self.window.thin), 0)
