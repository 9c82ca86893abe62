"""The loop in which each chain keeps its own count of steps, so that none waits for the slowest.

A round opens a step in each chain that needs one, ticks all chains a few times, and stores the
steps that have finished. In warm-up the chains of one run still wait for each other, because they
tune together. The draws are those of `advance`, up to rounding.
"""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxmc.core.arrays import Array, PyTree, select, traced_once
from jaxmc.core.info import Info
from jaxmc.core.lockstep import any_chain, repeat
from jaxmc.core.random import Noise
from jaxmc.core.target import Point
from jaxmc.core.ticking import Pace, Walk
from jaxmc.core.tuner import Stage, Tuner, Window
from jaxmc.run.advance import Chunk, after_step, as_loop, blank_counts, tally, zeros
from jaxmc.run.batch import Batch, Job

# At `Pace.FLAT` the loop's condition is read once in this many rounds.
_ROUNDS_PER_BLOCK = 16


class _Chain(NamedTuple):
    step: Array
    is_open: Array
    state: Point
    walk: Walk


def advance_freely(
    job: Job, tuner: Tuner, states: Point, window: Window, start: Array, stop: Array
) -> Chunk:
    """Take all chains through the steps from `start` to `stop` of a window, at `job.pace`."""
    batch, is_flat = Batch(job, tuner.kernel, states), job.pace is Pace.FLAT
    tuning = window.stage < int(Stage.SAMPLE)

    def opened(kernel: Any, noise: Noise, state: Point) -> Walk:
        return kernel.ticker(job.target, state, job.pace).open(noise, state)

    def ticked(kernel: Any, noise: Noise, chain: _Chain) -> tuple[Walk, Point, Info]:
        ticker = kernel.ticker(job.target, chain.state, job.pace)
        walk = select(chain.is_open, chain.walk, ticker.open(noise, chain.state))
        tick = traced_once(lambda _, walk: ticker.tick(noise, walk))
        if is_flat:
            walk = lax.fori_loop(0, job.ticks, tick, walk, unroll=True)
        else:
            walk = repeat(job.ticks, tick, walk)
        return walk, *ticker.close(walk)

    def take_round(carry: tuple[_Chain, Chunk]) -> tuple[_Chain, Chunk]:
        chains, (tuner, _, counts, rows) = carry
        walks, states, info = batch.each(ticked, tuner.kernel, batch.noise_at(chains.step), chains)
        finished = ~walks.going & (chains.step < stop)
        ready = finished & (batch.pooled(finished, tuning).all() | ~tuning)
        states = batch.where(ready, states, chains.state)
        row = lax.div(jnp.minimum(chains.step, stop - 1) - window.start, window.thin)
        new = _packed(batch.outward((batch.keep(states), info)))
        at = (jnp.where(ready, row, job.capacity), jnp.arange(batch.chains))
        rows = [
            x.at[at].set(y, mode="drop", unique_indices=True)
            for x, y in zip(rows, new, strict=True)
        ]
        tuner = after_step(
            tuner,
            batch.pooled(batch.outward(info), tuning),
            tuning & ready.all(),
            may_branch=not is_flat,
        )
        tuner = tuner.after_row(row[0], job.target, batch.pooled(batch.outward(states), tuning))
        counts += jnp.where(ready, tally(info, batch.chains), 0)
        return _Chain(chains.step + ready, ~ready, states, walks), Chunk(tuner, None, counts, rows)

    def take_block(carry: tuple[_Chain, Chunk]) -> tuple[_Chain, Chunk]:
        if not is_flat:
            return take_round(carry)
        return lax.fori_loop(0, _ROUNDS_PER_BLOCK, lambda _, carry: take_round(carry), carry)

    def run(tuner: Tuner, states: Point) -> Chunk:
        tuner, states = tuner.entering(window), batch.inward(states)
        steps = jnp.full(batch.chains, start)
        walks = jax.eval_shape(
            lambda: batch.each(opened, tuner.kernel, batch.noise_at(steps), states)
        )
        row = jax.eval_shape(batch.outward, batch.row)
        rows = zeros(jax.eval_shape(_packed, row), job.capacity)
        chains, chunk = lax.while_loop(
            lambda carry: any_chain((carry[0].step < stop).any()),
            take_block,
            (
                _Chain(steps, jnp.zeros(batch.chains, bool), states, zeros(walks)),
                Chunk(tuner, None, blank_counts(batch.chains), rows),
            ),
        )
        rows = jax.vmap(batch.inward)(_unpacked(chunk.rows, row))
        return chunk._replace(states=batch.outward(chains.state), rows=rows)

    return as_loop(run, job, batch)(tuner, states)


def _by_dtype(leaves: list[Any]) -> list[list[int]]:
    def name(index: int) -> str:
        return str(leaves[index].dtype)

    groups = itertools.groupby(sorted(range(len(leaves)), key=name), name)
    return [list(indices) for _, indices in groups]


def _packed(row: PyTree) -> list[Array]:
    """Leaves `[chain, ...]` as one `[chain, entry]` for each dtype, since a scatter is costly."""
    leaves = [x.reshape(len(x), x.size // len(x)) for x in jax.tree.leaves(row)]
    return [jnp.concatenate([leaves[i] for i in group], 1) for group in _by_dtype(leaves)]


def _unpacked(rows: list[Array], like: PyTree) -> PyTree:
    """The inverse of `_packed`, for each of some rows."""
    shapes, treedef = jax.tree.flatten(like)
    leaves = {}
    for x, group in zip(rows, _by_dtype(shapes), strict=True):
        ends = list(itertools.accumulate(shapes[i].size // x.shape[1] for i in group))
        for i, part in zip(group, jnp.split(x, ends[:-1], 2), strict=True):
            leaves[i] = part.reshape(len(x), *shapes[i].shape)
    return jax.tree.unflatten(treedef, [leaves[i] for i in range(len(shapes))])
