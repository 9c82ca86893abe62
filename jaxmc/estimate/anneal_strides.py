"""Step sizes that follow a falling temperature. Each chain has its own, since each has its basin.

They never stop adapting, which would bias a sampler and does an optimiser no harm.
"""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp

from jaxmc.core.accept import accept_or_reject
from jaxmc.core.arrays import Array, PyTree, matmul
from jaxmc.core.conditioned import Conditioned
from jaxmc.core.info import Fault, Info
from jaxmc.core.kernel import Atom, Kernel
from jaxmc.core.metric import DenseMetric
from jaxmc.core.position import precision
from jaxmc.core.random import Noise, NoiseShape
from jaxmc.core.struct import Struct
from jaxmc.core.target import Point, Target, Unconstrained
from jaxmc.kernels.euclidean import EuclideanKernel
from jaxmc.kernels.gibbs.composite import Composite
from jaxmc.kernels.gibbs.discrete import IntegerStep
from jaxmc.kernels.metropolis.random_walk import RandomWalk

MAX_SHAPED = 32
_GAIN = 0.3


class LeapingWalk(RandomWalk):
    """A `RandomWalk` step, and then a Cauchy jump along one coordinate, chosen at random.

    It leaves any target invariant, for two density calls. A tuned step shrinks to fit one basin,
    and the jump still reaches the others.
    """

    def noise_shape(self, target: Target, position: PyTree) -> NoiseShape:
        return super().noise_shape(target, position)._replace(uniforms=4)

    def transition(self, noise: Noise, target: Unconstrained, state: Point) -> tuple[Point, Info]:
        state, info = super().transition(noise, target, state)
        (_, axis, angle, decision), size = noise.uniform, len(noise.normal)
        is_chosen = jnp.arange(size) == (axis * size).astype(jnp.int32)
        jump = jnp.where(is_chosen, jnp.tan(jnp.pi * (angle - 0.5)), 0)
        proposal = target.evaluate(state.coordinates + jump)
        log_ratio = target.logdensity(proposal) - target.logdensity(state)
        state, leap = accept_or_reject(decision, log_ratio, proposal, state)
        # So far out a density may overflow, which is no fault of the user's.
        faults = info.faults | (leap.faults & ~int(Fault.NAN_DENSITY))
        return state, info.replace(log_density=state.log_density, faults=faults)


class _Range(NamedTuple):
    usual: float
    least: float
    most: float
    acceptance: Any


class Strides(Struct):
    """One chain's values for the settings that a kernel leaves open.

    Attributes:
        sizes: Step sizes, by number in `kernel.atoms()`.
        factor: For a plain `RandomWalk` in few dimensions, the shape of its jumps.
    """

    sizes: dict[int, Array]
    factor: Any

    @classmethod
    def start(cls, kernel: Kernel, target: Target, position: PyTree) -> Self:
        dtype, size = precision(position), sum(target.space(position).sizes)
        ranges = _ranges(kernel, target, position)
        is_walk = type(kernel) in (RandomWalk, LeapingWalk)
        is_open = is_walk and bool(ranges) and vars(kernel)["metric"] is None
        return cls(
            {i: jnp.asarray(own.usual, dtype) for i, own in ranges.items()},
            jnp.eye(size, dtype=dtype) if is_open and 1 < size <= MAX_SHAPED else None,
        )

    def applied(self, kernel: Kernel) -> Kernel:
        """The kernel with these settings."""
        parts = [atom.kernel for atom in kernel.atoms()]
        for i, size in self.sizes.items():
            part = parts[i].replace(step_size=size)
            # Once rounding limits the step, a trajectory would always run to its cap.
            parts[i] = part.hurried(jnp.bool_(True)) if isinstance(part, EuclideanKernel) else part
        if self.factor is not None:
            return parts[0].replace(metric=DenseMetric(self.factor))
        return with_atoms(kernel, parts)

    def learned(
        self, kernel: Kernel, target: Target, position: PyTree, noise: Noise, info: Info, reach: Any
    ) -> Self:
        """The settings after a step. No size grows past `reach` times its usual value."""
        atoms, sizes, factor = kernel.atoms(), {}, self.factor
        for i, own in _ranges(kernel, target, position).items():
            error = jnp.nan_to_num(_rate(atoms[i], info) - own.acceptance)  # NaN if not chosen
            error = error.astype(self.sizes[i].dtype)
            size = self.sizes[i] * jnp.exp(_GAIN * error)
            most = jnp.minimum(own.most, reach * own.usual).astype(size.dtype)
            sizes[i] = jnp.clip(size, own.least, most)
            if factor is not None:
                factor = _stretched(factor, noise.normal, error)
        return self.replace(sizes=sizes, factor=factor)


def with_atoms(kernel: Kernel, parts: list[Kernel]) -> Kernel:
    """The kernel with these in place of its simple kernels."""
    return kernel.with_atoms(iter(parts)) if isinstance(kernel, Composite) else parts[0]


def _ranges(kernel: Kernel, target: Target, position: PyTree) -> dict[int, _Range]:
    ranges = {}
    for i, atom in enumerate(kernel.atoms()):
        part = atom.kernel
        if not isinstance(part, EuclideanKernel | IntegerStep) or part.step_size is not None:
            continue
        own, block = Conditioned.within(target, atom.blocks, position)
        if not (size := sum(own.space(block).sizes)):
            continue
        if isinstance(part, IntegerStep):
            ranges[i] = _Range(1.0, 0.5, 1e7, 0.2)
        else:
            goal = part.target_acceptance
            goal = part.default_acceptance(size) if goal is None else goal
            ranges[i] = _Range(part.default_step_size(size), 1e-15, 1e15, goal)
    return ranges


def _rate(atom: Atom, info: Info) -> Array:
    for i in atom.path:
        info = info.parts[i]
    return info.acceptance_rate


def _stretched(factor: Array, jump: Array, error: Array) -> Array:
    """Longer along a jump that did well, and shorter along one that did not (Vihola, 2012)."""
    gain = min(_GAIN, 2 / len(jump)) * error / jnp.sum(jump**2)
    factor = factor + gain * jnp.outer(matmul(factor, jump), jump)
    return factor * (len(jump) / jnp.sum(factor**2)) ** 0.5
