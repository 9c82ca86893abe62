"""`sample`: from a log density to checked draws."""

import operator
from collections.abc import Callable
from typing import Any

import jax

from jaxmc.core.arrays import Array, PyTree, is_traced
from jaxmc.core.checks import count
from jaxmc.core.errors import SamplingError
from jaxmc.core.kernel import Kernel, Pilot
from jaxmc.core.layered import Extended, plain
from jaxmc.core.random import seed_words
from jaxmc.core.target import Target, TargetLike
from jaxmc.kernels.gradient.nuts import NUTS
from jaxmc.run import inputs
from jaxmc.run.execute import execute
from jaxmc.run.result import Result, checked

_MAX_STEPS = 2**31 - 2**20


def sample(
    key: int | Array,
    target: TargetLike | Callable[..., Any],
    position: PyTree,
    kernel: Kernel | None = None,
    *,
    args: tuple[Any, ...] = (),
    constraints: PyTree = None,
    chains: int = 4,
    warmup: int | None = None,
    draws: int = 1000,
    thin: int = 1,
    record: Callable[[PyTree], PyTree] | None = None,
    progress: bool | None = None,
) -> Result:
    """Find starts, tune a kernel, draw from a log density, and check the draws.

    It works under `jit` and `vmap`. There it cannot raise or warn about what the run finds, so
    read `Result.valid` and `Result.problems`.

    Args:
        key: An integer seed, a typed key or a legacy key.
        target: `logdensity(position, *args)`, or a `Target`.
        position: One start, as any pytree in the user's own space; the chains are dispersed
            around it. `PerChain(positions)` gives each chain its exact start, and sets `chains`.
            `Members(positions)` does the same for the rungs, members or walkers of a chain.
        kernel: `None` is `NUTS()`, or a lattice model's own sweep.
        args: The density's data. New data of the same shape compile nothing.
        constraints: A prefix of the position's pytree, or a function of `*args` that returns
            one. Names that are left out are free.
        chains: The number of independent chains.
        warmup: The number of steps spent tuning the settings that the kernel leaves at `None`.
            `None` picks a length; 0 runs the kernel as given, from the start as given.
        draws: The number of draws kept from each chain.
        thin: The number of steps for each draw that is kept.
        record: A function of the position, whose value is stored instead of it.
        progress: Whether to show a bar. `None` shows one for long runs, on a terminal or in a
            notebook. A traced run never shows one.

    Raises:
        SamplingError: The run cannot be right. The message says why.

    Warns:
        SamplingWarning: The run is doubtful. `Result.problems` has the findings.
    """
    chains = count("chains", chains, 1)
    draws, thin = count("draws", draws, 1), count("thin", thin, 1)
    warmup = None if warmup is None else count("warmup", warmup, 0)
    target = inputs.gather_target(target, args, constraints)
    kernel = (target.default_kernel() or NUTS()) if kernel is None else kernel
    if not isinstance(kernel, Kernel):
        raise ValueError(f"kernel must be a Kernel, such as jaxmc.NUTS(); got {kernel!r}.")
    kernel.validate()
    if not (record is None or callable(record)):
        raise ValueError(f"record must be a function of the position; got {record!r}.")
    if draws * thin + (warmup or 0) > _MAX_STEPS:
        raise ValueError(f"warmup + draws * thin must be at most {_MAX_STEPS:,} steps.")

    seed, pilot_gradients = seed_words(key), None
    given = position.positions if isinstance(position, inputs.PerChain) else position
    kernel = kernel.resolved(target, given)
    one, positions = inputs.starts(kernel, target, position, chains)
    target, kernel = inputs.bind_target(target, plain(one)), kernel.detached(plain(one))
    exact = isinstance(position, inputs.PerChain | Extended)
    if warmup != 0 and (pilot := kernel.pilot(target, one)):
        kernel, positions, pilot_gradients = _after_pilot(
            seed, pilot, target, positions, exact, warmup, progress
        )
        exact, warmup = True, 0
    result = execute(seed, kernel, target, positions, exact, record, warmup, draws, thin, progress)
    if pilot_gradients is not None:
        counts = jax.tree.map(operator.add, result.gradient_counts, pilot_gradients)
        result = result.replace(gradient_counts=counts)
    return checked(result)


def _after_pilot(
    seed: Array,
    pilot: Pilot,
    target: Target,
    positions: PyTree,
    exact: bool,
    warmup: int | None,
    progress: bool | None,
) -> tuple[Kernel, PyTree, Any]:
    """The kernel and the starts that a pilot run leads to, and its gradient counts."""
    if isinstance(positions, Extended):
        positions = jax.vmap(plain)(positions)
    run = execute(
        ~seed,
        pilot.kernel,
        target,
        positions,
        exact,
        lambda _: (),
        warmup,
        pilot.draws,
        1,
        progress,
    )
    if not is_traced(run) and not run.valid:
        raise SamplingError("\n".join(map(str, run.problems)))
    return *pilot.conclude(run.kernel, run.estimates, run.state), run.gradient_counts
