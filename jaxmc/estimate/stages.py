"""The stages of sequential Monte Carlo. The particles are the chains of the one runner."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.nn import logsumexp

from jaxmc.core.arrays import Array, PyTree, is_traced, select, take, traced_once
from jaxmc.core.layered import copies
from jaxmc.core.lockstep import any_chain
from jaxmc.core.path import Path
from jaxmc.core.program import compiled
from jaxmc.core.random import NoiseShape, draw_noise
from jaxmc.core.tuner import Stage, Tuner, Window
from jaxmc.estimate.particles import next_beta, systematic
from jaxmc.run import xla_cpu
from jaxmc.run.advance import Counts, advance
from jaxmc.run.batch import Job, chains_first
from jaxmc.tuning.starts import FIRST_STEP

_MAX_STAGES = 1000


class Particles(NamedTuple):
    """All independent runs, one after another on the first axis of `states`."""

    beta: Array
    stages: Array
    log_evidence: Array
    gradients: Array
    tuner: Tuner
    states: Any


def begin(seed: Array, ladder: Any, path: Path, one: PyTree, blank: Array) -> Particles:
    """Particles at `beta = 0`. Without a reference they are alike, until the first moves."""
    kernel, positions = ladder.kernel, copies(one, blank.size)
    if path.reference is not None:
        shape = path.reference.noise_shape(path.target, one)
        rows = jnp.arange(blank.size, dtype=jnp.uint32)
        noise = draw_noise(~seed, jnp.uint32(0), rows, shape, 1)
        positions = jax.vmap(lambda x: path.reference.sample(x, path.target, one))(noise)
    states = jax.vmap(lambda x: kernel.init(path.at(0.0), x))(positions)
    tuner = kernel.tuner().as_part(same_structure=True).begin(seed, path.at(0.0), states, True)[0]
    zero = jnp.zeros((), states.log_density.dtype)
    base = jnp.full(len(blank), zero + ladder.log_mass_at_zero(path.target, one))
    gradients = jnp.full(len(blank), blank.shape[1] * (states.gradient is not None), jnp.int32)
    return Particles(zero, jnp.int32(0), base, gradients, tuner, states)


def cool(seed: Array, path: Any, swarm: Particles, steps: Any, ess_share: Any) -> tuple[Any, ...]:
    """Run stages until the target is reached, and return what the last one does."""
    job = Job(seed, path, None, 1)
    if not is_traced(job, swarm, ess_share):
        job = job.replace(may_mark=xla_cpu.needs_marking())
        stage = compiled(_stage, job, swarm, steps, ess_share, options=xla_cpu.loop_options)
        while (last := stage(job, swarm, steps, ess_share))[0].beta.item() < 1:
            swarm = last[0]
        return last
    stage = traced_once(lambda swarm: _stage(job, swarm, steps, ess_share))
    blank = jax.tree.map(jnp.zeros_like, stage.eval_shape(swarm)[1:])

    def take_stage(carry: tuple[Array, Any]) -> tuple[Array, Any]:
        """Under `vmap` the runs share the count of stages, so no loop within one is masked."""
        number, last = carry
        return number + 1, select(last[0].beta < 1, stage(last[0]._replace(stages=number)), last)

    first = (jnp.int32(0), (swarm, *blank))
    return lax.while_loop(lambda carry: any_chain(carry[1][0].beta < 1), take_stage, first)[1]


def _stage(job: Job, swarm: Particles, steps: Array, ess_share: Any) -> tuple[Particles, Any, Any]:
    """Cool, resample and move. Also returns the moves' counts, and their last `Info`."""
    path: Any = job.target
    chains, number = len(swarm.log_evidence), swarm.stages
    slopes = jax.vmap(path.slope)(swarm.states).reshape(chains, -1)
    beta = jnp.where(number < _MAX_STAGES, next_beta(swarm.beta, slopes, ess_share), 1)
    if path.reference is None:
        beta = jnp.where(number == 0, 0, beta)
    log_weights = jnp.where(beta > swarm.beta, (beta - swarm.beta) * slopes, 0)
    shape, runs = NoiseShape(uniforms=1, dtype=slopes.dtype), jnp.arange(chains, dtype=jnp.uint32)
    noise = draw_noise(
        ~job.seed, jnp.uint32(FIRST_STEP) + number.astype(jnp.uint32), runs, shape, 1
    )
    parents = jax.vmap(systematic)(noise.uniform[:, 0], log_weights)
    parents = (parents + slopes.shape[1] * jnp.arange(chains)[:, None]).ravel()
    states = take(swarm.states, parents)

    rows, start = swarm.tuner.rows, number * steps
    stage = jnp.where(number == 0, int(Stage.ROUGH), int(Stage.FIT))
    window = Window(start, start + steps, (steps + rows - 1) // rows, stage)
    job = job.replace(target=path.at(beta), record=lambda _: (), capacity=rows)
    states = jax.vmap(functools.partial(path.moved, beta))(states)
    chunk = advance(job, swarm.tuner, states, window, window.start, window.stop)
    counts = chunk.counts.reshape(len(chunk.counts), chains, -1).sum(2, dtype=jnp.int32)
    info = jax.tree.map(lambda x: x[:, window.rows - 1], chains_first(chunk.rows[1], states))
    swarm = Particles(
        beta=beta,
        stages=number + 1,
        log_evidence=swarm.log_evidence + logsumexp(log_weights, 1) - math.log(slopes.shape[1]),
        gradients=swarm.gradients + Counts(*counts).gradients,
        tuner=chunk.tuner.after_window(job.target, chunk.states, window),
        states=chunk.states,
    )
    return swarm, counts, info
