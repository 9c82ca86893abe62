"""Slice sampling along lines, written as ticks of one density call each.

Each chain goes through its lines at its own pace, so in a batch the short and the long average out
over a step. Offsets along a line are in units of the step size.
"""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxmc.core.accept import guard
from jaxmc.core.arrays import Array, PyTree, select
from jaxmc.core.checks import is_count, require, require_choice
from jaxmc.core.info import Fault, Info, faults_at
from jaxmc.core.random import Noise, NoiseShape, threefry, unit_interval
from jaxmc.core.target import Point, Target, Unconstrained
from jaxmc.core.ticking import Pace
from jaxmc.kernels.ticking import TickingKernel

# Each rejection shrinks a bracket by a factor of about 1.6.
MAX_REJECTIONS = 100
_SPARE_BITS = 9  # of a word, besides those of a uniform


class _Line(NamedTuple):
    """A bracket around the current point, which is at offset zero."""

    depth: Array  # the slice's log height, less the log density at the current point
    left: Array
    right: Array
    left_steps: Array  # how many more times that end may step out
    right_steps: Array
    rejections: Array


class _Sweep(NamedTuple):
    ticks: Array
    going: Array
    words: tuple[Array, Array]  # drawn a tick ahead, or XLA would draw them again for each use
    lines_done: Array
    point: Point
    line: _Line
    opens_line: Array
    first_hits: Array
    faults: Array
    truncated: Array


class Slice(TickingKernel):
    """Slice sampling with stepping out and shrinkage (Neal, 2003).

    It leaves any target on real arrays invariant, and needs no gradient. A line costs about five
    density calls, and a poor step size costs only more calls. Past a few dozen dimensions prefer
    `NUTS`. `step_size` is the width of the first bracket, and the acceptance rate is the share of
    lines whose first draw fell in the slice.

    Attributes:
        along: "coordinates" makes a step one line along each axis of the metric. "directions"
            makes it one line in a random direction, which is reversible.
        max_steps: A bracket grows to at most this many times `step_size`. A power of two.
    """

    along: str = dataclasses.field(default="coordinates", kw_only=True)
    max_steps: Any = dataclasses.field(default=64, kw_only=True)

    uses_gradient: ClassVar[bool] = False

    def validate(self) -> None:
        super().validate()
        require_choice("along", self.along, ("coordinates", "directions"))
        require(
            "max_steps",
            self.max_steps,
            f"a power of two from 2 to {4**_SPARE_BITS}",
            lambda x: is_count(x) and (x & (x - 1) == 0) & (x >= 2) & (x <= 4**_SPARE_BITS),
        )

    def open(self, target: Unconstrained, noise: Noise, state: Point) -> _Sweep:
        return _Sweep(
            ticks=jnp.uint32(0),
            going=jnp.bool_(self._lines(state) > 0),
            words=(noise.words[2], noise.words[3]),
            lines_done=jnp.int32(0),
            point=state.replace(position=None),
            line=self._new_line(noise.words[2], noise.words[3], noise.normal.dtype),
            opens_line=jnp.bool_(False),
            first_hits=jnp.int32(0),
            faults=jnp.int32(0),
            truncated=jnp.bool_(False),
        )

    def close(self, target: Unconstrained, end: _Sweep) -> tuple[Point, Info]:
        state = end.point.replace(position=target.space.constrain(end.point.coordinates)[0])
        return state, Info(
            acceptance_rate=end.first_hits.astype(state.log_density.dtype) / self._lines(state),
            log_density=state.log_density,
            faults=end.faults,
            truncated=end.truncated,
        )

    def noise_shape(self, target: Target, position: PyTree) -> NoiseShape:
        shape = super().noise_shape(target, position)._replace(uniforms=0, words=4)
        return shape if self.along == "directions" else shape._replace(normals=0)

    def default_step_size(self, size: int) -> float:
        return 3.5

    def default_acceptance(self, size: int) -> float:
        return 0.5

    def steps_per_draw(self, size: int) -> int:
        return 2 if self.along == "coordinates" else min(2 * size, 100)

    def _lines(self, point: Point) -> int:
        return point.coordinates.size if self.along == "coordinates" else 1

    def _new_line(self, first: Array, second: Array, dtype: Any) -> _Line:
        height, place = (unit_interval(w, w << 31, dtype) for w in (first, second))
        spare = (first << _SPARE_BITS) | (second & (2**_SPARE_BITS - 1))
        # The budget is split at random, or the way back would not be as likely.
        left_steps = spare.astype(jnp.int32) & jnp.asarray(self.max_steps - 1, jnp.int32)
        right_steps = jnp.asarray(self.max_steps - 1, jnp.int32) - left_steps
        return _Line(jnp.log(height), -place, 1 - place, left_steps, right_steps, jnp.int32(0))

    def tick(self, target: Unconstrained, pace: Pace, noise: Noise, sweep: _Sweep) -> _Sweep:
        """Test one end of the bracket, or one draw from it. A finished chain runs along."""
        x, active = sweep.point.coordinates, sweep.going
        # A line's first tick tests an end, so the words serve either a new line or a draw.
        line = select(sweep.opens_line, self._new_line(*sweep.words, x.dtype), sweep.line)
        at_left = line.left_steps > 0
        at_right = ~at_left & (line.right_steps > 0)
        drawing = ~at_left & ~at_right
        uniform = unit_interval(sweep.words[0], sweep.words[0] << 31, x.dtype)
        offset = jnp.where(at_left, 0, jnp.where(at_right, 1, uniform))
        offset = line.left + offset * (line.right - line.left)

        if self.along == "coordinates":
            axis = (jnp.arange(x.size) == sweep.lines_done).astype(x.dtype)
        else:
            axis = noise.normal * lax.rsqrt(jnp.sum(noise.normal**2))
        trial = target.evaluate(x + offset * self.step_size * self.metric.push(axis))
        rise = guard(target.logdensity(trial) - target.logdensity(sweep.point), trial)
        # The point itself is in its slice, even if rounding gives it another value this time.
        inside = (rise > line.depth) | (trial.coordinates == x).all()

        hit, miss = active & drawing & inside, drawing & ~inside
        gives_up = active & miss & (line.rejections >= MAX_REJECTIONS)
        narrowed = _Line(
            depth=line.depth,
            left=jnp.where(miss & (offset < 0), offset, line.left - (at_left & inside)),
            right=jnp.where(miss & (offset >= 0), offset, line.right + (at_right & inside)),
            left_steps=jnp.where(at_left & inside, line.left_steps - 1, 0),
            right_steps=jnp.where(at_right, inside * (line.right_steps - 1), line.right_steps),
            rejections=line.rejections + miss,
        )
        is_widest = line.right - line.left > self.max_steps - 0.5
        faults = faults_at(trial) | jnp.where(gives_up, int(Fault.LOOP_CAP), 0)
        lines_done = sweep.lines_done + (hit | gives_up)
        return _Sweep(
            ticks=sweep.ticks + 1,
            going=lines_done < self._lines(trial),
            words=threefry(noise.words, sweep.ticks, jnp.uint32(0)),
            lines_done=lines_done,
            point=select(hit, trial.replace(position=None), sweep.point),
            line=narrowed,
            opens_line=hit | gives_up,
            first_hits=sweep.first_hits + (hit & (line.rejections == 0)),
            faults=sweep.faults | jnp.where(active, faults, 0).astype(jnp.int32),
            truncated=sweep.truncated | (active & is_widest),
        )
