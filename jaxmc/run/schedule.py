"""How warm-up is cut into windows."""

import itertools

from jaxmc.core.tuner import Window

# Where windows end, as shares of the warm-up. Short ones come first, because each new metric makes
# the next window cheaper. What follows the last of them settles the step size.
_ENDS = (0.05, 0.10, 0.17, 0.25, 0.42, 0.76)
_ROUGH_UNTIL = 0.2
_SHORTEST = 8


def warmup_windows(length: int, rows: int) -> list[Window]:
    """The windows of `length` steps, each thinned to at most `rows` rows."""
    edges = [0]
    for share in _ENDS:
        edge = round(share * length)
        if min(edge - edges[-1], length - edge) >= _SHORTEST:
            edges.append(edge)
    return [
        Window(
            start,
            stop,
            thin=-(-(stop - start) // rows),
            refit=stop < length,
            rough=stop < _ROUGH_UNTIL * length,
        )
        for start, stop in itertools.pairwise([*edges, length])
        if stop > start
    ]
