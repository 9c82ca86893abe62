"""Finding where the mass is, and how wide it is, before any chain runs.

Several climbers alternate between L-BFGS and probes of the curvature. The probes give each
coordinate a scale, which preconditions the next climb and becomes the first metric. If scouts are
asked for, the same loop then sends them out, so that the climb is compiled once.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxmc.core.arrays import Array, PyTree, select
from jaxmc.core.random import NoiseShape, draw_noise
from jaxmc.core.target import Differentiated, Unconstrained
from jaxmc.diagnostics.superchains import superchain_size
from jaxmc.tuning.climbing import CLIMB_STEPS, Spot, climb, evaluate, is_close, probe
from jaxmc.tuning.scouts import Scouts, Sighting

_JITTER = 2.0
_MAX_ROUNDS = 10
_PROBES = 3
# Runs count their steps from zero and stay below this.
FIRST_STEP = 2**31


class Starts(NamedTuple):
    coordinates: Array
    scale: Array
    num_gradients: Array
    sighting: Sighting | None = None

    def positions(self, view: Unconstrained) -> PyTree:
        """The starts in the user's space."""
        return jax.vmap(view.space.constrain)(self.coordinates)[0]


class _Search(NamedTuple):
    rounds: Array
    spots: Spot
    nearby: Array  # a point about one scale from each spot
    scale: Array
    goes_on: Array


def find_starts(
    seed: Array, view: Unconstrained, given: Array, exact: bool, scout: bool = False
) -> Starts:
    """A start for each row of `given`, and a scale. With `exact`, only the scale is new.

    With `scout`, it also looks for a second mode.
    """
    (chains, size), dtype = given.shape, given.dtype
    has_gradient = isinstance(view, Differentiated)
    scout = scout and has_gradient
    climbs = scout or not exact
    climbers = min(max(2 * chains, 8), 32) if climbs else min(chains, 32)
    origin = given[jnp.arange(climbers) % chains]
    is_given = (jnp.arange(climbers) < chains) & exact

    def uniforms(index: Array) -> Array:
        step = jnp.uint32(FIRST_STEP) + index.astype(jnp.uint32)
        shape = NoiseShape(uniforms=size, dtype=dtype)
        return draw_noise(seed, step, jnp.arange(climbers, dtype=jnp.uint32), shape, 1).uniform

    def run_round(carry: tuple[Array, _Search, Any]) -> tuple[Array, _Search, Any]:
        index, search, scouts = carry
        draws = 2 * jax.vmap(uniforms)(index * (_PROBES + 1) + jnp.arange(_PROBES + 1)) - 1
        jitter = jnp.where((index == 0) & ~is_given[:, None], _JITTER * draws[0], 0)
        routes = (search.spots.coordinates, jitter)
        if scout:
            scouts, routes = lax.cond(
                search.goes_on,
                lambda: (scouts, routes),
                lambda: scouts.sent_out(view, search.spots, search.scale, origin[0], draws),
            )
        if climbs:
            ends = jax.vmap(lambda x, dx: climb(view, x, dx, search.scale))(*routes)
        spots = ends.spot if climbs else jax.vmap(lambda x: evaluate(view, x))(origin)
        scale, nearby = lax.fori_loop(
            1,
            1 + _PROBES * search.goes_on,
            lambda i, carry: probe(view, spots, carry[0], carry[1], jnp.where(draws[i] < 0, -1, 1)),
            (search.scale, spots.coordinates),
        )
        moved = (spots.coordinates != search.spots.coordinates).any()
        goes_on = (index < 1) | (moved & (index + 1 < _MAX_ROUNDS))
        search = select(search.goes_on, _Search(index + 1, spots, nearby, scale, goes_on), search)
        return index + 1, search, scouts.returned(view, ends) if scout else None

    unknown = Spot(origin, jnp.zeros(climbers, dtype), origin)
    search = _Search(jnp.int32(0), unknown, origin, jnp.ones(size, dtype), jnp.bool_(True))
    scouts: Any = Scouts.at_home(origin) if scout else None
    rounds, search, scouts = lax.while_loop(
        lambda carry: carry[1].goes_on | (scout and carry[2].go_on),
        run_round,
        (jnp.int32(0), search, scouts),
    )
    steps = search.rounds * _PROBES + rounds * (CLIMB_STEPS if climbs else 1)
    # Chains take the hopeful climbers in turn; the others are stuck at a negligible local mode.
    values = search.spots.value
    is_taken = is_given if exact else is_close(values, values.max(), size) | (not has_gradient)
    order = jnp.cumsum(is_taken)
    turn = jnp.arange(chains) // superchain_size(chains) % jnp.maximum(order[-1], 1)
    return Starts(
        given if exact else search.nearby[jnp.argmax(order > turn[:, None], axis=1)],
        search.scale,
        has_gradient * climbers * steps,
        scouts.sighting(jnp.where(is_taken, values, jnp.inf).min()) if scout else None,
    )
