"""Choosing whether chains wait for each other, from shapes alone so that runs repeat exactly."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap, sequential_vmap

from jaxmc.core.arrays import shapes_of_one
from jaxmc.core.kernel import Kernel, noise_driven
from jaxmc.core.layered import start_of
from jaxmc.core.program import Program, equations, has_users_code, trace
from jaxmc.core.random import Noise
from jaxmc.core.target import Point, Target
from jaxmc.core.ticking import Pace
from jaxmc.core.tuner import Tuner
from jaxmc.run.advance import Chunk
from jaxmc.run.batch import Job
from jaxmc.run.work import density_work, work

# A NUTS trajectory of 2**n - 1 points then idles for one tick, and its joins stay aligned.
_TICKS = 4
# What a free tick adds to a density call, in operations on numbers: for each coordinate, and once.
_PER_COORDINATE, _PER_TICK = 30, 1000
_FEW_CHAINS = 8
# Under `vmap`, fewer chains of a cheap density lose less by waiting than free ticks would cost.
_FEW_MAPPED = 32
# For a density of this many operations, XLA shares a wide batch among the cores.
_COSTLY, _WIDE_TILE = 4000, 1024
# A block of steps on a GPU: its most steps, its operations, and the numbers in its states.
_BLOCK_STEPS, _BLOCK_OPERATIONS, _BLOCK_NUMBERS = 8, 1200, 2**24


def paced(job: Job, tuner: Tuner, states: Point) -> Job:
    """The job with the pace and the tile that suit its chains."""
    if not isinstance(states, Point) or (job.backend and job.backend.name != "xla"):
        return job
    job = job.replace(pace=Pace.TOGETHER, ticks=1, unrolled=1)
    density, record = density_work(job.target, states), work(job.record, states)
    if density > _COSTLY:
        job = job.replace(tile=_WIDE_TILE)
    if record > density + _PER_TICK:  # a free loop records at every round, kept or not
        return job
    chains = len(states.log_density)
    if not is_cpu():
        if _can_tick(job, tuner, states):
            return job.replace(pace=Pace.FLAT, ticks=_TICKS)
        return job.replace(unrolled=_steps_per_block(job, tuner, states))
    if states.coordinates is None or chains == 1:
        return job
    overhead = _PER_TICK + _PER_COORDINATE * states.coordinates.shape[-1] + record
    ticks = 1 if density > 50 * overhead else _TICKS
    pays = ticks == 1 or (chains >= _FEW_CHAINS and density > 3 * overhead)
    return (
        job.replace(pace=Pace.FREE, ticks=ticks) if pays and _can_tick(job, tuner, states) else job
    )


def unhindered(loop: Callable[..., Chunk], job: Job, tuner: Tuner, *args: Any) -> Chunk:
    """`loop(job, tuner, *args)`, such that under a user's `vmap` no run waits at each step.

    Whether there is a `vmap` shows only later, in a batching rule, which then swaps in the free
    loop. Both loops are passed to it as `Program`s, since a rule may close over no traced value.
    """
    if job.pace is not Pace.TOGETHER or not _can_tick(job, tuner, args[0]):
        return loop(job, tuner, *args)
    leaves, treedef = jax.tree.flatten((job, tuner, *args))
    together = trace(loop, job, tuner, *args)
    if _runs_best_alone(job):
        return sequential_vmap(Program.__call__)(together, leaves)

    def trace_free(leaves: list[Any]) -> Program:
        job, *rest = jax.tree.unflatten(treedef, leaves)
        return trace(loop, job.replace(pace=Pace.FREE, ticks=_TICKS), *rest)

    def run_free(_: Program, free: Program | None, leaves: list[Any]) -> Chunk:
        return (free or trace_free(leaves))(leaves)

    def run_together(together: Program, _: Program | None, leaves: list[Any]) -> Chunk:
        return together(leaves)

    chains, is_cheap = len(args[0].log_density), is_cpu() and job.tile != _WIDE_TILE

    def batched(size: int, flags: list[Any], *parts: Any) -> Any:
        run = run_together if is_cheap and size * chains < _FEW_MAPPED else run_free
        axes = [0 if flag else None for flag in jax.tree.leaves(flags)]
        arrays, structure = jax.tree.flatten(parts)
        chunk = jax.vmap(lambda x: run(*jax.tree.unflatten(structure, x)), [axes])(arrays)
        return chunk, jax.tree.map(lambda _: True, chunk)

    either = custom_vmap(run_together)
    either.def_vmap(batched)
    # Tracing is put off until it is needed, unless users' code may close over traced values.
    free = trace_free(leaves) if has_users_code((job, tuner, args)) else None
    return either(together, free, leaves)


def is_cpu() -> bool:
    """Whether loop conditions are cheap. An accelerator sends each to its host."""
    return jax.default_backend() == "cpu"


def _runs_best_alone(job: Job) -> bool:
    """From JAX 0.12 a small loop compiles as one function, which beats a batch of such loops."""
    return is_cpu() and jax.__version_info__ >= (0, 12) and job.mesh is None


def _steps_per_block(job: Job, tuner: Tuner, states: Point) -> int:
    """As many as compile quickly. A step that loops asks the host anyway, and gains nothing."""
    program = jax.make_jaxpr(_one_step)(tuner.kernel, job.target, shapes_of_one(states))
    names = [equation.primitive.name for equation in equations(program.jaxpr)]
    numbers = sum(x.size for x in jax.tree.leaves(states))
    fitting = min(_BLOCK_STEPS, _BLOCK_OPERATIONS // len(names), _BLOCK_NUMBERS // numbers)
    return 1 if {"while", "scan"} & set(names) else max(fitting, 1)


def _one_step(kernel: Kernel, target: Target, state: Point) -> Any:
    kernel = noise_driven(kernel)
    shape = kernel.noise_shape(target, start_of(state))
    normal, uniform = (jnp.zeros(count, shape.dtype) for count in shape[:2])
    return kernel.move(Noise(normal, uniform, jnp.zeros(shape.words, jnp.uint32)), target, state)


def _can_tick(job: Job, tuner: Tuner, states: Point) -> bool:
    found: list[Any] = []
    if isinstance(states, Point):
        one = shapes_of_one(states)
        jax.eval_shape(
            lambda kernel, *args: found.append(kernel.ticker(*args, Pace.FREE) is not None),
            *(tuner.kernel, job.target, one),
        )
    return any(found)
