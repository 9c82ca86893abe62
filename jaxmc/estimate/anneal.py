"""`anneal`: the highest point of a log density, by simulated annealing."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxmc.core.arrays import Array, PyTree, is_traced, namespace, take
from jaxmc.core.checks import count, require
from jaxmc.core.errors import Problem
from jaxmc.core.kernel import Kernel
from jaxmc.core.layered import plain
from jaxmc.core.position import size_of
from jaxmc.core.struct import Struct
from jaxmc.core.target import Differentiated, Target, TargetLike, richest_view
from jaxmc.estimate.anneal_strides import MAX_SHAPED, LeapingWalk
from jaxmc.estimate.annealing import Annealing, Geometric
from jaxmc.kernels.euclidean import EuclideanKernel
from jaxmc.kernels.gradient.nuts import NUTS
from jaxmc.run import inputs
from jaxmc.run.result import Result, blank_if_invalid
from jaxmc.run.sample import sample

_HISTORY_ROWS = 200
_DRAWS, _DISCRETE_STEPS = 2000, 10_000


class Optimum(Struct):
    """What `anneal` returns. It is a pytree.

    Attributes:
        position: The best state that any chain saw.
        log_density: The user's log density there, with no Jacobian.
        positions: Each chain's best state, with leaves `[chain, ...]`.
        log_densities: Their values, `[chain]`. If few agree with the best, run longer.
        history: Each chain's best value so far, at up to 200 evenly spaced steps: `[chain, row]`.
        temperatures: The temperature at those steps, `[chain, row]`.
        run: The runner's `Result`, which has no draws.
    """

    position: PyTree
    log_density: Any
    positions: PyTree
    log_densities: Any
    history: Any
    temperatures: Any
    run: Result

    @property
    def valid(self) -> Any:
        """False for a traced run that cannot be right. Its floats are then NaN."""
        return self.run.valid

    @property
    def problems(self) -> list[Problem]:
        """The findings, as in `Result.problems`."""
        return self.run.problems

    def __repr__(self) -> str:
        return f"Optimum(position={self.position}, log_density={self.log_density})"


def anneal(
    key: int | Array,
    target: TargetLike | Callable[..., Any],
    position: PyTree,
    kernel: Kernel | None = None,
    *,
    args: tuple[Any, ...] = (),
    constraints: PyTree = None,
    chains: int = 32,
    steps: int | None = None,
    schedule: Any = None,
    progress: bool | None = None,
) -> Optimum:
    """Maximise a log density by simulated annealing (Kirkpatrick et al., 1983).

    Each chain samples `logdensity / temperature` while the temperature falls, and remembers its
    best state. A step costs one step of the kernel. No practical schedule guarantees the global
    maximum, and a peak that is both narrow and far from the others is usually missed. It works
    under `jit` and `vmap`.

    Args:
        key: An integer seed, a typed key or a legacy key.
        target: `logdensity(position, *args)`, or a `Target`. To minimise, negate the objective.
        position: One start, or `PerChain(positions)`.
        kernel: Any kernel that reads the density. Step sizes left at `None` follow the
            temperature. `None` is a model's own kernel, or else a random walk with long jumps
            between its steps, or past 32 dimensions `NUTS()` if there is a gradient.
        args: The density's data.
        constraints: As for `sample`. Their Jacobian is never optimised.
        chains: The number of independent restarts.
        steps: The steps of each, rounded up by at most 0.5%. `None` picks a number for the kernel.
        schedule: The temperatures: a function of the step's number, such as an optax schedule, or
            `(hot, cold)` for geometric cooling. `None` starts at the typical change that a move
            makes, and ends at the rounding error.
        progress: As for `sample`.

    Raises:
        SamplingError: The start is impossible, or the log density reaches `+inf`.

    Warns:
        SamplingWarning: The best value was still rising, or the log density was NaN somewhere.
    """
    target = inputs.gather_target(target, args, constraints)
    if kernel is None:
        kernel = target.default_kernel() or _default_kernel(target, position)
    annealing = Annealing(kernel)
    steps = _default_steps(kernel, position) if steps is None else count("steps", steps)
    annealing = annealing.replace(schedule=_checked(schedule, steps), steps=steps)
    thin = -(-steps // _HISTORY_ROWS)
    run = sample(
        key,
        target,
        position,
        annealing,
        chains=chains,
        warmup=int(schedule is None),  # without a warm-up there is no pilot
        draws=-(-steps // thin),
        thin=thin,
        record=lambda _: (),
        progress=progress,
    )
    found = (run.state.position, run.state.log_density)
    found = blank_if_invalid(found if is_traced(run) else jax.device_get(found), run.valid)
    (positions, values), extras = found, run.info.extras
    winner = namespace(found).argmax(values)
    best, value = take(found, winner)
    return Optimum(best, value, positions, values, extras["best"], extras["temperature"], run)


def _default_kernel(target: Target, position: PyTree) -> Kernel:
    one = plain(inputs.starts(LeapingWalk(), target, position, 1)[0])
    if size_of(one) <= MAX_SHAPED:
        return LeapingWalk()
    return NUTS() if isinstance(richest_view(target, one), Differentiated) else LeapingWalk()


def _default_steps(kernel: Kernel, position: PyTree) -> int:
    size = size_of(position)
    if isinstance(position, inputs.PerChain):
        size //= max([1, *np.shape(jax.tree.leaves(position)[0])[:1]])
    return max(
        _DRAWS * part.steps_per_draw(size) if isinstance(part, EuclideanKernel) else _DISCRETE_STEPS
        for part in (atom.kernel for atom in kernel.atoms())
    )


def _checked(schedule: Any, steps: int) -> Any:
    if callable(schedule):
        for step in (0, steps // 2, steps - 1):
            value, name = schedule(np.int32(step)), f"schedule({step})"
            if np.ndim(value):
                raise ValueError(f"{name} must be one temperature; got shape {np.shape(value)}.")
            require(name, value, "zero or more, and finite", lambda x: (x >= 0) & (x < np.inf))
    elif isinstance(schedule, tuple | list) and len(schedule) == 2:
        wanted = "(hot, cold), with hot >= cold > 0"
        require("schedule", schedule, wanted, lambda x: x.ndim == 1 and np.inf > x[0] >= x[1] > 0)
        return Geometric(*(1.0 * x for x in schedule))
    elif schedule is not None:
        raise ValueError(
            f"schedule must be a function of the step, or a pair (hot, cold); got {schedule!r:.80}."
        )
    return schedule
