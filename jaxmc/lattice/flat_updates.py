"""Sweeps of single-site updates under a bias. Arrays are `[site, chain, walker]`.

Sites of one colour share no bond, so the changes that they would make are worked out together. The
bias couples them, so they are then accepted one by one. An update has two Metropolis tests, and
must pass both: one for what depends on the level of the sum, and one for the rest of the density.
"""

import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap

from jaxmc.core.arrays import Array, lookup
from jaxmc.core.random import unfused, unit_interval
from jaxmc.core.struct import Struct, static
from jaxmc.lattice.flat_layout import Colour, Layout, Levels
from jaxmc.lattice.geometry import weighted
from jaxmc.lattice.ising import SpinModel
from jaxmc.lattice.model import LatticeModel

# One site in 32 is passed over. Otherwise some states would flip back and forth for ever.
_REST_BITS = 31
_CERTAIN = 2.0**32 - 2.0**8


class Swept(NamedTuple):
    """The outcome of some sweeps, in each of which every colour has a turn.

    Attributes:
        values: `[walker, site]`.
        levels: `[turn, walker]`, after each turn.
        offers: `[turn, walker, jump]`, before each turn: how many of the colour's sites offered
            each jump and passed the test for the rest. In the middle is the number of them all.
    """

    values: Array
    levels: Array
    offers: Array


class Updates(Struct):
    """The sweeps of one model.

    Attributes:
        has_rest: Whether the log density depends on more than the level.
    """

    model: LatticeModel
    layout: Layout = static()
    levels: Levels = static()
    has_rest: bool = static()

    @property
    def words_per_site(self) -> int:
        return 2 * (1 + self.has_rest + (not isinstance(self.model, SpinModel)))

    def run(self, log_ratios: Array, values: Array, levels: Array, words: Array) -> Swept:
        """The sweeps of one chain. Under `vmap`, all chains share the loop over sites.

        Args:
            log_ratios: `[jump, level]`, the log Hastings ratios of the test for the level.
            values: `[walker, site]`.
            levels: `[walker]`.
            words: `[sweep, words_per_site, site]`.
        """
        bars = unfused(
            lambda: (jnp.exp(jnp.minimum(log_ratios, 0)) * _CERTAIN).astype(jnp.uint32),
            words[0, 0, 0],
        )
        swept = _merged(self, *(x[None] for x in (bars, values, levels, words)))
        return Swept(*(x[0] for x in swept))

    def _of_chains(self, bars: Array, values: Array, levels: Array, words: Array) -> Swept:
        """`run`, with a first axis of chains on the arguments and on the result."""
        colours, offsets = self.layout.colours, bars[0].size * np.arange(len(bars), dtype="i4")
        # With a table of 2 ** k entries, a mask can stand in for the costlier clamp of an index.
        table = jnp.pad(bars.ravel(), (0, 2 ** (bars.size - 1).bit_length() - bars.size))

        def sweep(carry: tuple[list[Array], Array], words: Array) -> tuple[Any, Any]:
            (sites, levels), turns = carry, []
            for i, colour in enumerate(colours):
                own, words = jnp.split(words, [len(colour.sites)], 1)
                others = jnp.concatenate(sites[:i] + sites[i + 1 :])
                new, levels, offers = self._turn(table, colour, own, sites[i], others, levels)
                sites = [*sites[:i], new, *sites[i + 1 :]]
                turns.append((levels - offsets[:, None], offers))
            return (sites, levels), jax.tree.map(lambda *x: jnp.stack(x), *turns)

        by_site = jnp.moveaxis(values.astype(jnp.int8), 2, 0)
        start = [lookup(by_site, colour.sites) for colour in colours], levels + offsets[:, None]
        (sites, _), turns = lax.scan(sweep, start, jnp.moveaxis(words, 0, 3))
        places = np.argsort(self.layout.order)
        by_site = unfused(lambda: lookup(jnp.concatenate(sites), places), words[0, 0, 0, 0])
        turns = (lax.collapse(x, 0, 2).swapaxes(0, 1) for x in turns)
        return Swept(jnp.moveaxis(by_site, 0, 2).astype(values.dtype), *turns)

    def _turn(
        self, table: Array, colour: Colour, words: Array, old: Array, others: Array, levels: Array
    ) -> tuple[Array, Array, Array]:
        """One colour's new values, the levels then, and the offers before."""
        (size, reach), walkers = (self.levels.size, self.levels.reach), levels.shape[1]
        new = self.model.propose(_uniforms(words[-2:], walkers), old).astype(old.dtype)

        def offered() -> tuple[Array, Any]:
            jumps, rest = self._changes(colour, old, new, others)
            if not self.has_rest:
                return jumps, True
            is_open = _uniforms(words[2:4], walkers) < jnp.exp(rest)
            return jnp.where(is_open, jumps, 0), is_open

        jumps, is_open = unfused(offered, words[0, 0, 0])
        is_active = (words[0] & _REST_BITS != 0)[..., None]
        active_jumps = jnp.where(is_active, jumps, 0)

        def decide(site: Array, path: Array) -> Array:
            level, jump, *pair = (
                lax.dynamic_index_in_dim(x, site, 0, False, allow_negative_indices=False)
                for x in (path, active_jumps, words[0], words[1])
            )
            jump = jump.astype(level.dtype)
            bar = lookup(table, (level + (jump + reach) * size) & (len(table) - 1))
            level = jnp.where(_spread(pair, walkers) < bar, level + jump, level)
            return lax.dynamic_update_index_in_dim(
                path, level, site + 1, 0, allow_negative_indices=False
            )

        path = jnp.broadcast_to(levels, (len(old) + 1, *levels.shape))
        path = lax.fori_loop(0, len(old), decide, path)
        accepted = (path[1:] != path[:-1]) | (is_open & is_active & (jumps == 0))
        return jnp.where(accepted, new, old), path[-1], _tallied(jumps, reach)

    def _changes(self, colour: Colour, old: Array, new: Array, others: Array) -> tuple[Array, Any]:
        """What each new value adds to the level, and to the rest of the log density."""
        model, terms = self.model, []
        for places, bonds in zip(colour.neighbours, colour.bonds[..., None, None], strict=True):
            other = lookup(others, places)
            factor = None if model.couplings is None else jnp.ravel(model.couplings)[bonds]
            term = weighted(model.pair(new, other) - model.pair(old, other), factor)
            terms.append(term if bonds.min() >= 0 else jnp.where(bonds < 0, 0, term))
        change = functools.reduce(operator.add, terms)
        own = model.site_term(new) - model.site_term(old)
        rest = model.tilt_at(jnp.asarray(colour.sites[:, None, None])) * own
        if not self.levels.counts_bonds:
            change, rest = own, rest + model.strength * change
        return change.astype(jnp.int8) >> (self.levels.unit.bit_length() - 1), rest


