"""Chains that follow a target whose parameters change, as in training a model."""

import warnings
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxmc.core.arrays import Array, PyTree, take
from jaxmc.core.checks import count
from jaxmc.core.errors import SamplingError, SamplingWarning
from jaxmc.core.info import Info
from jaxmc.core.kernel import Kernel
from jaxmc.core.layered import Ensemble, Members, pooled_members, start_of
from jaxmc.core.struct import Struct, static
from jaxmc.core.target import TargetLike
from jaxmc.diagnostics.weighted import Weighting
from jaxmc.kernels.euclidean import EuclideanKernel
from jaxmc.kernels.gibbs.composite import Composite
from jaxmc.kernels.gradient.nuts import NUTS
from jaxmc.kernels.tempering.ladder import LadderKernel
from jaxmc.run import inputs
from jaxmc.run.result import Result, blank_if_invalid
from jaxmc.run.sample import sample
from jaxmc.run.sensitivity import Sensitivity
from jaxmc.tuning.step_size import StepSizeSearch

# The search for a step size stays at the gain, about 0.2, that it has after this many reversals.
_REVERSALS = 8.0


class PersistentChains(Struct):
    """Chains that go on from where they stood, each time the target changes (Younes, 1989).

    It is a pytree of fixed structure, to carry through a jitted training step. It holds no density
    and no parameter, so nothing in it can go stale: each method takes the target as it is now. That
    is a one-argument log density that closes over the parameters, or a `Target`.

    Each `advance` leaves the target that it is given invariant, and costs one density call and
    `steps` steps of the kernel for each chain. The chains lag behind a target that changes faster
    than they mix, and nothing checks for that. Lower the learning rate, take more steps, or use
    `ParallelTempering`.

    Attributes:
        kernel: The kernel with its current settings.
        acceptance_rate: The mean of the last steps, if the kernel has one.
        valid: False once a traced run was not valid. Averages and their derivatives are then NaN.
    """

    kernel: Any
    acceptance_rate: Any
    valid: Any
    given: Any  # the kernel with the settings that may be tuned still open
    starts: PyTree  # the positions of all chains, or their `Members`
    coordinates: list[Any]  # of each of their leaves that has a constraint
    is_pooled: bool = static()

    @classmethod
    def start(
        cls,
        key: int | Array,
        target: TargetLike,
        position: PyTree,
        kernel: Kernel | None = None,
        *,
        chains: int = 64,
        warmup: int | None = None,
    ) -> Self:
        """Chains after `sample`'s warm-up, whose arguments these are.

        `kernel=None` is `NUTS()`, or the target's own default. Weighted kernels are refused.
        """
        if kernel is None:
            kernel = inputs.gather_target(target, (), None).default_kernel() or NUTS()
        result = _run(key, target, position, kernel, chains=chains, warmup=warmup, draws=1)
        if result.log_weights is not None:
            raise SamplingError(
                f"{type(kernel).__name__} weights its draws, and its weights would be those of "
                "an earlier target. To cross between modes, use ParallelTempering."
            )
        return cls._after(result, target, kernel, True)

    def advance(self, key: int | Array, target: TargetLike, steps: int = 10) -> Self:
        """The chains after one fresh evaluation and `steps` steps. No derivative passes through.

        The kernel is frozen meanwhile. Step sizes that were left open are then nudged towards
        their acceptance rates.
        """
        # A ladder starts afresh with its even pairs, and must get to the odd ones.
        steps = count("steps", steps, 2 if isinstance(self.kernel, LadderKernel) else 1)
        result = _run(key, target, self._inside(target), self.kernel, warmup=0, draws=steps)
        kernel = _followed(self.given, self.kernel, result.info)
        return self._after(result.replace(kernel=kernel), target, self.given, self.valid)

    def retuned(self, key: int | Array, target: TargetLike, warmup: int | None = None) -> Self:
        """The chains after a new warm-up from where they stand, which refits metrics and ladders.

        Outside a trace the structure may change, so that a training step compiles once more.
        """
        result = _run(key, target, self._inside(target), self.given, warmup=warmup, draws=1)
        return self._after(result, target, self.given, self.valid)

    @property
    def position(self) -> PyTree:
        """The draws, with leaves `[chain, ...]`, or `[chain * member, ...]` for a population."""
        if not isinstance(self.starts, Members):
            return self.starts
        pick = (lambda x: x.reshape(-1, *x.shape[2:])) if self.is_pooled else (lambda x: x[:, -1])
        return jax.tree.map(pick, self.starts.positions)

    def log_normalizer(self, target: TargetLike) -> Array:
        """Zero, with the derivatives of `log ∫ exp(target)`, which is all that a loss needs.

        For an energy-based model that is the negative phase. For a joint density of data and
        latent variables it is the log likelihood, whose gradient is that of an EM step.
        """
        change = self._sensitivity(target)[1].log_normalizer(Weighting())
        return blank_if_invalid(change, self.valid)

    def expectation(self, fn: Callable[[PyTree], PyTree], target: TargetLike) -> PyTree:
        """The mean of `fn` over the chains, with the derivatives of `jaxmc.expectation`."""
        draws, sensitivity = self._sensitivity(target)
        values = sensitivity.values(fn, draws, Weighting())
        means = jax.tree.map(lambda x: sensitivity.mean(Weighting(), x), values)
        return blank_if_invalid(means, self.valid)

    @classmethod
    def _after(cls, result: Result, target: TargetLike, given: Kernel, valid: Any) -> Self:
        states, rate = result.state, result.info.acceptance_rate
        starts = states.start if isinstance(states, Ensemble) else jax.vmap(start_of)(states)
        coordinates = _by_constraint(lambda c, x: c.unconstrain(x), target, starts)
        rate, is_pooled = None if rate is None else rate.mean(), pooled_members(states) is not None
        new = cls(result.kernel, rate, result.valid & valid, given, starts, coordinates, is_pooled)
        # Strong types throughout, so that the first training step is like all later ones.
        return jax.tree.map(lambda x: lax.stop_gradient(jnp.asarray(x, jnp.result_type(x))), new)

    def _inside(self, target: TargetLike) -> inputs.PerChain:
        """The starts. A leaf whose bound has moved keeps its coordinates, and so moves with it."""

        def inside(constraint: Any, x: Array, free: Array) -> Array:
            is_still = jnp.allclose(constraint.unconstrain(x), free, atol=1e-5)
            return jnp.where(is_still, x, constraint.constrain(free)[0])

        leaves, treedef = jax.tree.flatten(self.starts)
        moved = _by_constraint(inside, target, self.starts, self.coordinates)
        leaves = [x if y is None else y for x, y in zip(leaves, moved, strict=True)]
        return inputs.PerChain(jax.tree.unflatten(treedef, leaves))

    def _sensitivity(self, target: TargetLike) -> tuple[PyTree, Sensitivity]:
        draws = jax.tree.map(lambda x: x[:, None], self.position)
        one = take(self.position, 0)
        bound = inputs.bind_target(inputs.gather_target(target, (), None), one)
        return draws, Sensitivity.at(bound, draws)


