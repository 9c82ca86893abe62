"""The loop that a GPU takes when steps are small and of one length: a block of them, written out.

A GPU spends about two microseconds on each launch, and more on each condition that its host must
read. In a block, the steps share the launches that draw noise, count and store, and one condition.
"""

from operator import itemgetter

import jax
import jax.numpy as jnp
from jax import lax

from jaxmc.core.arrays import Array, select
from jaxmc.core.target import Point
from jaxmc.core.tuner import Stage, Tuner, Window
from jaxmc.run.advance import Chunk, advance, blank_counts, tally, zeros
from jaxmc.run.batch import Batch, Job


def advance_unrolled(
    job: Job, tuner: Tuner, states: Point, window: Window, start: Array, stop: Array
) -> Chunk:
    """What `advance` does. A tuner learns from every step, so warm-up is left to that."""
    args = (job, tuner, states, window, start, stop)
    if not tuner.watches_steps:
        return _in_blocks(*args)
    return lax.cond(
        window.stage < int(Stage.SAMPLE), lambda: advance(*args), lambda: _in_blocks(*args)
    )


def _in_blocks(
    job: Job, tuner: Tuner, states: Point, window: Window, start: Array, stop: Array
) -> Chunk:
    batch, tuner = Batch(job, tuner.kernel, states), tuner.entering(window)

    def take_block(carry: tuple[Array, Chunk]) -> tuple[Array, Chunk]:
        first, (_, states, counts, rows) = carry
        noise, steps = batch.noise(first), first + jnp.arange(batch.block, dtype=jnp.int32)
        # Without the barrier, each step's flag is a launch of its own.
        is_due, seen = lax.optimization_barrier((start <= steps) & (steps < stop)), []
        for i in range(batch.block):
            moved, info = batch.move(tuner.kernel, jax.tree.map(itemgetter(i), noise), states)
            states = select(is_due[i], moved, states)
            seen.append((batch.keep(states), info))
        new = jax.tree.map(lambda *x: jnp.stack(x), *seen)
        tallies = jax.vmap(lambda info: tally(info, batch.chains))(new[1])
        counts += jnp.where(is_due[:, None, None], tallies, 0).sum(0, dtype=counts.dtype)
        row, within = jnp.divmod(steps - window.start, window.thin)
        ends_row = is_due & ((within == window.thin - 1) | (steps == stop - 1))
        at = jnp.where(ends_row, row, job.capacity)
        rows = jax.tree.map(lambda x, y: x.at[at].set(y, mode="drop"), rows, new)
        return first + batch.block, Chunk(tuner, states, counts, rows)

    # A step's place in its block decides how it is rounded, so it must not depend on `start`.
    first = start - lax.rem(start, jnp.int32(batch.block))
    rows = zeros(batch.row, job.capacity)
    empty = Chunk(tuner, batch.inward(states), blank_counts(batch.chains), rows)
    chunk = lax.while_loop(lambda carry: carry[0] < stop, take_block, (first, empty))[1]
    return chunk._replace(states=batch.outward(chunk.states))
