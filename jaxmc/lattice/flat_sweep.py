"""The default kernel of a flat-histogram method on a lattice that is binned by an integer sum."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.core.arrays import AnyArray, Array, PyTree
from jaxmc.core.info import Info
from jaxmc.core.kernel import Kernel
from jaxmc.core.position import precision
from jaxmc.core.random import Noise, NoiseShape, noise_from_key
from jaxmc.core.struct import static
from jaxmc.core.target import Point, Target
from jaxmc.kernels.flat.biased import Biased, Binned
from jaxmc.kernels.flat.crowd import Crowd, Moved
from jaxmc.kernels.flat.learning import Sum
from jaxmc.lattice.flat_flows import log_mass_from_flows
from jaxmc.lattice.flat_layout import Layout, Levels
from jaxmc.lattice.flat_updates import Updates
from jaxmc.lattice.model import Sums, unless_spoilt

_WALKERS, _DEFAULT_SITES = 64, 2**20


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
    """Metropolis updates of one site after another, which read only the site's neighbours.

    Every update leaves the biased target invariant. It also counts the jumps on offer at each
    level, which give the density of states more precisely than the weights do (de Oliveira, Penna
    and Herrmann, 1996). It is slow to cross a first-order transition of a large lattice.

    Attributes:
        value: What to bin by, as a function of the sum. `None` is the energy.
        has_rest: Whether the log density depends on more than that sum.
        sweeps: The sweeps in a step. They share the cost of rearranging the sites.
    """

    layout: Layout = static()
    levels: Levels = static()
    value: Any = static()
    has_rest: bool = static()
    sweeps: int = static(default=4)

    @property
    def visits_each(self) -> int:
        return self.sweeps * len(self.layout.colours)

    def default_walkers(self, position: PyTree) -> int:
        return max(1, min(_WALKERS, _DEFAULT_SITES // position.size))

    def conform(self, target: Any, position: PyTree) -> PyTree:
        return target.function.conform(position)

    def noise_for(self, target: Biased, position: PyTree, walkers: int) -> NoiseShape:
        return NoiseShape(words=2, dtype=precision(position))

    def first_notes(self, target: Biased, members: Any) -> Notes:
        model: Any = target.function
        (_, low, _, unit, reach, _), dtype = self.levels, members.log_density.dtype
        sums = (model.bond_sum if self.levels.counts_bonds else model.spin_sum)(members.position)
        values = low + (sums[0] - low) % unit + unit * jnp.arange(self.levels.size, dtype=jnp.int32)
        if self.value is None:
            binned = -self._slope(model, dtype) * values.astype(dtype)
        else:
            binned = jax.vmap(self.value)(values).reshape(-1)
        flows = Sum.of(jnp.zeros((len(values), 2 * reach + 1), dtype))
        return Notes(values, target.bin_of(binned.astype(dtype)), (sums - low) // unit, flows)

    def move_all(
        self, noise: Noise, target: Biased, members: Any, notes: Notes, is_calm: Array
    ) -> Moved:
        model: Any = target.function
        updates = Updates(model, self.layout, self.levels, self.has_rest)
        shape = NoiseShape(words=self.sweeps * updates.words_per_site * model.size)
        values, visited, offers = updates.run(
            self._log_ratios(target, notes),
            members.position.reshape(-1, model.size),
            notes.levels,
            noise_from_key(noise.key, shape).words.reshape(self.sweeps, -1, model.size),
        )
        position, levels, flows = values.reshape(members.position.shape), visited[-1], notes.flows
        origins = jnp.concatenate([notes.levels[None], visited[:-1]])
        offered = jnp.zeros_like(flows.value).at[origins].add(offers.astype(flows.value.dtype))
        notes = notes._replace(levels=levels, flows=flows.cleared(~is_calm).plus(offered))

        sums = model.sums(position) if self.has_rest else Sums(notes.values[levels], 0 * levels)
        terms = Binned(model.log_weight(sums, position), notes.bins[levels])
        members = Point(position, unless_spoilt(target.combine(terms), members), terms=terms)
        return Moved(members, notes, notes.bins[visited], Info())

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
        """That part of the log Hastings ratio, with the bias: `[jump, level]`."""
        bias, (*_, unit, reach, _) = target.bias_of(notes.bins), self.levels
        slope, padded = self._slope(target.function, bias.dtype), jnp.pad(bias, reach)
        rows = [
            bias - padded[reach + jump :][: len(bias)] + slope * (unit * jump)
            for jump in range(-reach, reach + 1)
        ]
        return jnp.stack(rows)
