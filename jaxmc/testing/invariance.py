"""Testing that a kernel keeps exact draws exact."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmc.core.arrays import Array, PyTree
from jaxmc.core.checks import count
from jaxmc.core.kernel import Kernel, require_kernel
from jaxmc.core.layered import Ensemble, Extended, Layered, start_of
from jaxmc.core.position import as_arrays
from jaxmc.core.random import as_key
from jaxmc.core.target import Point, Target, TargetLike
from jaxmc.run.entries import entry_names, flat_entries
from jaxmc.run.inputs import gather_target
from jaxmc.testing.comparison import Snapshot, Verdict, compare, require_rate, strongest

LEAST_CHAINS = 256


def check_invariance(
    key: int | Array,
    kernel: Kernel,
    target: TargetLike | Callable[..., Any],
    exact: Callable[[Array], PyTree] | PyTree,
    *,
    args: tuple[Any, ...] = (),
    constraints: PyTree = None,
    chains: int = 32_768,
    steps: int = 20,
    false_alarm: float = 1e-3,
) -> Verdict:
    """Start many chains at exact draws of the target, and test that their law does not change.

    It also checks that the chains move, and that their states agree with a fresh evaluation. A
    skewed target of two or more dimensions and long steps give it the most power. It costs
    `chains * steps` steps, and says nothing of how fast the kernel mixes.

    Args:
        key: An integer seed or a JAX key.
        kernel: It runs as given, through `init` and `step`, with no warm-up.
        target: `logdensity(position, *args)`, or a `Target`.
        exact: `exact(key)` draws one position from the target. Or independent draws, stacked on a
            first axis, which then set `chains`. For a population or a ladder, a draw is `Members`.
        args: The density's data.
        constraints: As for `sample`.
        chains: Four times as many find an error of half the size.
        steps: The law is tested after one step, and after this many.
        false_alarm: A right kernel fails with at most this probability.

    Raises:
        AssertionError: The kernel is wrong. The message says what changed.
    """
    require_rate(false_alarm)
    require_kernel(kernel)
    target, steps = gather_target(target, args, constraints), count("steps", steps, 1)
    draw_key, step_key = jax.random.split(as_key(key))
    if callable(exact):
        keys = jax.random.split(draw_key, count("chains", chains, LEAST_CHAINS))
        exact = jax.jit(jax.vmap(exact))(keys)
    starts = as_arrays(exact)
    lengths = {leaf.shape[:1] for leaf in jax.tree.leaves(starts)}
    if len(lengths) != 1 or min(lengths) < (LEAST_CHAINS,):
        raise ValueError(f"exact must stack at least {LEAST_CHAINS} draws on the first axis.")
    if all((np.asarray(leaf) == leaf[0]).all() for leaf in jax.tree.leaves(starts)):
        raise ValueError("The exact draws are all the same. Draw with jax.random, from the key.")

    (states, fresh), snapshots = run_chains(step_key, kernel, target, starts, steps)
    names, name = entry_names(starts, 1), type(kernel).__name__
    if not np.isfinite(snapshots[0].log_density).all():
        raise ValueError("The log density is not finite at some of the exact draws.")
    if not all(np.isfinite(x).all() for snapshot in snapshots for x in snapshot):
        raise AssertionError(f"{name} moved to points where the log density is not finite.")
    _check_cache(name, states, fresh)

    times = {"1 step": snapshots[1]} | ({f"{steps} steps": snapshots[2]} if steps > 1 else {})
    verdicts = {time: compare(snapshots[0], after, names) for time, after in times.items()}
    verdict = strongest([Verdict(p, f"After {t}, {text}") for t, (p, text) in verdicts.items()])
    if verdict.p_value < false_alarm:
        raise AssertionError(
            f"{name} does not leave the target invariant (p = {verdict.p_value:.2g}). "
            f"{verdict.finding}."
        )
    first = snapshots[0].entries
    varies = (first != np.median(first, 0)).mean(0) > 0.01
    moved = np.any([(later.entries != first).any(0) for later in snapshots[1:]], 0)
    for i in np.flatnonzero(varies & ~moved):
        raise AssertionError(f"{name} never moved '{names[i]}', in any chain.")
    return verdict


def run_chains(
    key: Array, kernel: Kernel, target: Target, starts: PyTree, steps: int
) -> tuple[tuple[Any, Any], list[Snapshot]]:
    """The last states with their fresh evaluations, and the chains after 0, 1 and `steps` steps."""

    def chain(key: Array, start: PyTree, args: Any) -> tuple[Any, PyTree]:
        own = target.replace(args=args)

        def step(i: Array, carry: tuple[Any, PyTree]) -> tuple[Any, PyTree]:
            state = kernel.step(jax.random.fold_in(key, i), own, carry[0])[0]
            return state, lax.cond(i == 0, lambda: start_of(state), lambda: carry[1])

        first = kernel.init(own, start)
        last, second = lax.fori_loop(0, steps, step, (first, start_of(first)))
        positions = jax.tree.map(lambda *x: jnp.stack(x), start_of(first), second, start_of(last))
        densities = lax.map(lambda x: _density(kernel, own, x), positions)
        return (last, kernel.init(own, start_of(last))), (positions, densities)

    keys = jax.random.split(key, len(jax.tree.leaves(starts)[0]))
    ends, history = jax.jit(jax.vmap(chain, (0, 0, None)))(keys, starts, target.args)
    positions, densities = jax.device_get(history)
    entries = flat_entries(positions, 2)
    return ends, [Snapshot(entries[:, i], densities[:, i]) for i in range(3)]


def _density(kernel: Kernel, target: Target, position: PyTree) -> Array:
    if not isinstance(position, Extended):
        return target.evaluate(position).log_density
    return _inner(kernel.init(target, position)).log_density.sum()


def _inner(state: Any) -> Any:
    if isinstance(state, Layered):
        return state.members if isinstance(state, Ensemble) else state.shown
    return state


def _check_cache(name: str, states: Any, fresh: Any) -> None:
    states, fresh = _inner(states), _inner(fresh)
    # Another kind of state may rightly remember more than its position.
    fields = ("log_density", "gradient") if type(states) is Point else ("log_density",)
    for field in fields:
        pairs = (jax.tree.leaves(getattr(points, field)) for points in (states, fresh))
        for kept, value in zip(*map(jax.device_get, pairs), strict=True):
            slack = 2000 * np.finfo(value.dtype).eps * (np.abs(value) + np.abs(value).mean(0) + 1)
            # Beside a bound, rounding can lose more than that.
            if (share := (np.abs(kept - value) > slack).mean()) > 0.002:
                raise AssertionError(
                    f"{name} leaves a stale {field} in its state: {share:.0%} of the values differ "
                    "from a fresh evaluation. Accept and reject whole points."
                )
