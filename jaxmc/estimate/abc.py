"""Approximate Bayesian computation by rejection."""

import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmc.core.arrays import (
    AnyArray,
    Array,
    PyTree,
    blank_unless,
    full_precision,
    is_traced,
    namespace,
)
from jaxmc.core.checks import count, require_functions
from jaxmc.core.errors import SamplingWarning
from jaxmc.core.keyed import with_flat_bits
from jaxmc.core.position import precision
from jaxmc.core.program import Program, call, equations, trace
from jaxmc.core.random import as_key
from jaxmc.core.target import Target
from jaxmc.direct.checks import verify
from jaxmc.direct.inversion import Sample
from jaxmc.kernels.intractable.abc import WHY_NO_DERIVATIVE, Comparison
from jaxmc.run import inputs
from jaxmc.run.derivatives import refused

# The entries of a batch's largest array: on a CPU, about what its cache holds.
_CPU_ENTRIES, _ACCELERATOR_ENTRIES = 2**17, 2**24
_USEFUL_BATCH = 256
# The host gets control about this often, for Ctrl-C.
_CHUNK_SECONDS = 0.2


class ABCSample(Sample):
    """The draws of `abc_rejection`, in the order in which they were found.

    If the simulations ran out, an untraced call returns fewer. A traced one fills the rest with
    NaN, or the lowest integer, and `mask` is false there.

    Attributes:
        distances: Each draw's distance. Those under any smaller epsilon are a sample for it.
        mask: Which rows are draws.
        simulations: How many were made.
        acceptance_rate: The share of them that fell within epsilon.
    """

    distances: Any
    mask: Any
    simulations: Any
    acceptance_rate: Any

    @property
    def count(self) -> Any:
        """The number of draws."""
        return self.mask.sum(-1)


class _Progress(NamedTuple):
    draws: PyTree
    distances: AnyArray
    hits: AnyArray
    simulations: AnyArray
    undefined: AnyArray
    closest: AnyArray


def abc_rejection(
    key: int | Array,
    draw_prior: Callable[..., PyTree],
    simulate: Callable[..., PyTree],
    data: PyTree,
    epsilon: Any,
    *,
    summary: Callable[[PyTree], PyTree] | None = None,
    distance: Callable[[PyTree, PyTree], Any] | None = None,
    batched: bool = False,
    args: tuple[Any, ...] = (),
    draws: int = 1000,
    max_simulations: int = 10_000_000,
    batch_size: int | None = None,
) -> ABCSample:
    """Draws of the prior whose simulation falls near the data (Pritchard et al., 1999).

    They are independent draws of the `ABC` target. Simulations run in batches and only the hits
    are kept, so memory does not grow with their number. A prior much wider than the posterior
    wastes nearly all of them; `ABCMetropolis` does not.

    Args:
        key: An integer seed, a typed key or a legacy key.
        draw_prior: `draw_prior(key, *args)` returns one `theta`, real or discrete.
        simulate, data, epsilon, summary, distance, batched: As for `ABC`.
        args: More arguments of `draw_prior` and `simulate`.
        draws: The number of draws wanted.
        max_simulations: The budget, which ends the run if the draws are not found before.
        batch_size: Simulations at once. `None` suits their size and the device.

    Raises:
        SamplingError: Nothing was accepted.

    Warns:
        SamplingWarning: The budget gave fewer draws than wanted, or some distances were NaN.
    """
    draws, budget = count("draws", draws), count("max_simulations", max_simulations)
    require_functions(draw_prior=draw_prior)
    comparison = Comparison(simulate, data, epsilon, summary, distance, batched)
    key, args = as_key(key), inputs.gather_target(Target(simulate), args, None).args

    def trial(key: Array, size: int) -> tuple[PyTree, Array, Array]:
        prior_key, simulation_key = jax.random.split(key)
        from_prior = jax.vmap(lambda key: draw_prior(key, *args))
        thetas = with_flat_bits(lambda: from_prior(jax.random.split(prior_key, size)))
        distances = comparison.distances(simulation_key, thetas, args)
        return thetas, distances, distances < comparison.epsilon

    pair = trace(lambda key: trial(key, 2), key)
    zero = refused(WHY_NO_DERIVATIVE, pair.constants) if is_traced(pair) else 0
    size = _batch_size(pair, draws) if batch_size is None else count("batch_size", batch_size)
    thetas, size = jax.eval_shape(pair, key)[0], min(size, budget)
    wanted, draws = draws, min(draws, budget)
    inputs.require_memory(draws * sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(thetas)))

    def advance(key: Array, now: _Progress, stop: AnyArray) -> _Progress:
        def try_batch(now: _Progress) -> _Progress:
            own = jax.random.fold_in(key, now.simulations)
            return _with_batch(now, *trial(own, size), budget)

        return lax.while_loop(lambda x: (x.hits < draws) & (x.simulations < stop), try_batch, now)

    dtype, none = precision(thetas), np.int32(0)
    rows = jax.tree.map(lambda x: np.zeros((draws, *x.shape[1:]), x.dtype), thetas)
    now = _Progress(rows, np.zeros(draws, dtype), none, none, none, np.array(np.inf, dtype))
    if is_traced(pair, key):
        with full_precision():
            end = advance(key, now, np.int32(budget))
        return _report(end._replace(distances=end.distances + zero), wanted, epsilon)
    return _report(_from_host(advance, key, now, size, budget), wanted, epsilon)


