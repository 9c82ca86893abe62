"""One chain's kernel, applied to all chains."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxmc.core.arrays import Array, PyTree, namespace, select, take, traced_once
from jaxmc.core.chains_last import suits_last_axis, vmap_last
from jaxmc.core.devices import CHAINS, all_shares, own_share
from jaxmc.core.info import Info
from jaxmc.core.kernel import Kernel, noise_driven
from jaxmc.core.layered import Ensemble, Layered, start_of
from jaxmc.core.random import Noise, draw_noise
from jaxmc.core.struct import Struct, static
from jaxmc.core.target import Point, Target
from jaxmc.core.ticking import Pace
from jaxmc.run import xla_cpu
from jaxmc.run.known import recorded

# Random numbers are drawn for as many steps at once as give about this many.
_NOISE_BLOCK = 8192
_MAX_BLOCK_STEPS = 64


class Job(Struct):
    """What stays fixed during a run.

    Attributes:
        record: The function of the position to store, or `None` for the position itself.
        capacity: The most rows that one call of the loop can return.
        may_mark: Whether a small loop may be marked to compile as one function; see `xla_cpu`.
        pace: Whether chains wait for each other at every step.
        ticks: If not, how many ticks they take between the times when a step can begin.
        unrolled: If more than one, how many steps are written out in a turn of the loop.
        tile: On a CPU, about how many chains take a step at once.
        may_be_mapped: Whether a user's `vmap` may yet make many runs of it.
        backend: The `Backend` that takes the steps; `None` is XLA.
        mesh: The devices that the chains are spread over, if several.
        all_chains: On one of those devices, the number of chains on all.
    """

    seed: Array
    target: Target
    record: Callable[[PyTree], PyTree] | None
    capacity: int = static()
    may_mark: bool = static(default=False)
    pace: Pace = static(default=Pace.TOGETHER)
    ticks: int = static(default=1)
    unrolled: int = static(default=1)
    tile: int = static(default=64)
    may_be_mapped: bool = static(default=False)
    backend: Any = None
    mesh: Any = static(default=None)
    all_chains: int | None = static(default=None)


class Kept(NamedTuple):
    """What is stored of a state. For a population, both have an axis of members."""

    draws: PyTree
    log_weights: Any


class Batch:
    """The traced parts of a job's loop. They keep the chains on `axis`, the first or the last.

    Attributes:
        block: The number of steps that `noise` serves.
        row: The shapes of one draw of all chains, and of its `Info`.
        is_small: Whether the loop gains from being compiled as one function.
    """

    def __init__(self, job: Job, kernel: Kernel, states: Point) -> None:
        self._job, self.chains, self.axis = job, len(states.log_density), chain_axis(states)
        one = take(states, 0)
        self._shape = noise_driven(kernel).noise_shape(job.target, start_of(one))
        chains = job.all_chains or self.chains
        if chains * self._shape.size > 2**32:  # the generator's counter would wrap
            raise ValueError(
                f"A step of {chains} chains needs {chains * self._shape.size:,} random "
                "numbers, and the limit is 2**32. Run fewer chains."
            )
        fitting = min(_NOISE_BLOCK // (self.chains * self._shape.size or 1), _MAX_BLOCK_STEPS)
        self.block = job.unrolled if job.unrolled > 1 else max(fitting, 1)
        # Under jit, each is traced once although the shapes are needed before the loop is built.
        self.noise, self.move, self.keep = (
            traced_once(part) for part in (self._noise, self._move, self._keep)
        )

        states = self.inward(states)
        noise = jax.eval_shape(lambda: take(self.noise(jnp.int32(0)), 0))
        move, keep = self.move.trace(kernel, noise, states), self.keep.trace(states)
        self.row = (keep.out_info, move.out_info[1])
        self.is_small = xla_cpu.fits_one_function(move.jaxpr, keep.jaxpr)

    def inward(self, tree: PyTree) -> PyTree:
        """From chains on the first axis to chains on `axis`."""
        return jax.tree.map(lambda x: jnp.moveaxis(x, 0, self.axis), tree)

    def outward(self, tree: PyTree) -> PyTree:
        """The inverse of `inward`."""
        return jax.tree.map(lambda x: jnp.moveaxis(x, self.axis, 0), tree)

    def each(self, function: Callable[..., Any], shared: PyTree, *batched: PyTree) -> PyTree:
        """`function(shared, *one)` for each chain."""
        if self.chains == 1 and jax.default_backend() != "cpu":
            # XLA drops an axis of one from some operations only, and then cannot fuse them.
            return jax.tree.map(
                lambda x: jnp.expand_dims(x, 0), function(shared, *take(batched, 0))
            )
        if self.axis == 0:
            return jax.vmap(function, (None, *[0] * len(batched)))(shared, *batched)
        return vmap_last(function, shared, *batched, most=self._job.tile)

    def where(self, flags: Array, on_true: PyTree, on_false: PyTree) -> PyTree:
        """`select` for each chain."""
        return (jax.vmap(select) if self.axis == 0 else select)(flags, on_true, on_false)

    def noise_at(self, steps: Array) -> Noise:
        """The noise of one step, with each chain at its own."""
        chains = self._numbers()
        return draw_noise(
            self._job.seed, steps.astype(jnp.uint32), chains, self._shape, 1 + self.axis
        )

    def pooled(self, tree: PyTree, tuning: Array) -> PyTree:
        """From `[chain, ...]` on this device to the same on all, or zeros unless `tuning`."""
        if (chains := self._job.all_chains) is None:
            return tree
        blank = jax.tree.map(lambda x: jnp.zeros((chains, *x.shape[1:]), x.dtype), tree)
        return lax.cond(tuning, lambda: all_shares(tree, CHAINS, chains), lambda: blank)

    def _numbers(self) -> Array:
        if self._job.all_chains is None:
            return jnp.arange(self.chains, dtype=jnp.uint32)
        return own_share(jnp.arange(self._job.all_chains, dtype=jnp.uint32), CHAINS)

    def _noise(self, first: Array) -> Noise:
        steps = first.astype(jnp.uint32) + jnp.arange(self.block, dtype=jnp.uint32)[:, None]
        chains = self._numbers()
        return draw_noise(self._job.seed, steps, chains, self._shape, 2 if self.axis == 0 else 1)

    def _move(self, kernel: Kernel, noise: Noise, states: Point) -> tuple[Point, Info]:
        def one_chain(kernel: Any, noise: Noise, state: Point) -> tuple[Point, Info]:
            return noise_driven(kernel).move(noise, self._job.target, state)

        return self.each(one_chain, kernel, noise, states)

    def _keep(self, states: Point) -> Kept:
        return jax.vmap(functools.partial(kept_of, self._job), self.axis, self.axis)(states)


def kept_of(job: Job, state: Any) -> Kept:
    """What is stored of one chain's state."""
    record = functools.partial(recorded, job.record or (lambda x: x))
    if not isinstance(state, Layered):
        return Kept(record(state), None)
    if isinstance(state, Ensemble) and state.is_pooled:
        return Kept(jax.vmap(record)(state.members), state.log_weight)
    return Kept(record(state.shown), state.log_weight)


def chains_first(rows: PyTree, states: Point) -> PyTree:
    """Stacked rows of a `Batch` of these states, viewed as `[chain, row, ...]`."""
    source = chain_axis(states) or 1
    return jax.tree.map(lambda x: namespace(x).moveaxis(x, source, 0), rows)


def chain_axis(states: Point) -> int:
    """Where a `Batch` of these states keeps the chains."""
    chains = len(states.log_density)
    if not suits_last_axis(chains=chains):
        return 0
    # Other states may have to build their position, which can be huge.
    positions = states.position if type(states) is Point else jax.eval_shape(start_of, states)
    size = sum(x.size for x in jax.tree.leaves(positions)) // chains
    return -1 if suits_last_axis(size=size) else 0
