"""The one compiled loop, which serves warm-up and sampling alike."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxmc.core.arrays import Array, PyTree, namespace
from jaxmc.core.info import Fault, Info
from jaxmc.core.kernel import noise_driven
from jaxmc.core.random import Noise, draw_noise
from jaxmc.core.struct import Struct, static
from jaxmc.core.target import Point, Target
from jaxmc.core.tuner import Stage, Tuner, Window
from jaxmc.run import xla_cpu

# Random numbers are drawn for as many steps at once as give about this many.
_NOISE_BLOCK = 8192
_MAX_BLOCK_STEPS = 64


class Counts(NamedTuple):
    """Totals for each chain over all steps, kept or not."""

    gradients: Any
    divergences: Any
    truncations: Any
    nan_densities: Any
    infinite_densities: Any
    nan_gradients: Any


class Job(Struct):
    """What stays fixed during a run.

    Attributes:
        record: The function of the position to store, or `None` for the position itself.
        capacity: The most rows that one call can return.
        marked: Whether a small loop is marked to be compiled as one function; see `xla_cpu`.
    """

    seed: Array
    target: Target
    record: Callable[[PyTree], PyTree] | None
    capacity: int = static()
    marked: bool = static(False)


class Chunk(NamedTuple):
    """The outcome of some steps. `rows` holds draws and their `Info`; see `chains_first`."""

    tuner: Tuner
    states: Point
    counts: Array
    rows: tuple[PyTree, Info]


def advance(
    job: Job, tuner: Tuner, states: Point, window: Window, start: Array, stop: Array
) -> Chunk:
    """Take all chains through the steps from `start` to `stop` of a window."""
    chains, axis = len(states.log_density), chain_axis(states)
    shape = noise_driven(tuner.kernel).noise_shape(jax.tree.map(lambda x: x[0], states))
    block = max(1, min(_NOISE_BLOCK // (chains * shape.size or 1), _MAX_BLOCK_STEPS))
    to_front = functools.partial(jax.tree.map, lambda x: jnp.moveaxis(x, axis, 0))

    @jax.jit
    def block_noise(first: Array) -> Noise:
        steps = first.astype(jnp.uint32) + jnp.arange(block, dtype=jnp.uint32)[:, None]
        chain = jnp.arange(chains, dtype=jnp.uint32)
        return draw_noise(job.seed, steps, chain, shape, 2 if axis == 0 else 1)

    @jax.jit
    def move(kernel: Any, noise: Noise, states: Point) -> tuple[Point, Info]:
        one_chain = noise_driven(kernel).move
        return jax.vmap(lambda n, s: one_chain(n, job.target, s), axis, axis)(noise, states)

    @jax.jit
    def keep(states: Point) -> PyTree:
        return jax.vmap(job.record or (lambda x: x), axis, axis)(states.position)

    def run_block(first: Array, noise: Noise, chunk: Chunk) -> Chunk:
        last = jnp.minimum(first + block, stop)

        def take_step(step: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
            tuner, states, counts, _ = carry
            states, info = move(tuner.kernel, _row(noise, step - first), states)
            tuner = _after_step(tuner, info, window.stage < int(Stage.SAMPLE))
            return tuner, states, counts + _tally(info, states), info

        def take_row(carry: tuple[Array, Chunk]) -> tuple[Array, Chunk]:
            # A row that a block cuts short is written twice, and the later value stands.
            step, chunk = carry
            row = lax.div(step - window.start, window.thin)
            end = jnp.minimum(window.start + (row + 1) * window.thin, last)
            tuner, states, counts, info = lax.fori_loop(step, end, take_step, (*chunk[:3], no_info))
            rows = jax.tree.map(
                lambda rows, new: lax.dynamic_update_index_in_dim(rows, new, row, 0),
                chunk.rows,
                (keep(states), info),
            )
            return end, Chunk(tuner.after_row(row, to_front(states)), states, counts, rows)

        return lax.while_loop(lambda carry: carry[0] < last, take_row, (first, chunk))[1]

    states = jax.tree.map(lambda x: jnp.moveaxis(x, 0, axis), states)
    noise_like = jax.eval_shape(lambda: _row(block_noise(start), start))
    traced_move = move.trace(tuner.kernel, noise_like, states)
    traced_keep = keep.trace(states)
    no_info = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), traced_move.out_info[1])
    if job.marked and xla_cpu.fits_one_function(traced_move.jaxpr, traced_keep.jaxpr):
        run_block = xla_cpu.as_one_function(run_block)

    def next_block(index: Array, chunk: Chunk) -> Chunk:
        first = start + index * block
        return run_block(first, block_noise(first), chunk)

    rows = jax.tree.map(
        lambda x: jnp.zeros((job.capacity, *x.shape), x.dtype), (traced_keep.out_info, no_info)
    )
    empty = Chunk(tuner, states, jnp.zeros((len(Counts._fields), chains), jnp.int32), rows)
    chunk = lax.fori_loop(jnp.int32(0), (stop - start + block - 1) // block, next_block, empty)
    return chunk._replace(states=to_front(chunk.states))


def chain_axis(states: Point) -> int:
    """Where the loop keeps the chains: last if that gives the longer runs of adjacent numbers."""
    chains = len(states.log_density)
    import os

    if os.environ.get("AX"):
        return int(os.environ["AX"])
    return -1 if chains * chains >= sum(x.size for x in jax.tree.leaves(states.position)) else 0


def chains_first(rows: PyTree, states: Point) -> PyTree:
    """Rows as `advance` writes them, viewed as `[chain, row, ...]`."""
    source = chain_axis(states) or 1
    return jax.tree.map(lambda x: namespace(x).moveaxis(x, source, 0), rows)


def _row(tree: PyTree, index: Array) -> PyTree:
    return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, index, keepdims=False), tree)


def _after_step(tuner: Tuner, info: Info, tuning: Array) -> Tuner:
    """`tuner.after_step`, during warm-up only. Its large arrays stay out of the branch."""
    leaves, treedef = jax.tree.flatten(tuner)
    small = [i for i, leaf in enumerate(leaves) if jnp.size(leaf) <= 4]

    def updated() -> list[Array]:
        new = jax.tree.leaves(tuner.after_step(info))
        return [new[i] for i in small]

    chosen = lax.cond(tuning, updated, lambda: [leaves[i] for i in small])
    for i, leaf in zip(small, chosen, strict=True):
        leaves[i] = leaf
    return treedef.unflatten(leaves)


def _tally(info: Info, states: Point) -> Array:
    faults = 0 if info.faults is None else info.faults
    counts = Counts(
        gradients=info.num_gradients,
        divergences=info.diverging,
        truncations=info.truncated,
        nan_densities=(faults & int(Fault.NAN_DENSITY)) > 0,
        infinite_densities=(faults & int(Fault.INFINITE_DENSITY)) > 0,
        nan_gradients=(faults & int(Fault.NAN_GRADIENT)) > 0,
    )
    zero = jnp.zeros(len(states.log_density), jnp.int32)
    return jnp.stack([zero if x is None else zero + jnp.asarray(x, jnp.int32) for x in counts])
