"""Testing a user's conditionals against the joint density.

With the rest held fixed, a conditional gives independent draws of its block. If they follow the
joint density, a Metropolis kernel for that density leaves their law unchanged.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree

from jaxmc.core.arrays import Array, PyTree
from jaxmc.core.checks import count
from jaxmc.core.conditioned import Conditioned
from jaxmc.core.kernel import Atom, Kernel
from jaxmc.core.random import Noise, NoiseShape, as_key, noise_from_key
from jaxmc.core.target import Point, Target, TargetLike
from jaxmc.kernels.gibbs.gibbs import Conditional
from jaxmc.kernels.metropolis.hastings import MetropolisHastings
from jaxmc.run.entries import entry_names
from jaxmc.run.inputs import gather_target
from jaxmc.testing.comparison import Snapshot, Verdict, compare, require_rate, strongest
from jaxmc.testing.invariance import LEAST_CHAINS

_PLACES, _SWEEPS_BETWEEN = 3, 3
_ANCHORS, _STEPS = 256, 48


def check_conditionals(
    key: int | Array,
    kernel: Kernel,
    target: TargetLike | Callable[..., Any],
    position: PyTree,
    *,
    args: tuple[Any, ...] = (),
    constraints: PyTree = None,
    draws: int = 8192,
    false_alarm: float = 1e-3,
) -> Verdict:
    """Test every `Conditional` of a kernel against the joint density. It needs no exact draws.

    Each is tested at three places that the kernel reaches from `position`. Integers are tested only
    over the range that the conditional draws, because a density that indexes by them is not
    `-inf` outside it.

    Args:
        key: An integer seed or a JAX key.
        kernel: A `Gibbs`, or any composite that has a `Conditional` in it.
        target: `logdensity(position, *args)`, or a `Target`.
        position: A start.
        args: The density's data, which the conditionals get too.
        constraints: As for `sample`. Without them, the density must be `-inf` outside its support.
        draws: From each conditional at each place.
        false_alarm: Right conditionals fail with at most this probability, all together.

    Raises:
        AssertionError: A conditional is wrong. The message names its block.
    """
    require_rate(false_alarm)
    target, draws = gather_target(target, args, constraints), count("draws", draws, LEAST_CHAINS)
    atoms = kernel.atoms() if isinstance(kernel, Kernel) else []
    tested = [atom for atom in atoms if isinstance(atom.kernel, Conditional)]
    if not tested:
        raise ValueError(f"kernel has no Conditional to test; got {kernel!r}.")
    walk_key, *keys = jax.random.split(as_key(key), 1 + len(tested))
    steps = math.ceil(_SWEEPS_BETWEEN / max(min(atom.share for atom in atoms), 0.01))
    places = _places(walk_key, kernel, target, position, steps)

    verdicts = [_test(k, atom, target, places, draws) for k, atom in zip(keys, tested, strict=True)]
    failed = [v for v in verdicts if v.p_value * len(verdicts) < false_alarm]
    if failed:
        raise AssertionError("\n".join(f"{v.finding} (p = {v.p_value:.2g})." for v in failed))
    return strongest(verdicts)


def _places(key: Array, kernel: Kernel, target: Target, position: PyTree, steps: int) -> PyTree:
    """Typical positions. At a start of zeros, a wrong coefficient would not show."""

    @jax.jit
    def walk(state: Point, args: Any) -> PyTree:
        def step(state: Point, key: Array) -> tuple[Point, PyTree]:
            state = kernel.step(key, target.replace(args=args), state)[0]
            return state, state.position

        path = lax.scan(step, state, jax.random.split(key, _PLACES * steps))[1]
        return jax.tree.map(lambda x: x[steps - 1 :: steps], path)

    start = jax.jit(lambda args: kernel.init(target.replace(args=args), position))(target.args)
    return walk(start, target.args)


def _test(key: Array, atom: Atom, target: Target, places: PyTree, draws: int) -> Verdict:
    def at_place(key: Array, place: PyTree, args: Any) -> tuple[Array, Array]:
        own, value = Conditioned.within(target.replace(args=args), atom.blocks, place)
        flat, unravel = ravel_pytree(value)
        flat_target = Target(lambda x: own.evaluate(unravel(x.astype(flat.dtype))).log_density)

        def draw(words: Array) -> Array:
            noise = Noise(jnp.zeros(0), jnp.zeros(0), words)
            drawn = atom.kernel.visit(noise, own, Point(value, None))[0].position
            return ravel_pytree(drawn)[0].astype(jnp.result_type(flat, 0.0))

        draw_key, step_key = jax.random.split(key)
        drawn = jax.vmap(draw)(jax.random.bits(draw_key, (_ANCHORS + draws, 2), jnp.uint32))
        checker = MetropolisHastings(_symmetric_proposal(drawn[:_ANCHORS]))

        def chain(key: Array, start: Array) -> tuple[Array, Array]:
            first = flat_target.evaluate(start)
            keys = jax.random.split(key, _STEPS)
            last = lax.scan(lambda s, k: (checker.step(k, flat_target, s)[0], None), first, keys)[0]
            ends = jnp.stack([start, last.position])
            return ends, lax.map(flat_target, ends)

        return jax.vmap(chain)(jax.random.split(step_key, draws), drawn[_ANCHORS:])

    run = jax.jit(lambda keys, args: lax.map(lambda x: at_place(x[0], x[1], args), (keys, places)))
    entries, densities = jax.device_get(run(jax.random.split(key, _PLACES), target.args))

    label = f"The conditional of {atom.blocks[-1]!r}" if atom.blocks else "The conditional"
    if not (np.isfinite(entries).all() and np.isfinite(densities).all()):
        return Verdict(0.0, f"{label} draws where the joint log density is not finite")
    if (entries == entries[:, :1, :1]).all() and (entries != np.round(entries)).any():
        return Verdict(0.0, f"{label} draws the same real value every time")
    one = jax.tree.map(lambda x: np.asarray(x)[0], places)
    names = entry_names(Conditioned.within(target, atom.blocks, one)[1], 0)
    verdict = strongest(
        [
            compare(Snapshot(x[:, 0], value[:, 0]), Snapshot(x[:, 1], value[:, 1]), names)
            for x, value in zip(entries, densities, strict=True)
        ]
    )
    text = f"{label} disagrees with the joint density: under that density, {verdict.finding}"
    return Verdict(verdict.p_value, text)


def _symmetric_proposal(anchors: Array) -> Callable[[Array, Array], Array]:
    """Jumps by the difference of two other draws, which suits any scale and keeps any subspace."""
    low, high = anchors.min(0), anchors.max(0)
    # A block of bits that never varies is offered the other value all the same.
    is_frozen = ((low == high) & ((low == 0) | (low == 1))).all()
    low, high = jnp.where(is_frozen, 0, low), jnp.where(is_frozen, 1, high)
    is_whole = ((anchors == jnp.round(anchors)) & (jnp.abs(anchors) < 2**22)).all(0)
    is_count = is_whole & (low < high)

    def propose(key: Array, x: Array) -> Array:
        noise = noise_from_key(key, NoiseShape(uniforms=4, words=2, dtype=x.dtype))
        first, second = anchors[noise.words % _ANCHORS]
        kind, length, sign, place = noise.uniform
        factor = 2 * 0.1**length / jnp.sqrt(jnp.maximum(jnp.sum(~is_whole), 1)).astype(x.dtype)
        real = jnp.where(is_whole, x, x + factor * (first - second))
        entry = jnp.argmax(jnp.cumsum(is_count) > place * jnp.sum(is_count))
        moved = x + jnp.where(length < 0.5, first - second, jnp.where(sign < 0.5, -1, 1))
        in_range = (jnp.minimum(x, moved) >= low) & (jnp.maximum(x, moved) <= high)
        counted = jnp.where(is_count & in_range & (jnp.arange(len(x)) == entry), moved, x)
        return jnp.where(is_whole.all() | (is_count.any() & (kind < 0.5)), counted, real)

    return propose
