"""Single-site updates under a bias, from the change in the bonds alone."""

import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmc.core.arrays import AnyArray, Array, PyTree
from jaxmc.core.info import Info
from jaxmc.core.kernel import Kernel
from jaxmc.core.lockstep import repeat, set_row
from jaxmc.core.position import precision
from jaxmc.core.random import Noise, NoiseShape, unfused, unit_interval
from jaxmc.core.struct import static
from jaxmc.core.target import Point, Target
from jaxmc.kernels.flat.biased import Biased, Binned, entry
from jaxmc.kernels.flat.crowd import Crowd, Moved
from jaxmc.kernels.flat.learning import Sum
from jaxmc.lattice.flat_flows import log_mass_from_flows
from jaxmc.lattice.flat_layout import Colour, Layout, Levels
from jaxmc.lattice.geometry import weighted
from jaxmc.lattice.model import LatticeModel, Sums

_SWEEPS, _WALKERS, _DEFAULT_SITES = 4, 64, 2**20
# One site in 32 is passed over. Otherwise some states would flip back and forth for ever.
_REST_BITS = 31


class Notes(NamedTuple):
    """What a chain keeps between steps.

    Attributes:
        values: `[level]`, the sum at each level.
        bins: `[level]`, the bin of each.
        levels: `[walker]`, where each walker is.
        flows: `[level, jump]`, how many sites offered each jump. The middle one counts all sites.
    """

    values: Array
    bins: Array
    levels: Array
    flows: Sum


