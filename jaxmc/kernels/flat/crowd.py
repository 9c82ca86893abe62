"""Moving all the walkers of one chain."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxmc.core.arrays import AnyArray, Array, PyTree, take
from jaxmc.core.devices import over_devices
from jaxmc.core.info import Info, summed
from jaxmc.core.kernel import Kernel, noise_driven
from jaxmc.core.lanes import map_members
from jaxmc.core.position import size_of
from jaxmc.core.random import Noise, NoiseShape
from jaxmc.core.struct import Struct
from jaxmc.core.target import Target
from jaxmc.kernels.flat.biased import Biased

_MOST_WALKERS, _FEWEST_WALKERS, _DEFAULT_NUMBERS = 64, 4, 2048


class Moved(NamedTuple):
    """The outcome of a step. `bins` holds every visit to count, in any shape."""

    members: Any
    notes: PyTree
    bins: Array
    info: Info


class Crowd(Struct):
    """How a set of walkers moves under a bias.

    A model that has a better way than a kernel for each walker returns it from its method
    `kernel_under_bias(by)`, as an object that is both a `Crowd` and a `Kernel`.
    """

    @property
    def visits_each(self) -> int:
        """How many visits a step counts for each walker."""
        return 1

    def default_walkers(self, position: PyTree) -> int:
        return max(_FEWEST_WALKERS, min(_MOST_WALKERS, _DEFAULT_NUMBERS // size_of(position)))

    def noise_for(self, target: Biased, position: PyTree, walkers: int) -> NoiseShape:
        raise NotImplementedError

    def first_notes(self, target: Biased, members: Any) -> PyTree:
        """What it keeps from step to step, besides the walkers."""
        return None

    def move_all(
        self, noise: Noise, target: Biased, members: Any, notes: PyTree, is_calm: Array
    ) -> Moved:
        """One step of every walker. `is_calm` says that the bias has stopped changing fast."""
        raise NotImplementedError

    def refined(self, target: Target, notes: PyTree, log_mass: AnyArray) -> AnyArray:
        """The estimates `[chain, bin]`, or better ones from the notes of those chains."""
        return log_mass


class Each(Crowd):
    """One kernel, applied to each walker."""

    kernel: Kernel

    def noise_for(self, target: Biased, position: PyTree, walkers: int) -> NoiseShape:
        return noise_driven(self.kernel).noise_shape(target, position).times(walkers)

    def move_all(
        self, noise: Noise, target: Biased, members: Any, notes: PyTree, is_calm: Array
    ) -> Moved:
        def move(noise: Noise, state: Any) -> tuple[Any, Info]:
            state, info = noise_driven(self.kernel).move(noise, target, target.refreshed(state))
            return target.completed(self.kernel, state), info

        walkers = len(members.log_density)
        size = size_of(members.position) // walkers
        members, infos = over_devices(
            functools.partial(map_members, move, size=size), noise.rows(walkers), members
        )
        rate = None if infos.acceptance_rate is None else jnp.mean(infos.acceptance_rate)
        # One walker's statistics, with the rate of all, are what the kernel is tuned by.
        last = take(infos, -1).replace(acceptance_rate=rate, log_density=None)
        return Moved(members, notes, members.terms.bin, Info(rate, parts=(last,), **summed(infos)))
