"""The warm-up of `ModeJumps`: find the modes, weigh them, and tune the kernel within them."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.core.arrays import Array, PyTree, full_precision, select, take
from jaxmc.core.errors import SamplingError
from jaxmc.core.random import choose
from jaxmc.core.struct import Struct
from jaxmc.core.target import Differentiated, Point, Target, Unconstrained, richest_view
from jaxmc.diagnostics.superchains import superchain_size
from jaxmc.tuning.climbing import Spot, values_at
from jaxmc.tuning.modes import hills
from jaxmc.tuning.reference import FittedReference, defended, fit_mixture
from jaxmc.tuning.scouts import GOLDEN
from jaxmc.tuning.starts import Starts
from jaxmc.tuning.wrapping import NestedTuner


class ModeMap(Struct):
    """The modes of a target, heaviest first.

    Attributes:
        mixture: Normals that cover them, after a first, wide one over all.
        labels: The mode of each normal but the first.
        masses: Each mode's share of the mass, as fitted. Rows that are not needed hold zero.
    """

    mixture: FittedReference
    labels: Any
    masses: Any

    def trimmed(self) -> Self:
        """Untraced only: without the rows that are not needed."""
        labels = np.asarray(self.labels)[np.isfinite(np.asarray(self.mixture.log_weights))[1:]]
        if not labels.size:
            return self
        masses = np.asarray(self.masses)[: labels.max() + 1]
        return self.replace(mixture=self.mixture.trimmed(), labels=labels, masses=masses)


def map_modes(
    seed: Array, view: Unconstrained, given: Array, seen: Spot | None = None
) -> tuple[ModeMap, Starts]:
    """Search around `given` and from the modes `seen`. The starts are shared out by mass."""
    mixture, began, cost = fit_mixture(seed, view, given, seen)
    # Components that began on one hill, or in a funnel's neck, have by now moved together.
    most, values = len(mixture.means), values_at(view, mixture.means[None])[0]
    shares, is_used = jax.nn.softmax(mixture.log_weights), jnp.isfinite(mixture.log_weights)
    spots = Spot(mixture.means, values, began.gradient)
    spots = jax.vmap(select)(is_used & jnp.isfinite(values), spots, began)
    labels = hills(view, spots, most)[2]
    masses = jnp.where(labels == jnp.arange(most)[:, None], shares, 0).sum(1)
    order = jnp.argsort(-masses)
    modes = ModeMap(
        defended(_aligned(mixture), drop=False),
        jnp.argsort(order)[labels].astype(jnp.int32),
        masses[order],
    )

    turns = jnp.arange(len(given)) // superchain_size(len(given))
    picks = (0.5 + GOLDEN * turns.astype(given.dtype)) % 1
    chosen = jax.vmap(choose, (0, None))(picks, jax.nn.softmax(mixture.log_weights))
    precisions = (mixture.inverses**2).sum(1) if mixture.inverses.ndim == 3 else mixture.inverses**2
    scale = jnp.where(is_used[:, None], shares[:, None] * precisions, 0).sum(0) ** -0.5
    return modes, Starts(spots.coordinates[chosen], scale, cost.astype(jnp.int32))


def _aligned(mixture: FittedReference) -> FittedReference:
    """With Cholesky factors, so that between modes of one shape equal scores mean a shift."""
    if mixture.factors.ndim == 2:
        return mixture
    with full_precision():
        turn, upper = jnp.linalg.qr(mixture.factors.mT)
        turn = turn * jnp.where(jnp.diagonal(upper, axis1=1, axis2=2) < 0, -1, 1)[:, None]
        return mixture.replace(factors=mixture.factors @ turn, inverses=turn.mT @ mixture.inverses)


class JumpTuner(NestedTuner):
    """Tunes a `ModeJumps`. The tuner inside is that of the kernel that moves within modes."""

    def begin(self, seed: Array, target: Target, states: Point, exact: bool) -> tuple[Self, PyTree]:
        if self.kernel.modes is not None:
            inner, positions = self.inner.begin(seed, target, states, exact)
            return self.around(inner), positions
        view = richest_view(target, take(states.position, 0))
        if not isinstance(view, Differentiated):
            raise SamplingError(
                "ModeJumps finds modes by the gradient, and JAX cannot differentiate this density. "
                "Use ParallelTempering."
            )
        modes, starts = map_modes(seed, view, states.coordinates)
        tuner = self.replace(kernel=self.kernel.replace(modes=modes))
        moved = starts.positions(view)
        return tuner.around(self.inner.started(starts, states)), states.position if exact else moved

    def trimmed(self, positions: PyTree) -> tuple[Self, PyTree]:
        return self.replace(
            kernel=self.kernel.replace(modes=self.kernel.modes.trimmed())
        ), positions

    def finish(self, given: Any) -> Any:
        return given.replace(kernel=self.inner.finish(given.kernel), modes=self.kernel.modes)
