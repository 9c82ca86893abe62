"""Exact draws by coupling from the past (Propp and Wilson, 1996).

Two chains that bound every other run from time `-T` to 0 on the same random numbers, and `T`
doubles until they agree at 0. The numbers of each time stay the same in every round.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmc.core.arrays import Array, PyTree, is_traced, select, take
from jaxmc.core.checks import count
from jaxmc.core.errors import SamplingError
from jaxmc.core.lockstep import any_chain
from jaxmc.core.random import NoiseShape, noise_from_key, seed_words, threefry
from jaxmc.lattice import bitwise
from jaxmc.lattice.clusters import cluster_labels
from jaxmc.lattice.ising import SpinModel
from jaxmc.lattice.model import LatticeModel
from jaxmc.lattice.packed import PackedSpins, can_pack, heat_bath_bits, updated
from jaxmc.lattice.potts import Potts
from jaxmc.lattice.swendsen_wang import random_colours

# The draw, whether it succeeded, and how many sweeps back it may have gone.
Attempt = tuple[Array, Array, int]

_FIRST_SWEEPS, _FEWEST_SWEEPS, _MOST_SWEEPS = 4, 2**7, 2**20
# Site updates of one chain that take a few seconds.
_PACKED_WORK, _PLAIN_WORK = 2**29, 2**26
# A smaller lattice fills too few words to repay the seconds that packing takes to compile.
_FEWEST_PACKED = 256
_QUICK_CLUSTER_BONDS, _MAX_CLUSTER_BONDS = 640, 4096
# On a square lattice this is beta = 0.45, about where both ways take as long at a side of 16.
_ORDERED = 0.9
# Keeps the seeds of the sweeps apart from the keys that `jax.random` derives from the same key.
_STREAM = np.uint32(0x85EBCA6B)


def draw_spins(model: SpinModel, key: Any, max_sweeps: int | None) -> Attempt:
    """Spins, which are zero if the chains did not coalesce."""
    work = _PACKED_WORK if _packs(model) else _PLAIN_WORK
    limit = _limit(max_sweeps, work // model.size)
    seed, by_clusters = seed_words(key), _suits_clusters(model)

    def from_spins() -> tuple[Array, Array]:
        return _spins(model, seed, by_clusters, limit)

    def from_clusters() -> tuple[Array, Array]:
        potts = Potts(model.geometry, 2, 2 * model.strength)
        colours, succeeded = _colours(potts, seed, ~jnp.asarray(by_clusters), limit)
        return jnp.where(succeeded, 2 * colours - 1, 0), succeeded

    if is_traced(by_clusters):
        spins, succeeded = select(by_clusters, from_clusters(), from_spins())
    else:
        spins, succeeded = from_clusters() if by_clusters else from_spins()
    return spins, succeeded, limit


def draw_colours(model: Potts, key: Any, max_sweeps: int | None) -> Attempt:
    """Colours, which are -1 if the chains did not coalesce."""
    bonds = math.prod(model.geometry.bond_shape)
    if bonds > _MAX_CLUSTER_BONDS:
        raise ValueError(
            f"Potts.draw_exact is limited to {_MAX_CLUSTER_BONDS:,} bonds; got {bonds:,}. "
            "Sample with SwendsenWang."
        )
    if not is_traced(model.beta) and model.beta < 0:
        raise ValueError(f"Potts.draw_exact needs beta >= 0; got {model.beta}.")
    limit = _limit(max_sweeps, _PLAIN_WORK // bonds**2)
    colours, succeeded = _colours(model, seed_words(key), False, limit)
    return colours, succeeded, limit


def checked(model: LatticeModel, draw: Array, succeeded: Array, limit: int) -> Array:
    """The draw of an attempt. Untraced, a failure raises."""
    if not is_traced(succeeded) and not succeeded:
        raise SamplingError(
            f"Coupling from the past did not coalesce within {limit:,} sweeps of this "
            f"{type(model).__name__}: it mixes too slowly, as a large lattice does when it is "
            "ordered or frustrated. Raise max_sweeps and keep the key, since trying other keys "
            "biases the draw, or sample with SwendsenWang."
        )
    return draw


def _suits_clusters(model: SpinModel) -> Any:
    """Whether it is a small, ordered ferromagnet, whose spins would take ages to change sign.

    Only the parameters may decide: falling back on clusters after a failure would bias the draw.
    """
    bonds = math.prod(model.geometry.bond_shape)
    has_field = jnp.ndim(model.tilt) or not (is_traced(model.tilt) or model.tilt == 0)
    if model.couplings is not None or has_field or bonds > _QUICK_CLUSTER_BONDS:
        return False
    return (model.strength * bonds > _ORDERED * model.size) & (model.tilt == 0)


def _packs(model: SpinModel) -> bool:
    return can_pack(model) and model.size >= _FEWEST_PACKED


def _limit(max_sweeps: Any, affordable: int) -> int:
    if max_sweeps is None:
        return 2 ** (min(max(affordable, _FEWEST_SWEEPS), _MOST_SWEEPS).bit_length() - 1)
    return count("max_sweeps", max_sweeps)


def _coalesce(
    sweep: Callable[[Array, PyTree], PyTree], bounds: PyTree, seed: Array, skip: Any, limit: int
) -> tuple[PyTree, Array]:
    """The upper chain at time 0, and whether the lower one is there too.

    The leaves of `bounds` hold the upper and the lower start. Under `vmap` all members go as far
    back as the slowest, which cannot change a draw that is already decided. A member with
    `skip` set counts as done from the start.
    """

    def go_back(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        sweeps = jnp.minimum(jnp.maximum(2 * carry[0], _FIRST_SWEEPS), limit)
        ends = lax.fori_loop(0, sweeps, lambda i, x: sweep(_seed_at(seed, sweeps - i), x), bounds)
        agree = jnp.array([(x[0] == x[1]).all() for x in jax.tree.leaves(ends)]).all()
        return sweeps, take(ends, 0), agree | skip

    start = (jnp.int32(0), take(bounds, 0), jnp.asarray(skip))
    return lax.while_loop(lambda c: any_chain(~c[2]) & (c[0] < limit), go_back, start)[1:]


def _seed_at(seed: Array, time: Array) -> Array:
    return jnp.stack(threefry(seed, time.astype(jnp.uint32), jnp.asarray(_STREAM)))


@functools.partial(jax.jit, static_argnames="limit")
def _spins(model: SpinModel, seed: Array, skip: Any, limit: int) -> tuple[Array, Array]:
    model, top = lax.stop_gradient(model), jnp.ones(model.shape, jnp.int32)
    if _packs(model):
        state = PackedSpins.of(model, top)
        bounds = tuple(jnp.stack([x, jnp.zeros_like(x)]) for x in state.words)
        words, agree = _coalesce(
            functools.partial(_packed_sweep, model, state), bounds, seed, skip, limit
        )
        spins, log_density = state.replace(words=words).position, state.log_density
    else:
        sweep = functools.partial(_plain_sweep, model)
        (spins, agree), log_density = (
            _coalesce(sweep, jnp.stack([top, -top]), seed, skip, limit),
            model(top),
        )
    succeeded = agree & jnp.isfinite(log_density)
    return jnp.where(succeeded, spins, 0), succeeded


# Where a bond is negative, each bound takes that neighbour from the other bound. This keeps them
# bounds for any couplings (Häggström and Nelander, 1998).
def _plain_sweep(model: SpinModel, seed: Array, bounds: Array) -> Array:
    shape = NoiseShape(uniforms=model.size, dtype=jnp.result_type(float))
    uniform = noise_from_key(seed, shape).uniform.reshape(model.shape)

    def update(colour: Any, mask: Array, bounds: Array) -> Array:
        def redraw(same: Array, other: Array) -> Array:
            def bonds(own: Any) -> Array:
                around = functools.partial(model.geometry.around, colour, model.pair, own)
                if model.couplings is None:
                    return around(jnp.where(model.strength < 0, other, same), None)
                likes = jnp.where(model.strength * model.couplings > 0, model.couplings, 0)
                return around(same, likes) + around(other, model.couplings - likes)

            return model.redraw(uniform, bonds, model.tilt).astype(same.dtype)

        return jnp.where(mask, jax.vmap(redraw)(bounds, bounds[::-1]), bounds)

    return model.geometry.by_colour(update, bounds)


def _packed_sweep(model: SpinModel, state: PackedSpins, seed: Array, bounds: PyTree) -> PyTree:
    # A word for every bit of the uniforms, so that both bounds see the same ones.
    shape = (2, bitwise.PRECISION, state.packing.size)
    random = noise_from_key(seed, NoiseShape(words=math.prod(shape))).words.reshape(shape)
    words = list(bounds)
    for colour in range(2):
        near = jax.vmap(state.surroundings, (None, 0, None))(colour, words[1 - colour], seed[0])
        extremes = [jnp.stack([x[0] | x[1], x[0] & x[1]]) for x in near.pulls]
        pulls = select(model.strength < 0, [x[::-1] for x in extremes], extremes)
        update = jax.vmap(functools.partial(updated, model, heat_bath_bits), (0, None, 0))
        words[colour] = update(near._replace(pulls=pulls), list(random[colour]), words[colour])
    return tuple(words)


@functools.partial(jax.jit, static_argnames="limit")
def _colours(model: Potts, seed: Array, skip: Any, limit: int) -> tuple[Array, Array]:
    model, dtype = lax.stop_gradient(model), jnp.result_type(float)
    geometry = model.geometry
    sites = jnp.arange(model.size, dtype=jnp.int32).reshape(model.shape)
    first, second = (end.ravel() for end in geometry.ends(sites))
    exists = jnp.broadcast_to(geometry.exists(), geometry.bond_shape).ravel()
    # The chance that a bond is open, if its ends are joined without it and if they are not.
    if_joined = -jnp.expm1(-model.beta)
    if_apart = if_joined / (if_joined + model.q * jnp.exp(-model.beta))

    def labels(is_open: Array) -> Array:
        return cluster_labels(geometry, is_open.reshape(geometry.bond_shape))

    def sweep(seed: Array, bounds: Array) -> Array:
        uniforms = noise_from_key(seed, NoiseShape(uniforms=len(first), dtype=dtype)).uniform

        def update(bond: Array, bounds: Array) -> Array:
            names = jax.vmap(labels)(bounds.at[:, bond].set(False)).reshape(2, -1)
            chance = jnp.where(names[:, first[bond]] == names[:, second[bond]], if_joined, if_apart)
            return bounds.at[:, bond].set(exists[bond] & (uniforms[bond] < chance))

        return lax.fori_loop(0, len(first), update, bounds)

    is_open, agree = _coalesce(
        sweep, jnp.stack([exists, jnp.zeros_like(exists)]), seed, skip, limit
    )
    colours = random_colours(_seed_at(seed, jnp.int32(0)), labels(is_open), model.q, dtype)
    succeeded = agree & (model.beta >= 0)
    return jnp.where(succeeded, colours, -1), succeeded
