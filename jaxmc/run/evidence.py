"""The facts about a run from which its validity and its problems follow."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.core.arrays import AnyArray, PyTree, namespace
from jaxmc.core.kernel import Kernel
from jaxmc.core.layered import Extended, copies
from jaxmc.core.struct import Struct, static
from jaxmc.core.target import Point, Target
from jaxmc.run.advance import Counts

# Rounding of the log density by this much decides an accept test more than the density does.
_RUINOUS_ROUNDING = 1.0
# Rounding can put a right exact draw on a boundary, but not in this share of the steps.
_RUINOUS_BAD_DRAWS = 0.01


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
        reads_density: Whether any kernel decides by the total log density, with its rounding.
        members: How many consecutive rows of the draws belong to one chain.
        digest: If the draws have too many entries to judge, the target's `digest` of each draw.
        warmup: The warm-up steps of each chain.
        has_superchains: Whether warm-up gave groups of chains a start each.
        breakdown: The kernel's `Breakdown`, if it can have one.
        missed_modes: Whether warm-up saw a second mode that the kernel does not jump to.
    """

    start: StartReport
    counts: Any
    unbounded: Any
    log_density: Any
    names: tuple[str, ...] = static()
    steps: int = static()
    fixed: tuple[tuple[int, ...], ...] = static()
    reads_density: bool = static(default=True)
    members: int = static(default=1)
    digest: PyTree = None
    warmup: Any = np.int32(0)
    has_superchains: bool = static(default=False)
    breakdown: Any = None
    missed_modes: Any = None

    @classmethod
    def at_start(
        cls, start: StartReport, target: Target, position: PyTree, record: Any, steps: int
    ) -> "Evidence":
        """Before any step, for chains shaped like `position`. `record` is the user's."""
        space = target.space(position)
        # A record may name its constant entries.
        fixed = space.fixed_entries(position) if record is None else getattr(record, "fixed", ())
        return cls(
            start=start,
            counts=Counts(*np.zeros((len(Counts._fields), len(start.log_density)), np.int32)),
            unbounded=np.zeros(len(space.names), bool),
            log_density=start.log_density,
            names=space.names,
            steps=steps,
            fixed=fixed,
        )

    @property
    def rounding(self) -> AnyArray:
        """The gap between neighbouring floats at the log density, in the best chain."""
        gap = np.finfo(self.log_density.dtype).eps * abs(self.log_density).min(-1)
        return gap if self.reads_density else namespace(gap).zeros_like(gap)

    @property
    def is_too_coarse(self) -> AnyArray:
        return self.rounding >= _RUINOUS_ROUNDING

    @property
    def has_wrong_draws(self) -> AnyArray:
        return self.counts.bad_draws.mean(-1) > _RUINOUS_BAD_DRAWS * self.steps

    @property
    def valid(self) -> AnyArray:
        finite = namespace(self).isfinite(self.log_density).all(-1)
        broken = (
            self.counts.infinite_densities.any(-1) | self.unbounded.any(-1) | self.is_too_coarse
        )
        if self.breakdown is not None:
            broken = broken | self.breakdown.chains.any(-1)
        return (
            self.start.valid
            & finite
            & ~(broken | self.has_wrong_draws | self.counts.nan_bins.any(-1))
        )


def start_chains(kernel: Kernel, target: Target, positions: PyTree) -> tuple[Point, StartReport]:
    """Each chain's first state, and what is wrong with it."""

    def faults(position: PyTree, state: Any) -> tuple[Any, Any, Any]:
        space, leaves = target.space(position), jax.tree.leaves(position)
        gradients = [0.0] * len(leaves) if state.gradient is None else space.split(state.gradient)
        non_finite, bad_gradients = (
            jnp.array([~jnp.isfinite(x).all() for x in xs]) for xs in (leaves, gradients)
        )
        return space.violations(position), non_finite, bad_gradients

    def start(position: PyTree) -> tuple[Point, StartReport]:
        state = kernel.init(target, position)
        stacked = position.stacked if isinstance(position, Extended) else copies(position, 1)
        violations, non_finite, bad_gradients = (
            x.any(0) for x in jax.vmap(faults, (0, None))(stacked, state)
        )
        return state, StartReport(violations, non_finite, bad_gradients, state.log_density)

    return jax.vmap(start)(positions)


def start_alike(
    kernel: Kernel, target: Target, first: PyTree, chains: AnyArray
) -> tuple[Point, StartReport]:
    """`start_chains` for `len(chains)` copies of the start of one chain, which is read once."""
    return jax.tree.map(
        lambda x: jnp.broadcast_to(x, (len(chains), *x.shape[1:])),
        start_chains(kernel, target, first),
    )
