"""`sample`: from a log density to checked draws."""

import os
from collections.abc import Callable
from typing import Any

from jax.sharding import Mesh

from jaxmc.core.arrays import Array, PyTree, full_precision
from jaxmc.core.checks import count
from jaxmc.core.kernel import Kernel, require_kernel
from jaxmc.core.layered import Extended, plain
from jaxmc.core.random import seed_words
from jaxmc.core.target import TargetLike
from jaxmc.run import inputs
from jaxmc.run.default import default_kernel
from jaxmc.run.piloted import execute_piloted
from jaxmc.run.request import Request
from jaxmc.run.result import Result, checked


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
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
    stream: bool = False,
    mesh: Mesh | None = None,
    backend: str | None = None,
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
        kernel: `None` is a model's own kernel; else `NUTS()`, or `MAMS()` from 256 chains, which
            an untraced warm-up replaces or wraps if it meets divergences or several modes.
        args: The density's data. New data of the same shape compile nothing.
        constraints: A prefix of the position's pytree, or a function of `*args` that returns
            one. Names that are left out are free.
        chains: The number of independent chains.
        warmup: The number of steps spent tuning the settings that the kernel leaves at `None`.
            `None` picks a length; 0 runs the kernel as given, from the start as given.
        draws: The number of draws kept from each chain.
        thin: The number of steps for each draw that is kept.
        record: A function of the position, whose value is stored instead of it.
        checkpoint: A directory. The same call, run again, resumes there, and with more `draws`
            extends the run. It needs the `checkpoint` extra, and an untraced call.
        progress: Whether to show a bar. `None` shows one for long runs, on a terminal or in a
            notebook. A traced run never shows one.
        stream: Whether to keep only means, variances and their diagnostics, in memory that does
            not grow with `draws`.
        mesh: The devices to spread the chains over. `None` takes those present, where that pays.
        backend: "xla" or "fused". `None` chooses, and `Result.backend` says which and why.

    Raises:
        SamplingError: The run cannot be right. The message says why.

    Warns:
        SamplingWarning: The run is doubtful. `Result.problems` has the findings.
    """
    chains = count("chains", chains, 1)
    request = Request(
        warmup, draws, thin, record, progress, checkpoint, stream, mesh, backend, kernel is None
    )
    seed = seed_words(key)
    target = inputs.gather_target(target, args, constraints)
    given = position.positions if isinstance(position, inputs.PerChain) else position
    if kernel is None:
        kernel = default_kernel(target, *inputs.first_and_count(position, chains))
    require_kernel(kernel)
    kernel.validate()
    kernel = kernel.resolved(target, given)
    inputs.require_suitable(kernel, target)
    one, positions = inputs.starts(kernel, target, position, chains)
    target, kernel = inputs.bind_target(target, plain(one)), kernel.detached(plain(one))
    exact = isinstance(position, inputs.PerChain | Extended)
    with full_precision():
        result = execute_piloted(seed, kernel, target, positions, exact, request)
    return checked(result)
