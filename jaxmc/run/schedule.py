"""How warm-up is cut into windows."""

from jaxmc.core.tuner import Stage, Window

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


def warmup_windows(length: int, rows: int) -> list[Window]:
    """The windows of `length` steps, each thinned to at most `rows` rows."""
    windows, start = [], 0
    for share, stage in _PLAN:
        stop = round(share * length)
        if stop > start and (stage == Stage.SETTLE or min(stop - start, length - stop) >= _SHORTEST):
            windows.append(Window(start, stop, -(-(stop - start) // rows), stage))
            start = stop
    return windows
