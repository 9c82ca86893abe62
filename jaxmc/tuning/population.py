"""The warm-up of populations that move along lines.

Lines alone collapse a population that starts far out, or in the wrong shape, onto a subspace. So in
warm-up each member also moves by itself, under a tuner that takes all members for chains.
"""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.core.arrays import Array, PyTree, namespace, take
from jaxmc.core.info import Info
from jaxmc.core.layered import Members
from jaxmc.core.struct import static
from jaxmc.core.target import Target
from jaxmc.core.tuner import Stage, Window
from jaxmc.tuning.members import MembersTuner, as_chains
from jaxmc.tuning.step_size import StepSizeSearch

_ACCEPTANCE = 0.42
# Wider steps gain little even in one dimension, and reach so far out that densities overflow.
_MAX_SCALE = 5.0
# Anchors in other modes must not shrink log(scale) below this share of the usual one.
_LEAST_SHARE = 0.1
# The most distinct starts that the members' own tuner finds.
_STARTS = 32
# The members pool what they learn, so they need only this part of one chain's warm-up.
_SHORTER, _LEAST_STEPS = 3, 300


class PopulationTuner(MembersTuner):
    """Tunes the scale of an `AnchoredKernel`, and the kernel that moves each member by itself."""

    tunes_scale: bool = static(default=True)
    search: Any = None
    least_scale: Any = None

    def default_length(self, states: Any) -> int:
        return max(super().default_length(states) // _SHORTER, _LEAST_STEPS)

    def begin(self, seed: Array, target: Target, states: Any, exact: bool) -> tuple[Self, PyTree]:
        coordinates = states.members.coordinates
        (chains, members, size), dtype = coordinates.shape, coordinates.dtype
        local, found = self.inner.begin(seed, target, as_chains(states), exact)
        positions = states.members.position
        if not exact:
            # Each population has starts of its own. If they shared them, all would hold the modes
            # in the same wrong shares, and R-hat would not show it.
            own = min(max(_STARTS // chains, 1), members)
            rows = own * np.arange(chains)[:, None] + np.arange(members) % own
            starts = take(found, rows)
            positions = jax.vmap(lambda x: self.kernel.scattered(target, x))(starts)
        scale = usual_scale(size) if self.tunes_scale else self.kernel.scale
        tuner = self.replace(
            kernel=self.kernel.replace(members=members, scale=jnp.asarray(scale, dtype)),
            search=StepSizeSearch.start(jnp.zeros((), dtype)),
            least_scale=jnp.asarray(usual_scale(size) ** _LEAST_SHARE, dtype),
        )
        return tuner.around(local), Members(positions)

    def entering(self, window: Window) -> Self:
        tuner = super().entering(window)
        if self.kernel.warming_up is None:
            return tuner
        warming_up = window.stage < int(Stage.SAMPLE)
        return tuner.replace(kernel=tuner.kernel.replace(warming_up=warming_up))

    def after_step(self, info: Info) -> Self:
        tuner = super().after_step(info)
        if not self.tunes_scale:
            return tuner
        error = info.acceptance_rate.mean() - _ACCEPTANCE
        search, width = self.search.update(jnp.log(self.kernel.scale), error)
        scale = jnp.clip(jnp.exp(width), self.least_scale, _MAX_SCALE)
        return tuner.replace(search=search, kernel=tuner.kernel.replace(scale=scale))

    def after_window(self, target: Target, states: Any, window: Window) -> Self:
        tuner = super().after_window(target, states, window)
        return tuner.replace(
            search=jax.tree.map(lambda x: 0 * namespace(x).asarray(x), self.search)
        )

    def finish(self, given: Any) -> Any:
        local = None if given.local is None else self.inner.finish(given.local)
        scale = self.kernel.scale if self.tunes_scale else given.scale
        return given.replace(kernel=local, members=self.kernel.members, scale=scale)


def usual_scale(size: int) -> float:
    """The best scale on a normal of `size` dimensions."""
    return min(math.exp(2.2 / math.sqrt(size)), _MAX_SCALE)
