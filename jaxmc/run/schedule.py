"""How a run is cut into windows."""

from typing import NamedTuple

from jaxmc.core.target import Point
from jaxmc.core.tuner import Stage, Tuner, Window

# Where windows end, as shares of the warm-up. Short ones come first, because each new metric makes
# the next window cheaper.
_PLAN = (
    (0.05, Stage.ROUGH),
    (0.10, Stage.ROUGH),
    (0.17, Stage.ROUGH),
    (0.25, Stage.LAST_ROUGH),
    (0.42, Stage.FIT),
    (0.76, Stage.LAST_FIT),
    (1.00, Stage.SETTLE),
)
_SHORTEST = 8


class Schedule(NamedTuple):
    """The windows of a run. With `may_extend`, a tuner may ask for more warm-up."""

    warmup: list[Window]
    sampling: Window
    may_extend: bool


def plan(tuner: Tuner, states: Point, warmup: int | None, draws: int, thin: int) -> Schedule:
    """The schedule for these arguments of `sample`."""
    length = tuner.default_length(states) if warmup is None else warmup
    sampling = Window(length, length + draws * thin, thin, Stage.SAMPLE)
    return Schedule(_warmup_windows(length, tuner.rows), sampling, may_extend=warmup is None)


def _warmup_windows(length: int, rows: int) -> list[Window]:
    """The windows of `length` steps, each thinned to at most `rows` rows."""
    windows, start = [], 0
    for share, stage in _PLAN:
        stop = round(share * length)
        if stop > start and (
            stage == Stage.SETTLE or min(stop - start, length - stop) >= _SHORTEST
        ):
            windows.append(Window(start, stop, -(-(stop - start) // rows), stage))
            start = stop
    return windows
