"""The one compiled loop, which serves warm-up and sampling alike."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxmc.core.arrays import Array, PyTree, traced_once
from jaxmc.core.info import Fault, Info
from jaxmc.core.random import Noise
from jaxmc.core.target import Point
from jaxmc.core.tuner import Stage, Tuner, Window
from jaxmc.run import xla_cpu
from jaxmc.run.batch import Batch, Job


class Counts(NamedTuple):
    """Totals for each chain over all steps, kept or not."""

    gradients: Any
    divergences: Any
    truncations: Any
    nan_densities: Any
    infinite_densities: Any
    nan_gradients: Any
    bad_draws: Any
    capped_loops: Any
    nan_bins: Any


class Chunk(NamedTuple):
    """The outcome of some steps. `rows` holds `Kept` draws and their `Info`; see `chains_first`."""

    tuner: Tuner
    states: Point
    counts: Array
    rows: tuple[PyTree, Info]


def advance(
    job: Job, tuner: Tuner, states: Point, window: Window, start: Array, stop: Array
) -> Chunk:
    """Take all chains through the steps from `start` to `stop` of a window."""
    batch = Batch(job, tuner.kernel, states)

    def take_row(noise: Noise, first: Array, step: Array, chunk: Chunk) -> tuple[Array, Chunk]:
        """Step to the end of the row or of the noise. A row cut short is written again later."""

        def take_step(step: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
            tuner, states, counts, _ = carry
            mine = jax.tree.map(
                lambda x: lax.dynamic_index_in_dim(x, step - first, 0, False), noise
            )
            states, info = batch.move(tuner.kernel, mine, states)
            tuner = _after_step(tuner, info, window.stage < int(Stage.SAMPLE))
            return tuner, states, counts + _tally(info, batch.chains), info

        row = lax.div(step - window.start, window.thin)
        end = jnp.minimum(window.start + (row + 1) * window.thin, last_of_block(first))
        carry = (*chunk[:3], _zeros(batch.row[1]))
        tuner, states, counts, info = lax.fori_loop(step, end, take_step, carry)
        rows = jax.tree.map(
            lambda rows, new: lax.dynamic_update_index_in_dim(rows, new, row, 0),
            chunk.rows,
            (batch.keep(states), info),
        )
        tuner = tuner.after_row(row, job.target, batch.outward(states))
        return end, Chunk(tuner, states, counts, rows)

    def last_of_block(first: Array) -> Array:
        return jnp.minimum(first + batch.block, stop)

    def take_block(carry: tuple[Array, Chunk]) -> tuple[Array, Chunk]:
        first = carry[0]
        noise = batch.noise(first)
        return lax.while_loop(
            lambda carry: carry[0] < last_of_block(first),
            lambda carry: take_row(noise, first, *carry),
            carry,
        )

    def run(tuner: Tuner, states: Point) -> Chunk:
        counts = jnp.zeros((len(Counts._fields), batch.chains), jnp.int32)
        empty = Chunk(
            tuner.entering(window), batch.inward(states), counts, _zeros(batch.row, job.capacity)
        )
        chunk = lax.while_loop(lambda carry: carry[0] < stop, take_block, (start, empty))[1]
        return chunk._replace(states=batch.outward(chunk.states))

    return (xla_cpu.as_one_function(run) if job.may_mark and batch.is_small else run)(tuner, states)


def _zeros(shapes: PyTree, *leading: int) -> PyTree:
    return jax.tree.map(lambda x: jnp.zeros((*leading, *x.shape), x.dtype), shapes)


def _after_step(tuner: Tuner, info: Info, tuning: Array) -> Tuner:
    """`tuner.after_step`, during warm-up only. What it leaves alone stays out of the branch."""
    leaves, treedef = jax.tree.flatten(tuner)

    @traced_once
    def changes() -> dict[int, Array]:
        new = jax.tree.leaves(tuner.after_step(info))
        return {i: leaf for i, leaf in enumerate(new) if leaf is not leaves[i]}

    chosen = lax.cond(tuning, changes, lambda: {i: leaves[i] for i in changes.eval_shape()})
    return jax.tree.unflatten(treedef, [chosen.get(i, leaf) for i, leaf in enumerate(leaves)])


def _tally(info: Info, chains: int) -> Array:
    faults = 0 if info.faults is None else info.faults
    counts = Counts(
        gradients=info.num_gradients,
        divergences=info.diverging,
        truncations=info.truncated,
        nan_densities=(faults & int(Fault.NAN_DENSITY)) > 0,
        infinite_densities=(faults & int(Fault.INFINITE_DENSITY)) > 0,
        nan_gradients=(faults & int(Fault.NAN_GRADIENT)) > 0,
        bad_draws=(faults & int(Fault.BAD_DRAW)) > 0,
        capped_loops=(faults & int(Fault.LOOP_CAP)) > 0,
        nan_bins=(faults & int(Fault.NAN_BIN)) > 0,
    )
    zero = jnp.zeros(chains, jnp.int32)
    return jnp.stack([zero if x is None else zero + jnp.asarray(x, jnp.int32) for x in counts])
