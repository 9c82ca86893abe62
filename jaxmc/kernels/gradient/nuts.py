"""The No-U-Turn sampler, written as ticks of one gradient each.

Number the points of a trajectory in the order they are made, from 0 for its start. Point `n`
completes one balanced subtree for each trailing one in the binary form of `n`, and the trajectory
has doubled when `n` is all ones. So a stack with one finished subtree per level, merged like the
carries of a binary counter, makes every U-turn check of the recursive algorithm.
"""

import dataclasses
import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxmc.core.accept import guard
from jaxmc.core.arrays import Array, PyTree, namespace, select
from jaxmc.core.checks import count, require
from jaxmc.core.info import Info, faults_at
from jaxmc.core.lockstep import any_chain, set_row
from jaxmc.core.random import Noise, NoiseShape, threefry, unit_interval
from jaxmc.core.struct import static
from jaxmc.core.target import Point, Target, Unconstrained
from jaxmc.kernels.gradient.hamiltonian import DIVERGENCE, Dynamics, HamiltonianKernel, Phase
from jaxmc.tuning.mixing import Mixing

_ROUGH_DEPTH, _MAX_DEPTH = 5, 20
# Lag-1 autocorrelations that call for longer trajectories. A richer metric makes the bulk of the
# coordinates turn sooner, so after a change of form a smaller one does.
_SLOW, _SLOW_AFTER_NEW_FORM = 0.55, 0.3


class _Span(NamedTuple):
    """The momenta that U-turn checks need of consecutive points: both ends', and the sum."""

    first: Array
    last: Array
    total: Array


class _Trajectory(NamedTuple):
    size: Array  # points made, the same in all chains of a batch
    words: tuple[Array, Array]  # drawn a tick ahead, or XLA would draw them again for each use
    growing: Array
    edge: Phase  # the end that moves, always forwards: turning round negates the momenta
    far: Phase
    stack: _Span  # [level, d]
    draw: tuple[Point, Array]  # with its energy, from the finished doublings
    candidate: tuple[Point, Array]  # the same, from the doubling under way
    log_weight: Array
    candidate_log_weight: Array
    acceptance_sum: Array
    num_steps: Array
    faults: Array
    energy_error: Array


