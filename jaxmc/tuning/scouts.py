"""A cheap look for a second mode, which decides whether the full search is worth compiling.

Scouts land at widening distances from the mode that is known, and climb. A second mode is a summit
with a valley between it and the highest one. A funnel's neck has no summit, so it never counts.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.core.arrays import AnyArray, Array, namespace
from jaxmc.core.metric import Metric
from jaxmc.core.target import Point, Unconstrained
from jaxmc.tuning.climbing import Climb, Spot, is_close, rounding, values_at

_LEAST_SCOUTS, _MAX_ROUNDS = 24, 8
# How far scouts land in each coordinate: most in the known mode's widths, the rest in plain units.
_WIDTHS, _UNITS = (3.0, 1000.0), (1.0, 50.0)
GOLDEN = 0.6180339887
# Shares of the way from a point to the highest summit. The first shows that the point is no ledge.
_STATIONS = (-0.1, 0.2, 0.5, 0.75)
# A chain crosses a shallower valley by itself.
_VALLEY = 1.5
# A climber stalls in a funnel's neck too, but the slope there stays steeper than these.
_LEVEL, _GENTLE = 0.5, 3.0
# A doubtful top is a mode if it is this many standard deviations from a chain, and about as high.
_OUT_OF_REACH, _AS_HIGH, _JUDGES = 15.0, 5.0, 8


class Sighting(NamedTuple):
    """What the scouts saw.

    Attributes:
        has_rival: Whether there is a second mode that may matter.
        summits: The two highest.
        doubtful: The highest tops on either side of a valley, if they never settled: on a long,
            thin or pointed hill a climber may not. Values are `-inf` where there is none.
    """

    has_rival: Array
    summits: Spot
    doubtful: Spot


class Scouts(NamedTuple):
    """The state of the look.

    Attributes:
        summits: The highest, and the highest beyond a valley from it; `-inf` until one is found.
        tops: The coordinates that each climber reached.
        is_promising: Whether it is still climbing, beyond a valley.
        is_leading: Whether it is the highest while no summit is known.
    """

    summits: Spot
    doubtful: Spot
    tops: Array
    is_promising: Array
    is_leading: Array
    sent: Array
    rounds: Array

    @classmethod
    def at_home(cls, origins: Array) -> Self:
        none = Spot(origins[:2], jnp.full(2, -jnp.inf, origins.dtype), origins[:2])
        no = jnp.zeros(len(origins), bool)
        return cls(none, none, origins, no, no, jnp.int32(0), jnp.int32(0))

    @property
    def is_climbing(self) -> Array:
        return self.is_promising | self.is_leading

    @property
    def go_on(self) -> Array:
        return ((self.sent < _LEAST_SCOUTS) | self.is_promising.any()) & (self.rounds < _MAX_ROUNDS)

    def sent_out(
        self, view: Unconstrained, spots: Spot, scale: Array, start: Array, noise: Array
    ) -> tuple[Self, tuple[Array, Array]]:
        """For each climber a usable point and a jump from it. `noise` is `[row, climber, d]`."""
        base, height = spots.coordinates[jnp.argmax(spots.value)], spots.value.max()
        is_free = ~self.is_climbing[:, None]
        number = self.sent + jnp.cumsum(is_free, 0, dtype=jnp.int32) - 1
        share = number.astype(scale.dtype) * GOLDEN % 1  # well spread, however many are sent
        widths, units = (near * (far / near) ** share for near, far in (_WIDTHS, _UNITS))
        radius = jnp.where(number % 4 == 3, units, widths * scale)

        # Of several landing places, take the one that is highest for its distance.
        ways = 3**0.5 * jnp.concatenate([noise, jnp.roll(noise, 1, 1)])
        onward = (base - start) / scale + 1e-3 * ways[0]  # some try the line through the start
        onward = onward / jnp.sqrt(jnp.mean(onward**2, 1, keepdims=True))
        ways = ways.at[0].set(jnp.where(number % 2 == 0, onward, ways[0]))
        ways = jnp.concatenate([ways, -ways])
        falls = (height - values_at(view, base + radius * ways)) / jnp.sum(ways**2, 2)
        jump = radius * ways[jnp.argmin(falls, 0), jnp.arange(len(radius))]
        # In many dimensions chance finds little, but a symmetry may put a mode opposite.
        jump = jnp.where(number < 2, 2 * (jnp.where(number == 0, 0, start) - base), jump)
        scouts = self._replace(sent=number[-1, 0] + 1, rounds=self.rounds + 1)
        return scouts, (jnp.where(is_free, base, self.tops), jnp.where(is_free, jump, 0))

    def returned(self, view: Unconstrained, ends: Climb) -> Self:
        """What is known after these climbs."""
        points = jax.tree.map(lambda *x: jnp.concatenate(x), self.summits, ends.top)
        is_summit = ends.has_stalled & (ends.slope < _LEVEL)
        is_summit = jnp.concatenate([self.summits.value > -jnp.inf, is_summit])
        heights = jnp.where(is_summit, points.value, -jnp.inf)
        leader = jnp.argmax(jnp.where(is_summit.any(), heights, points.value))

        shares = jnp.array(_STATIONS, heights.dtype)[:, None, None]
        way = points.coordinates[leader] - points.coordinates
        stations = values_at(view, points.coordinates + shares * way)
        lower = jnp.minimum(points.value, points.value[leader])
        is_apart = stations[1:].min(0) < lower - _VALLEY - rounding(lower)

        is_gentle = jnp.concatenate([is_summit[:2], ends.slope < _GENTLE])
        gentle = jnp.where(is_gentle, points.value, -jnp.inf)

        def pair(values: Array, is_beyond: Array) -> Spot:
            beyond = jnp.where(is_beyond, values, -jnp.inf)
            rows = jnp.stack([leader, jnp.argmax(beyond)])
            values = jnp.stack([values[leader], beyond.max()])
            return Spot(points.coordinates[rows], values, points.gradient[rows])

        return self._replace(
            summits=pair(heights, is_apart & (stations[0] < points.value)),
            doubtful=pair(gentle, is_apart),
            tops=ends.top.coordinates,
            is_promising=(is_apart & ~is_summit)[2:],
            is_leading=((jnp.arange(len(heights)) == leader) & ~is_summit)[2:],
        )

    def sighting(self, lowest_start: Array) -> Sighting:
        """The verdict, for chains of which the lowest starts at this value."""
        size = self.tops.shape[1]
        has_rival = is_close(self.summits.value[1], lowest_start, size)
        return Sighting(has_rival, self.summits, self.doubtful)


def is_out_of_reach(
    tops: Spot, states: Point, rows: AnyArray, filled: AnyArray, metric: Metric
) -> AnyArray:
    """Whether a chain would never get to a top, by its first `filled` of `[row, chain, d]`."""
    xp = namespace(tops, states, rows)
    tops, states, rows, metric = jax.tree.map(xp.asarray, (tops, states, rows, metric))
    rows, size = rows[:, :: -(-rows.shape[1] // _JUDGES)], rows.shape[2]
    is_used = (xp.arange(len(rows)) < filled)[:, None, None]
    heights = states.log_density + (0 if states.log_jacobian is None else states.log_jacobian)
    with np.errstate(all="ignore"):
        means = xp.where(is_used, rows, 0).sum(0) / is_used.sum(dtype=rows.dtype)
        gaps = (tops.coordinates[:, None] - means).reshape(-1, size)
        offsets = xp.where(is_used, rows - means, 0).reshape(-1, size)
        gaps, offsets = xp.split(metric.whiten(xp.concatenate([gaps, offsets])), [len(gaps)])
        # The spread within chains, along the way to each top from each chain.
        spread = xp.sqrt(((offsets @ gaps.T) ** 2).sum(0) / (is_used.sum() * len(means)))
        is_far = (gaps**2).sum(1) > _OUT_OF_REACH * spread
    is_high = tops.value > heights.min() - _AS_HIGH
    return (is_far.reshape(len(is_high), -1).any(1) & is_high).any() & xp.isfinite(tops.value).all()
