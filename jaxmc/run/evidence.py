"""The facts about a run from which its validity and its problems follow."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.core.arrays import AnyArray, Array, PyTree, namespace
from jaxmc.core.kernel import Kernel
from jaxmc.core.struct import Struct, static
from jaxmc.core.target import Point, Target

# Rounding of the log density by this much decides an accept test more than the density does.
_RUINOUS_ROUNDING = 1.0
# Chains that got this far from their start are tested for having no way back.
_RUNAWAY = 1e3


class StartReport(Struct):
    """The starts as the user gave them.

    Attributes:
        violations: `[chain, leaf]`, true outside a constraint.
        non_finite: `[chain, leaf]`, true for a NaN or an infinity in the position.
        bad_gradients: `[chain, leaf]`, true where a start that must be used has no gradient.
        log_density: `[chain]`.
    """

    violations: Any
    non_finite: Any
    bad_gradients: Any
    log_density: Any

    @property
    def valid(self) -> AnyArray:
        faults = (self.violations | self.non_finite | self.bad_gradients).any(-1)
        return (namespace(self).isfinite(self.log_density) & ~faults).all(-1)


class Evidence(Struct):
    """What a run saw. Under `vmap` every array has the batch axes in front.

    Attributes:
        start: The report on the starts.
        counts: `Counts` over the sampling steps.
        unbounded: `[leaf]`, true where the density was found not to fall off.
        log_density: `[chain]`, at the end.
        names: The names of the position's leaves.
        steps: The sampling steps of each chain.
        fixed: For each leaf of the draws, the flat indices that a constraint holds constant.
    """

    start: StartReport
    counts: Any
    unbounded: Any
    log_density: Any
    names: tuple[str, ...] = static()
    steps: int = static()
    fixed: tuple[tuple[int, ...], ...] = static()

    @property
    def rounding(self) -> AnyArray:
        """The gap between neighbouring floats at the log density, in the best chain."""
        return np.finfo(self.log_density.dtype).eps * abs(self.log_density).min(-1)

    @property
    def is_too_coarse(self) -> AnyArray:
        return self.rounding >= _RUINOUS_ROUNDING

    @property
    def valid(self) -> AnyArray:
        finite = namespace(self).isfinite(self.log_density).all(-1)
        broken = (
            self.counts.infinite_densities.any(-1) | self.unbounded.any(-1) | self.is_too_coarse
        )
        return self.start.valid & finite & ~broken


def start_chains(kernel: Kernel, target: Target, positions: PyTree) -> tuple[Point, StartReport]:
    """Each chain's first state, and what is wrong with it."""

    def start(position: PyTree) -> tuple[Point, StartReport]:
        state, space = kernel.init(target, position), target.space(position)
        leaves = jax.tree.leaves(position)
        gradients = [0.0] * len(leaves) if state.gradient is None else space.split(state.gradient)
        non_finite, bad_gradients = (
            jnp.array([~jnp.isfinite(x).all() for x in xs]) for xs in (leaves, gradients)
        )
        return state, StartReport(
            space.violations(position), non_finite, bad_gradients, state.log_density
        )

    return jax.vmap(start)(positions)


def has_run_away(first: Point, states: Point) -> AnyArray:
    """Whether `find_unbounded` has anything to test. It is cheap."""
    xp = namespace(first, states)
    if first.coordinates is None:
        return xp.asarray(False)
    with np.errstate(all="ignore"):
        return ~(
            xp.abs(xp.asarray(states.coordinates) - xp.asarray(first.coordinates)) < _RUNAWAY
        ).all()


def find_unbounded(target: Target, first: Point, states: Point) -> Array:
    """For each leaf, whether the chains ran away along it and the density does not fall off there.

    A proper density, however heavy its tails, is far lower a million times further out.
    """
    view = target.unconstrained(jax.tree.map(lambda x: x[0], first.position), gradient=False)
    travel = jnp.nan_to_num(states.coordinates - first.coordinates, nan=jnp.inf)
    distance = jnp.abs(travel).max(0)

    def never_falls(index: Array) -> Array:
        further = states.coordinates.at[:, index].add(
            1e6 * jnp.sign(travel[:, index]) * distance[index]
        )
        here, there = (
            jax.vmap(lambda x: view.logdensity(view.evaluate(x)))(x)
            for x in (states.coordinates, further)
        )
        overflows = ~jnp.isfinite(further[:, index] * 1e3).all()
        return (distance[index] >= _RUNAWAY) & (overflows | (there > here - 1e-3).all())

    # Other coordinates may rightly be wider than the one at fault.
    suspects = jax.lax.top_k(distance, min(len(distance), 8))[1]
    found = jnp.zeros(len(distance), bool).at[suspects].set(jax.lax.map(never_falls, suspects))
    return jnp.array([part.any() for part in view.space.split(found)])