class NUTS(HamiltonianKernel):
    """The multinomial No-U-Turn sampler (Hoffman and Gelman, 2014; Betancourt, 2017).

    It leaves any target on real arrays invariant. A step doubles a trajectory until it turns
    back, at up to `2**max_depth - 1` gradients; chains in a batch wait for the longest. One step
    size serves the whole target, so it diverges in funnels.

    Attributes:
        max_depth: The most doublings, from 1 to 20.
        min_length: U-turns are ignored within stretches shorter than this, in points times step
            size. `None` is 0, unless warm-up finds a coordinate that mixes much slower than most.
        depth_limit: A lower limit that changes without compiling again. Warm-up uses it.
    """

    max_depth: int = static(default=10, kw_only=True)
    min_length: Any = dataclasses.field(default=None, kw_only=True)
    depth_limit: Any = dataclasses.field(default=_MAX_DEPTH, kw_only=True, repr=False)

    def validate(self) -> None:
        super().validate()
        count("max_depth", self.max_depth, 1, _MAX_DEPTH)
        require("min_length", self.min_length, "zero or more", lambda x: x >= 0)

    def transition(self, noise: Noise, target: Unconstrained, state: Point) -> tuple[Point, Info]:
        dynamics = Dynamics(target, self.metric)
        start = self._begin(dynamics, noise, state)
        most = 2 ** jnp.minimum(self.max_depth, self.depth_limit)
        end = lax.while_loop(
            lambda path: any_chain(path.growing) & (path.size < most),
            lambda path: self._tick(dynamics, noise, start.draw[1], path),
            start,
        )
        point, energy = end.draw
        state = point.replace(position=target.space.constrain(point.coordinates)[0])
        return state, Info(
            acceptance_rate=end.acceptance_sum / end.num_steps,
            log_density=state.log_density,
            faults=end.faults,
            num_gradients=end.num_steps,
            energy=energy,
            energy_error=end.energy_error,
            diverging=end.energy_error > DIVERGENCE,
            tree_depth=32 - lax.clz(end.num_steps),
            truncated=end.growing,
        )

    def noise_shape(self, target: Target, position: PyTree) -> NoiseShape:
        return super().noise_shape(target, position)._replace(uniforms=0, words=4)

    def hurried(self, rough: Array) -> Self:
        return self.replace(
            depth_limit=jnp.where(rough, _ROUGH_DEPTH, _MAX_DEPTH).astype(jnp.int32)
        )

    def with_length(self, unset: frozenset[str], mixing: Mixing | None) -> Self:
        if "min_length" not in unset:
            return self
        if mixing is None:
            return self.replace(min_length=0.0)
        # The bulk of the coordinates decides when a trajectory turns. A slow one then only
        # diffuses, so that 1 - autocorrelation grows as the square of the length.
        xp, slowest = namespace(mixing.draws), mixing.autocorrelation
        slow = _SLOW_AFTER_NEW_FORM if mixing.new_form else _SLOW
        longer = mixing.length * xp.sqrt(0.7 / xp.maximum(1 - slowest, 0.175))
        return self.replace(min_length=xp.where(mixing.is_last & (slowest > slow), longer, 0))

    def _begin(self, dynamics: Dynamics, noise: Noise, state: Point) -> _Trajectory:
        # The first direction needs no coin, because the momentum's sign is one.
        phase = dynamics.launch(state, noise.normal)
        draw = (state.replace(position=None), dynamics.energy(state, noise.normal))
        levels = jnp.broadcast_to(noise.normal, (self.max_depth + 1, noise.normal.size))
        zero = jnp.zeros_like(draw[1])
        return _Trajectory(
            size=jnp.int32(1),
            words=(noise.words[2], noise.words[3]),
            growing=jnp.bool_(True),
            edge=phase,
            far=phase,
            stack=_Span(levels, levels, levels),
            draw=draw,
            candidate=draw,
            log_weight=zero,
            candidate_log_weight=zero,
            acceptance_sum=zero,
            num_steps=jnp.int32(0),
            faults=jnp.int32(0),
            energy_error=zero,
        )

    def _tick(
        self, dynamics: Dynamics, noise: Noise, start_energy: Array, path: _Trajectory
    ) -> _Trajectory:
        """Add one point. A chain that has stopped runs along, with its outputs untouched."""
        n, growing = path.size, path.growing
        opens, doubled = (n & (n - 1)) == 0, (n & (n + 1)) == 0
        words = path.words
        within, between = (unit_interval(w, w << 31, start_energy.dtype) for w in words)

        edge, point = dynamics.leapfrog(path.edge, jnp.where(growing, self.step_size, 0))
        energy = dynamics.energy(point, edge.momentum)
        log_weight = guard(start_energy - energy, point)
        diverging = log_weight < -DIVERGENCE

        # Within a doubling, keep each point in proportion to its weight.
        earlier = jnp.where(opens, -jnp.inf, path.candidate_log_weight)
        candidate_log_weight = jnp.logaddexp(earlier, log_weight)
        keep = within < jnp.exp(log_weight - candidate_log_weight)
        candidate = select(keep, (point.replace(position=None), energy), path.candidate)

        least = 0 if self.min_length is None else self.min_length / self.step_size
        level, span, turned_inside, turned = _merge(path.stack, n, edge.momentum, least)
        # A doubling that turned inside itself could not be retraced, so it offers no draw.
        sound = growing & ~diverging & ~turned_inside
        take = doubled & sound & (between < jnp.exp(candidate_log_weight - path.log_weight))
        turn_round = doubled & ((words[1] & 1) == 1)
        span = select(turn_round, _Span(-span.last, -span.first, -span.total), span)
        edge, far = select(turn_round, (_reversed(path.far), _reversed(edge)), (edge, path.far))
        return _Trajectory(
            size=n + 1,
            words=threefry(noise.words, n.astype(jnp.uint32), jnp.uint32(0)),
            growing=sound & ~turned,
            edge=edge,
            far=far,
            stack=jax.tree.map(lambda levels, x: set_row(levels, level, x), path.stack, span),
            draw=select(take, candidate, path.draw),
            candidate=candidate,
            log_weight=jnp.where(
                doubled, jnp.logaddexp(path.log_weight, candidate_log_weight), path.log_weight
            ),
            candidate_log_weight=candidate_log_weight,
            acceptance_sum=path.acceptance_sum
            + jnp.where(growing, jnp.exp(jnp.minimum(log_weight, 0)), 0),
            num_steps=path.num_steps + growing,
            faults=path.faults | jnp.where(growing, faults_at(point), 0),
            energy_error=jnp.maximum(path.energy_error, jnp.where(growing, -log_weight, 0)),
        )


def _merge(
    stack: _Span, n: Array, momentum: Array, least: Any
) -> tuple[Array, _Span, Array, Array]:
    """Join point `n` to the subtrees that it completes. Spans under `least` points never turn.

    Returns:
        The joined span with its level, whether a join before the last made a U-turn, and whether
        the last did.
    """

    def join(carry: tuple[Array, _Span, Array, Array]) -> tuple[Array, _Span, Array, Array]:
        level, right, turned_inside, turned = carry
        left = _Span(*(lax.dynamic_index_in_dim(x, level, keepdims=False) for x in stack))
        whole = _Span(left.first, right.last, left.total + right.total)
        # Each half is also checked with the other's nearest point, or a full circle could pass.
        overlaps = (
            _Span(left.first, right.first, left.total + right.first),
            _Span(left.last, right.last, left.last + right.total),
        )
        ahead = [
            jnp.sum(s.total * end) > 0 for s in (whole, *overlaps) for end in (s.first, s.last)
        ]
        turns = ~functools.reduce(jnp.logical_and, ahead) & ((2 << level) >= least)
        return level + 1, whole, turned_inside | turned, turns

    no = jnp.bool_(False)
    start = (jnp.int32(0), _Span(momentum, momentum, momentum), no, no)
    return lax.while_loop(lambda carry: (n >> carry[0]) & 1 == 1, join, start)


def _reversed(phase: Phase) -> Phase:
    return phase._replace(momentum=-phase.momentum)