_merged = custom_vmap(Updates._of_chains)


@_merged.def_vmap
def _merged_batched(size: int, flags: list[Any], updates: Updates, *inputs: Array) -> Any:
    inputs = tuple(
        x if flag else jnp.broadcast_to(x, (size, *x.shape))
        for x, flag in zip(inputs, flags[1:], strict=True)
    )
    if any(jax.tree.leaves(flags[0])):  # each has its own model
        axes = jax.tree.map(lambda flag: 0 if flag else None, flags[0])
        swept = jax.vmap(Updates._of_chains, (axes, 0, 0, 0, 0))(updates, *inputs)
    else:
        swept = _merged(updates, *(lax.collapse(x, 0, 2) for x in inputs))
        swept = jax.tree.map(lambda x: x.reshape(size, -1, *x.shape[1:]), swept)
    return swept, jax.tree.map(lambda _: True, swept)


def _spread(pair: Any, walkers: int) -> Array:
    """A word for each walker, on a new last axis: the first, plus its number times the second.

    The streams of any two walkers are independent (Carter and Wegman, 1979). That is all that the
    mean and the variance of an average over walkers depend on.
    """
    return pair[0][..., None] + pair[1][..., None] * jnp.arange(walkers, dtype=jnp.uint32)


def _uniforms(pair: Array, walkers: int) -> Array:
    words = _spread(pair, walkers)
    return unit_interval(words, words, jnp.float32)


def _tallied(jumps: Array, reach: int) -> Array:
    """On a last axis, how many sites have each jump, with all of them in place of those of 0."""
    width = len(jumps).bit_length()
    fields = 32 // width  # several counts share a word, and so a pass over the sites
    kinds = (jumps + reach - (jumps > 0)).astype(jnp.uint32)
    counts = []
    for first in range(0, 2 * reach, fields):
        field = kinds - np.uint32(first)
        ones = jnp.where((jumps != 0) & (field < fields), np.uint32(1) << field * width, 0)
        word = ones.sum(0, dtype=jnp.uint32)
        counts += [(word >> i * width) & (2**width - 1) for i in range(fields)]
    everything = jnp.full_like(counts[0], len(jumps))
    return jnp.stack([*counts[:reach], everything, *counts[reach : 2 * reach]], -1)