class BiasedSweep(Crowd, Kernel):
    """Metropolis updates of one site after another, for walkers that are binned by an integer sum.

    Every update leaves the biased target invariant. Sites of one colour share no bond, so their
    changes are worked out together; the bias couples them, so they are accepted one by one. A step
    is four sweeps. It also counts the jumps on offer at each level, which give the density of
    states more precisely than the weights do (de Oliveira, Penna and Herrmann, 1996).

    Attributes:
        value: What to bin by, as a function of the sum. `None` is the energy.
        has_rest: Whether the log density depends on more than that sum.
    """

    layout: Layout = static()
    levels: Levels = static()
    value: Any = static()
    has_rest: bool = static()

    @property
    def visits_each(self) -> int:
        return _SWEEPS * len(self.layout.colours)

    def default_walkers(self, position: PyTree) -> int:
        return max(1, min(_WALKERS, _DEFAULT_SITES // position.size))

    def conform(self, target: Any, position: PyTree) -> PyTree:
        return target.function.conform(position)

    def noise_for(self, target: Biased, position: PyTree, walkers: int) -> NoiseShape:
        return NoiseShape(words=4 * _SWEEPS * position.size, dtype=precision(position))

    def first_notes(self, target: Biased, members: Any) -> Notes:
        model: Any = target.function
        (_, low, _, unit, reach, _), dtype = self.levels, members.log_density.dtype
        sums = (model.bond_sum if self.levels.counts_bonds else model.spin_sum)(members.position)
        values = low + (sums[0] - low) % unit + unit * jnp.arange(self.levels.size, dtype=jnp.int32)
        if self.value is None:
            binned = -self._slope(model, dtype) * values.astype(dtype)
        else:
            binned = jax.vmap(self.value)(values).reshape(-1).astype(dtype)
        flows = Sum.of(jnp.zeros((len(values), 2 * reach + 1), dtype))
        return Notes(values, target.bin_of(binned), (sums - low) // unit, flows)

    def move_all(
        self, noise: Noise, target: Biased, members: Any, notes: Notes, is_calm: Array
    ) -> Moved:
        model: Any = target.function
        table, colours = self._log_ratios(target, notes), self.layout.colours
        table = unfused(lambda: table if self.has_rest else jnp.exp(table), noise.words[0])

        def sweep(carry: tuple[list[Array], Array], words: Array) -> tuple[Any, Any]:
            (sites, levels), seen = carry, []
            for i, colour in enumerate(colours):
                others = jnp.concatenate(sites[:i] + sites[i + 1 :])
                own_words, words = jnp.split(words, [len(colour.sites)], 1)
                new, after, offers = self._update(
                    model, table, colour, own_words, sites[i], others, levels
                )
                seen.append((levels, offers, after))
                sites, levels = [*sites[:i], new, *sites[i + 1 :]], after
            return (sites, levels), jax.tree.map(lambda *x: jnp.stack(x), *seen)

        shape, dtype = members.position.shape, members.position.dtype
        by_site = members.position.reshape(shape[0], -1).astype(jnp.int32).T
        (sites, levels), (origins, offers, visited) = lax.scan(
            sweep,
            ([entry(by_site, colour.sites) for colour in colours], notes.levels),
            noise.words.reshape(_SWEEPS, 4, -1),
        )
        by_site = entry(jnp.concatenate(sites), np.argsort(self.layout.order))
        position = by_site.T.reshape(shape).astype(dtype)
        flows = jnp.zeros_like(notes.flows.value).at[origins].add(offers.astype(table.dtype))
        notes = notes._replace(levels=levels, flows=notes.flows.cleared(~is_calm).plus(flows))

        if self.has_rest:
            sums = model.sums(position)
        else:
            sums = Sums(notes.values[levels], jnp.zeros_like(levels))
        terms = Binned(model.log_weight(sums, position), notes.bins[levels])
        density = jnp.where(jnp.isfinite(members.log_density), target.combine(terms), jnp.nan)
        return Moved(Point(position, density, terms=terms), notes, notes.bins[visited], Info())

    def refined(self, target: Target, notes: Notes, log_mass: AnyArray) -> AnyArray:
        slope = self._slope(target, log_mass.dtype)
        is_mirrored = self.levels.is_mirrored and not self.has_rest
        return log_mass_from_flows(
            log_mass, notes.flows.value, notes.bins[0], notes.values[0], slope, is_mirrored
        )

    def _slope(self, model: Any, dtype: Any) -> Any:
        """The part of the log density that follows from the level is this times the sum."""
        return model.strength * np.ones((), dtype) * self.levels.counts_bonds

    def _log_ratios(self, target: Biased, notes: Notes) -> Array:
        """That part of the log Hastings ratio, with the bias, for each jump and level: flat."""
        bias, (*_, unit, reach, _) = target.bias_of(notes.bins), self.levels
        slope, padded = self._slope(target.function, bias.dtype), jnp.pad(bias, reach)
        rows = [
            bias - padded[reach + jump :][: len(bias)] + slope * (unit * jump)
            for jump in range(-reach, reach + 1)
        ]
        return jnp.concatenate(rows).astype(bias.dtype)

    def _update(
        self,
        model: LatticeModel,
        table: Array,
        colour: Colour,
        words: Array,
        old: Array,
        others: Array,
        levels: Array,
    ) -> tuple[Array, Array, Array]:
        """One colour's new values `[site, walker]`, the levels then, and the offers before."""
        dtype, reach = table.dtype, self.levels.reach
        new = model.propose(_uniforms(words[:2], len(levels), dtype), old).astype(old.dtype)
        jumps, rest = unfused(
            lambda: self._changes(model, colour, old, new, others, dtype), words[0, 0]
        )
        chance = _uniforms(words[2:], len(levels), dtype)
        bars = jnp.log(chance) - rest if self.has_rest else chance
        # Whether the update would be accepted if the level had no weight.
        is_open = bars < 0 if self.has_rest else True
        is_active = (words[2] & _REST_BITS != 0)[:, None]

        def decide(site: Array, path: Array) -> Array:
            level, jump, bar = (
                lax.dynamic_index_in_dim(x, row, 0, False, allow_negative_indices=False)
                for x, row in ((path, site), (jumps, site), (bars, site))
            )
            ratio = entry(table, level + (jump + reach) * self.levels.size)
            return set_row(path, site + 1, jnp.where(bar < ratio, level + jump, level))

        bars = jnp.where(is_active, bars, jnp.inf)
        path = repeat(len(old), decide, jnp.broadcast_to(levels, (len(old) + 1, len(levels))))
        accepted = (path[1:] != path[:-1]) | (is_open & is_active & (jumps == 0))
        offers = _tallied(jnp.where(is_open, jumps, 0), reach)
        return jnp.where(accepted, new, old), path[-1], offers

    def _changes(
        self, model: LatticeModel, colour: Colour, old: Array, new: Array, others: Array, dtype: Any
    ) -> tuple[Array, Any]:
        """What each new value adds to the level, and to the rest of the log density."""
        terms = []
        for places, bonds in zip(colour.neighbours, colour.bonds[..., None], strict=True):
            other = entry(others, places)
            factor = None if model.couplings is None else jnp.ravel(model.couplings)[bonds]
            term = weighted(model.pair(new, other) - model.pair(old, other), factor)
            terms.append(term if bonds.min() >= 0 else jnp.where(bonds < 0, 0, term))
        change = functools.reduce(operator.add, terms)
        own = model.site_term(new) - model.site_term(old)
        rest = model.tilt_at(jnp.asarray(colour.sites[:, None])) * own.astype(dtype)
        if not self.levels.counts_bonds:
            change, rest = own, rest + model.strength * change.astype(dtype)
        jumps = change >> (self.levels.unit.bit_length() - 1)
        return jumps, rest.astype(dtype) if self.has_rest else 0


def _uniforms(words: Array, walkers: int, dtype: Any) -> Array:
    """`[site, walker]` from two words a site: the first, plus the walker's number times the second.

    The streams of any two walkers are independent (Carter and Wegman, 1979). That is all that the
    mean and the variance of an average over walkers depend on.
    """
    mixed = words[0, :, None] + words[1, :, None] * jnp.arange(walkers, dtype=jnp.uint32)
    return unit_interval(mixed, mixed & 0, dtype)


def _tallied(jumps: Array, reach: int) -> Array:
    """`[walker, jump]`: how many sites have each jump, with all of them in place of those of 0."""
    width = len(jumps).bit_length()
    fields = 32 // width  # several counts share a word, and so a pass over the sites
    kinds = (jumps + reach - (jumps > 0)).astype(jnp.uint32)
    counts = []
    for first in range(0, 2 * reach, fields):
        field = kinds - np.uint32(first)
        ones = jnp.where((jumps != 0) & (field < fields), np.uint32(1) << field * width, 0)
        word = ones.sum(0, dtype=jnp.uint32)
        counts += [word >> i * width & 2**width - 1 for i in range(fields)]
    everything = jnp.full_like(counts[0], len(jumps))
    return jnp.stack([*counts[:reach], everything, *counts[reach : 2 * reach]], -1)