def _run(*args: Any, **options: Any) -> Result:
    with warnings.catch_warnings(action="ignore", category=SamplingWarning):  # too short to judge
        return sample(*args, record=lambda _: (), progress=False, **options)


def _by_constraint(function: Any, target: TargetLike, starts: PyTree, *more: list[Any]) -> Any:
    """`function(constraint, leaf, ...)` of each start's real leaves that have one; else `None`."""
    axes = 1 + isinstance(starts, Members)
    stacked = starts.positions if isinstance(starts, Members) else starts
    one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[axes:], x.dtype), stacked)
    bound = inputs.gather_target(target, (), None)
    for _ in range(axes):
        function = jax.vmap(function, (None, *[0] * (1 + len(more))))
    rows = zip(bound.space(one).constraints, jax.tree.leaves(stacked), *more, strict=True)
    return [function(*row) if row[0] and row[1].dtype.kind == "f" else None for row in rows]


def _followed(given: Any, kernel: Any, info: Info) -> Any:
    """The kernel with its open step sizes moved on, after steps `[chain, step, ...]`."""
    if isinstance(kernel, LadderKernel) and kernel.rung_kernels is not None:
        return kernel.replace(rung_kernels=_followed(given.kernel, kernel.rung_kernels, info.parts))
    if isinstance(kernel, Composite):
        parts = [None] * len(kernel.parts) if given is None else given.parts
        return kernel.with_parts(list(map(_followed, parts, kernel.parts, info.parts)))
    is_open = isinstance(kernel, EuclideanKernel) and (given is None or given.step_size is None)
    if not is_open or kernel.step_size is None or kernel.target_acceptance is None:
        return kernel
    # A part of a mixture has NaN for the steps that it sat out.
    error = jnp.nan_to_num(jnp.nanmean(info.acceptance_rate, (0, 1)) - kernel.target_acceptance)
    step_size = StepSizeSearch.start(jnp.asarray(_REVERSALS)).update(kernel.step_size, error)[1]
    return kernel.replace(step_size=step_size.astype(kernel.step_size.dtype))
