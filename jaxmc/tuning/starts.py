"""Finding where the mass is, and how wide it is, before any chain runs.

Several climbers alternate between L-BFGS and probes of the curvature. The probes give each
coordinate a scale, which preconditions the next climb and becomes the first metric.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxmc.core.arrays import Array, select
from jaxmc.core.random import NoiseShape, draw_noise
from jaxmc.core.target import Differentiated, Unconstrained

_JITTER = 2.0
_MAX_ROUNDS = 10
CLIMB_STEPS = 16
_PROBES = 3
# A climber keeps only progress worth this much log density per coordinate and step. The bulk of a
# density lies about one half per coordinate below its peak, and the neck of a hierarchical model
# rises without end but slowly, so a climber stops near the bulk.
_TOLL = 0.25
# Runs count their steps from zero and stay below this.
FIRST_STEP = 2**31


class Starts(NamedTuple):
    coordinates: Array
    scale: Array
    num_gradients: Array


class Spot(NamedTuple):
    """A point in the coordinates. Its value is `-inf` if it cannot be used."""

    coordinates: Array
    value: Array
    gradient: Array


def find_starts(seed: Array, view: Unconstrained, given: Array, exact: bool) -> Starts:
    """A start for each row of `given`, and a scale. With `exact`, only the scale is new."""
    (chains, size), dtype = given.shape, given.dtype
    climbers = min(chains, 32) if exact else min(max(2 * chains, 8), 32)
    origin = given[jnp.arange(climbers) % chains]
    has_gradient = isinstance(view, Differentiated)

    def uniforms(index: Array) -> Array:
        step = jnp.uint32(FIRST_STEP) + index.astype(jnp.uint32)
        shape = NoiseShape(uniforms=size, dtype=dtype)
        return draw_noise(seed, step, jnp.arange(climbers, dtype=jnp.uint32), shape, 1).uniform

    def run_round(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        index, before, _, scale, _ = carry
        draws = jax.vmap(uniforms)(index * (_PROBES + 1) + jnp.arange(_PROBES + 1))
        if exact:
            spots = jax.vmap(lambda x: evaluate(view, x))(origin)
        else:
            jitter = jnp.where(index == 0, _JITTER * (2 * draws[0] - 1), 0)
            spots = jax.vmap(lambda x, dx: climb(view, x, dx, scale))(before.coordinates, jitter)
        (scale, nearby), _ = lax.scan(
            lambda carry, u: (probe(view, spots, *carry, jnp.where(u < 0.5, -1, 1)), None),
            (scale, spots.coordinates),
            draws[1:],
        )
        moved = (spots.coordinates != before.coordinates).any()
        return index + 1, spots, nearby, scale, (index < 1) | (moved & (index + 1 < _MAX_ROUNDS))

    unknown = Spot(origin, jnp.zeros(climbers, dtype), origin)
    rounds, spots, nearby, scale, _ = lax.while_loop(
        lambda carry: carry[-1],
        run_round,
        (jnp.int32(0), unknown, origin, jnp.ones(size, dtype), True),
    )
    cost = has_gradient * rounds * climbers * (_PROBES + (1 if exact else CLIMB_STEPS))
    if exact:
        return Starts(given, scale, cost)
    # Chains take the hopeful climbers in turn; the others are stuck at a negligible local mode.
    order = jnp.cumsum(is_close(spots.value, spots.value.max(), size) | (not has_gradient))
    turn = jnp.arange(chains) % jnp.maximum(order[-1], 1)
    return Starts(nearby[jnp.argmax(order > turn[:, None], axis=1)], scale, cost)


def evaluate(view: Unconstrained, coordinates: Array) -> Spot:
    point = view.evaluate(coordinates)
    value = view.logdensity(point).astype(coordinates.dtype)
    usable = jnp.isfinite(value) & jnp.isfinite(coordinates).all()
    gradient = jnp.zeros_like(coordinates) if point.gradient is None else view.grad(point)
    return Spot(coordinates, jnp.where(usable, value, -jnp.inf), gradient)


def is_close(value: Array, best: Array, size: int) -> Array:
    return value > best - (20 + 3 * size)


def climb(view: Unconstrained, origin: Array, jitter: Array, scale: Array) -> Spot:
    """Backtracking L-BFGS at one gradient a step, from the first usable point along `jitter`."""
    import optax  # slow to import

    lbfgs = optax.scale_by_lbfgs(memory_size=6)
    zero = jnp.zeros_like(origin)
    fresh = jax.tree.map(
        lambda x: x.astype(origin.dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x,
        lbfgs.init(zero),
    )

    def step(index: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        offset, value, direction, memory, best, best_score = carry
        trial = evaluate(view, origin + scale * (offset + direction))
        slope = scale * trial.gradient
        descent, learned = lbfgs.update(-slope, memory, offset + direction)
        learned = jax.tree.map(lambda new, old: new.astype(old.dtype), learned, fresh)
        # Where the density curves the wrong way, forget the past and lengthen the stride.
        uphill = jnp.isfinite(descent).all() & (jnp.sum(descent * slope) < 0)
        stride = jnp.maximum(2 * jnp.abs(direction).max(), 1)
        steepest = stride * slope / jnp.maximum(jnp.abs(slope).max(), jnp.finfo(zero.dtype).tiny)
        onward = select(uphill, (-descent.astype(zero.dtype), learned), (steepest, fresh))
        offset, value, direction, memory = select(
            trial.value > value,
            (offset + direction, trial.value, *onward),
            (offset, value, direction / 4, memory),
        )
        score = trial.value - _TOLL * origin.size * index.astype(origin.dtype)
        best, best_score = select(score > best_score, (trial, score), (best, best_score))
        return offset, value, direction, memory, best, best_score

    nothing = jnp.asarray(-jnp.inf, origin.dtype)
    carry = (zero, nothing, jitter / scale, fresh, Spot(origin, nothing, zero), nothing)
    return lax.fori_loop(0, CLIMB_STEPS, step, carry)[4]


def probe(
    view: Unconstrained, spots: Spot, scale: Array, nearby: Array, signs: Array
) -> tuple[Array, Array]:
    """Step one scale from each spot. The scale is right when the scaled gradient changes by one."""
    trials = jax.vmap(lambda x: evaluate(view, x))(spots.coordinates + scale * signs)
    usable = jnp.isfinite(trials.value) & jnp.isfinite(spots.value)
    response = jnp.abs(scale * (trials.gradient - spots.gradient))
    # No response at all means a flat or straight stretch, so look twice as far.
    logs = jnp.log(jnp.where(response > 0, jnp.clip(response, 1e-6, 1e6), 1 / 4))
    factor = jnp.exp(
        -0.5 * jnp.where(usable[:, None], logs, 0).sum(0) / jnp.maximum(usable.sum(), 1)
    )
    scale = scale * jnp.where(4 * usable.sum() < len(usable), 1 / 4, factor)
    resolution = 8 * jnp.finfo(scale.dtype).eps * jnp.abs(spots.coordinates).min(0)
    close = usable & is_close(trials.value, spots.value, scale.size)
    return jnp.clip(scale, resolution, 1e15), jnp.where(close[:, None], trials.coordinates, nearby)