def _batch_size(pair: Program, draws: int) -> int:
    """From the program of two simulations."""
    sizes = (getattr(v.aval, "size", 1) for e in equations(pair.code.jaxpr) for v in e.outvars)
    entries = _CPU_ENTRIES if jax.default_backend() == "cpu" else _ACCELERATOR_ENTRIES
    # More than the draws at once could be waste, if simulations are slow and nearly all hit.
    return max(1, min(2 * entries // max(sizes), max(draws, _USEFUL_BATCH)))


def _with_batch(now: _Progress, thetas: PyTree, distances: Array, hits: Array, budget: int) -> Any:
    is_paid = jnp.arange(len(hits)) < budget - now.simulations
    hits, is_undefined = hits & is_paid, jnp.isnan(distances)
    totals = now.hits + jnp.cumsum(hits, dtype=jnp.int32)
    slots = jnp.where(hits, totals - 1, len(now.distances))
    draws, kept = jax.tree.map(
        lambda old, new: jnp.asarray(old).at[slots].set(new, mode="drop"),
        now[:2],
        (thetas, distances),
    )
    return _Progress(
        draws=draws,
        distances=kept,
        hits=totals[-1],
        simulations=now.simulations + is_paid.sum(dtype=jnp.int32),
        undefined=now.undefined + (is_undefined & is_paid).sum(dtype=jnp.int32),
        closest=distances.min(initial=now.closest, where=is_paid & ~is_undefined),
    )


def _from_host(advance: Any, key: Array, now: _Progress, size: int, budget: int) -> _Progress:
    program, chunk = trace(advance, key, now, np.int32(0)), size
    while int(now.hits) < len(now.distances) and (done := int(now.simulations)) < budget:
        began, stop = time.perf_counter(), np.int32(min(done + chunk, budget))
        now = jax.block_until_ready(call(Program.__call__, program, key, now, stop))
        chunk = max(size, int(chunk * _CHUNK_SECONDS / (time.perf_counter() - began)))
    return jax.device_get(now)


def _report(end: _Progress, wanted: int, epsilon: Any) -> ABCSample:
    xp, rate = namespace(end), end.hits / end.simulations
    valid = verify(
        end.hits > 0,
        lambda: (
            f"ABC accepted nothing: of {end.simulations:,} simulations, "
            + (
                f"the closest was at the distance {end.closest:.4g}, and epsilon is {epsilon:.4g}. "
                "Raise epsilon or max_simulations, use fewer summaries, or check that the model "
                "can give such data."
                if end.undefined < end.simulations
                else "every one had the distance NaN. Check the data and the summary for NaN."
            )
        ),
    )
    draws, distances, mask = *end[:2], xp.arange(len(end.distances)) < end.hits
    if is_traced(end):
        draws, distances = blank_unless(mask, (draws, distances))
    else:
        draws, distances, mask = jax.tree.map(lambda x: x[: end.hits], (draws, distances, mask))
        for doubt in _doubts(end, wanted):
            warnings.warn(doubt, SamplingWarning, stacklevel=3)
    return ABCSample(draws, valid, distances, mask, end.simulations, rate)


def _doubts(end: _Progress, wanted: int) -> Iterator[str]:
    if end.hits < wanted:
        yield (
            f"{end.simulations:,} simulations gave only {end.hits:,} of {wanted:,} draws. Raise "
            "epsilon or max_simulations."
        )
    if end.undefined:
        yield f"{end.undefined:,} simulations had the distance NaN, and count as misses."
