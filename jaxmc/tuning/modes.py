"""The search for separate modes: climbs from starts at many scales, grouped by hill."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxmc.core.arrays import Array, take
from jaxmc.core.random import Noise, NoiseShape, draw_noise
from jaxmc.core.target import Unconstrained
from jaxmc.tuning.climbing import CLIMB_STEPS, Spot, climb, is_close, probe, rounding, values_at
from jaxmc.tuning.starts import FIRST_STEP

_STARTS = 128
_LEAST_ROUNDS, _QUIET_ROUNDS, _MAX_ROUNDS = 4, 2, 24
_PROBES = 3
# Where a line between two points is tested for a valley, and how deep one must be to count.
_STATIONS, _VALLEY = (0.2, 0.5, 0.75), 0.25


class Modes(NamedTuple):
    """Points near the highest modes, best first. Rows that are not needed have the value `-inf`.

    Attributes:
        scales: A rough width in each coordinate, `[mode, d]`.
    """

    spots: Spot
    scales: Array
    num_gradients: Array


def find_modes(
    seed: Array, view: Unconstrained, given: Array, most: int, seen: Spot | None = None
) -> Modes:
    """Up to `most` modes, searching around the rows of `given` until new ones stop turning up.

    `seen` are modes that are known already, best first.
    """
    size, dtype, rows = given.shape[1], given.dtype, jnp.arange(most + _STARTS, dtype=jnp.uint32)

    def search(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        index, quiet, known, scales = carry
        step = jnp.uint32(FIRST_STEP + 2**20) + index.astype(jnp.uint32)
        noise = draw_noise(seed, step, rows, NoiseShape(size, 4, dtype=dtype), 1)
        origins, jumps, units = _proposals(noise, given, known, scales)
        spots = jax.vmap(lambda *start: climb(view, *start).spot)(origins, jumps, units)
        chosen, modes, _ = hills(view, spots, most)

        def measure(turn: Array, scales: Array) -> Array:
            signs = jnp.sign(jnp.roll(noise.normal, turn * most, 0)[:most])
            alone = jax.tree.map(lambda x: x[:, None], (modes, modes.coordinates, signs))
            return jax.vmap(lambda scale, x: probe(view, x[0], scale, *x[1:])[0])(scales, alone)

        scales = lax.fori_loop(0, _PROBES, measure, units[chosen])
        # Progress is a new mode that may matter, or a higher top.
        gained = (_hopeful(modes).sum() > _hopeful(known).sum()) | (
            modes.value[0] > known.value[0] + size
        )
        return index + 1, jnp.where(gained, 0, quiet + 1), modes, scales

    def goes_on(carry: tuple[Any, ...]) -> Array:
        index, quiet = carry[:2]
        return (index < _LEAST_ROUNDS) | ((quiet < _QUIET_ROUNDS) & (index < _MAX_ROUNDS))

    origins = given[jnp.arange(most) % len(given)]
    unknown = Spot(origins, jnp.full(most, -jnp.inf, dtype), origins)
    if seen is not None:
        unknown = jax.tree.map(lambda xs, x: xs.at[: len(x)].set(x), unknown, seen)
    start = (jnp.int32(0), jnp.int32(0), unknown, jnp.ones_like(origins))
    rounds, _, modes, scales = lax.while_loop(goes_on, search, start)
    modes = modes._replace(value=jnp.where(_hopeful(modes), modes.value, -jnp.inf))
    return Modes(modes, scales, rounds * (len(rows) * CLIMB_STEPS + most * _PROBES))


def _hopeful(modes: Spot) -> Array:
    return is_close(modes.value, modes.value[0], modes.coordinates.shape[1])


def _proposals(noise: Noise, given: Array, known: Spot, scales: Array) -> tuple[Array, ...]:
    """For each climber: a usable point, the jump from it to its start, and its units.

    The known modes climb on. The others jump in one of four ways.
    """
    row, (pick, other, length, choice) = jnp.arange(len(noise.normal)), noise.uniform.T[..., None]
    count = jnp.maximum(_hopeful(known).sum(), 1)
    goes_on = (row < len(scales)) & ((row == 0) | jnp.isfinite(known.value)[row % len(scales)])
    own = jnp.where(goes_on, row, (pick[:, 0] * count).astype(row.dtype))
    mode, start, scale = known.coordinates[own], given[row % len(given)], scales[own]
    partner = known.coordinates[(other[:, 0] * count).astype(row.dtype)]
    # Symmetries put modes opposite each other, about zero or about a start between them.
    centre = jnp.where(choice < 0.4, 0, jnp.where(choice < 0.7, start, partner))
    extent = jnp.abs(mode - centre) + scale
    jumps = (
        start - mode + 0.5 * 64**length * noise.normal,
        2 * 50**length * scale * noise.normal,
        0.3 * 10**length * extent * noise.normal,
        (1 + 2.5 * length) * (centre - mode) + 0.1 * scale * noise.normal,
    )
    jump = jnp.stack(jumps)[row % len(jumps), row]
    return mode, jnp.where(goes_on[:, None], 0, jump), scale


def hills(view: Unconstrained, spots: Spot, most: int) -> tuple[Array, Spot, Array]:
    """The row of the highest spot of each hill, that spot, and the number of each spot's hill.

    Spots on one hill have no valley between them.
    """
    shares = jnp.array(_STATIONS, spots.coordinates.dtype)[:, None, None]
    slack = _VALLEY + rounding(spots.value)

    def claim(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        count, chosen, is_free, numbers = carry
        leader = jnp.argmax(jnp.where(is_free, spots.value, -jnp.inf)).astype(jnp.int32)
        between = spots.coordinates + shares * (spots.coordinates[leader] - spots.coordinates)
        is_apart = values_at(view, between).min(0) < spots.value - slack
        numbers = jnp.where(is_free, count, numbers)
        is_free = (is_free & is_apart).at[leader].set(False)
        return count + 1, chosen.at[count].set(leader), is_free, numbers

    rows, numbers = (jnp.zeros(length, jnp.int32) for length in (most, len(spots.value)))
    count, chosen, _, numbers = lax.while_loop(
        lambda carry: (carry[0] < most) & carry[2].any(),
        claim,
        (jnp.int32(0), rows, jnp.isfinite(spots.value), numbers),
    )
    modes = take(spots, chosen)
    values = jnp.where(jnp.arange(most) < count, modes.value, -jnp.inf)
    return chosen, modes._replace(value=values), numbers
