"""The runner's loop, with the steps taken by threads."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxmc.core.arrays import Array, PyTree, traced_once
from jaxmc.core.kernel import Kernel
from jaxmc.core.target import Point
from jaxmc.core.tuner import Stage, Tuner, Window
from jaxmc.run.advance import Chunk, after_step, zeros
from jaxmc.run.batch import Job, chain_axis
from jaxmc.run.fused.chain import Output, Span, build
from jaxmc.run.fused.launch import launch


def advance(
    job: Job, tuner: Tuner, states: Point, window: Window, start: Array, stop: Array
) -> Chunk:
    """What `jaxmc.run.advance.advance` does, with the same noise and the same tuning.

    Sampling takes one launch. A tuner pools all chains after each step of warm-up, so then a step
    is a launch. Rows past the window's last, and all rows in warm-up, hold anything.
    """
    tuner, whole = tuner.entering(window), Span(window.start, window.thin, start, stop)
    whole = Span(*(jnp.asarray(x, jnp.int32) for x in whole))
    row_outputs: Any = None

    @traced_once
    def take(kernel: Kernel, states: Point, span: Span) -> Any:
        """The rows stay as stored, or each step of warm-up would convert all of them."""
        nonlocal row_outputs
        program, outputs = build(job, kernel, states, span)
        arrays, row_outputs = launch(program), outputs[2]

        def fetch(x: Output) -> Array:
            flat = jnp.zeros(0, x.dtype) if x.number is None else arrays[x.number]
            return flat.reshape(x.shape)

        states, counts, rows = jax.tree.map(fetch, outputs)
        return _typed(states, outputs[0]), counts, rows

    def take_part(carry: tuple[Array, Chunk]) -> tuple[Array, Chunk]:
        (step, chunk), tuning = carry, window.stage < int(Stage.SAMPLE)
        span = whole._replace(
            origin=jnp.where(tuning, step, whole.origin),
            start=step,
            stop=jnp.where(tuning, step + 1, whole.stop),
        )
        states, counts, rows = take(chunk.tuner.kernel, chunk.states, span)
        info = jax.tree.map(lambda x: jnp.moveaxis(x[0], chain_axis(states), 0), rows[1])
        tuner = after_step(chunk.tuner, _typed(info, row_outputs[1]), tuning, may_branch=False)
        row = lax.div(span.stop - 1 - whole.origin, whole.thin)
        tuner = tuner.after_row(row, job.target, states)
        return span.stop, Chunk(tuner, states, chunk.counts + counts, rows)

    if not tuner.watches_steps:
        chunk = Chunk(tuner, *take(tuner.kernel, states, whole))
    else:
        chunk = Chunk(tuner, states, *zeros(take.eval_shape(tuner.kernel, states, whole)[1:]))
        chunk = lax.while_loop(lambda c: c[0] < whole.stop, take_part, (whole.start, chunk))[1]
    return chunk._replace(rows=_typed(chunk.rows, row_outputs))


def _typed(arrays: PyTree, outputs: PyTree) -> PyTree:
    return jax.tree.map(lambda x, output: x.astype(output.dtype), arrays, outputs)
