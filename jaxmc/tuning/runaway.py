"""Telling an improper density by where the chains went."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.core.arrays import Array, PyTree, take
from jaxmc.core.block import Block
from jaxmc.core.conditioned import Conditioned
from jaxmc.core.target import Point, Target, Unconstrained

# Chains that got this far from their start are tested for having no way back.
_RUNAWAY = 1e3
# In warm-up, a coordinate this large is worth a look.
_SUSPECT = 10


def has_run_away(real: Block, first: Point, states: Point) -> bool:
    """Untraced only: whether `find_unbounded` has anything to test. It is cheap."""
    before, after = (
        real.get(points.position) if points.coordinates is None else [points.coordinates]
        for points in (first, states)
    )
    with np.errstate(all="ignore"):
        gaps = (np.abs(np.asarray(a) - np.asarray(b)) for a, b in zip(after, before, strict=True))
        return not all((gap < _RUNAWAY).all() for gap in gaps)


def rises_outwards(target: Target, states: Point) -> Array:
    """Whether every chain's largest coordinate is denser a thousand times further out.

    It is an early sign that needs no record of the starts. `find_unbounded` gives the verdict.
    """
    view = target.unconstrained(take(states.position, 0), gradient=False)

    def rises(x: Array) -> Array:
        further = x.at[jnp.argmax(abs(x))].multiply(_RUNAWAY)
        return (abs(x).max() > _SUSPECT) & (_height(view, further) > _height(view, x))

    return jax.vmap(rises)(states.coordinates).all()


def find_unbounded(target: Target, real: Block, first: Point, states: Point) -> Array:
    """For each leaf, whether the chains ran away along it and the density does not fall off there.

    A proper density, however heavy its tails, is far lower a million times further out.
    """

    def view(position: PyTree) -> Unconstrained:
        return Conditioned.of(target, real, position).unconstrained(real.get(position), False)

    def coordinates(points: Point) -> Array:
        if points.coordinates is not None:
            return points.coordinates
        return jax.vmap(lambda x: view(x).space.unconstrain(real.get(x)))(points.position)

    @jax.vmap
    def logdensity(position: PyTree, at: Array) -> Array:
        return _height(view(position), at)

    ends = coordinates(states)
    travel = jnp.nan_to_num(ends - coordinates(first), nan=jnp.inf)
    distance = jnp.abs(travel).max(0)

    def never_falls(index: Array) -> Array:
        further = ends.at[:, index].add(1e6 * jnp.sign(travel[:, index]) * distance[index])
        here, there = (logdensity(states.position, x) for x in (ends, further))
        overflows = ~jnp.isfinite(further[:, index] * 1e3).all()
        return (distance[index] >= _RUNAWAY) & (overflows | (there > here - 1e-3).all())

    # Other coordinates may rightly be wider than the one at fault.
    suspects = jax.lax.top_k(distance, min(len(distance), 8))[1]
    found = jnp.zeros(len(distance), bool).at[suspects].set(jax.lax.map(never_falls, suspects))
    one = take(first.position, 0)
    by_leaf = [part.any() for part in view(one).space.split(found)]
    return jnp.array(real.put([False] * len(jax.tree.leaves(one)), by_leaf))


def _height(view: Unconstrained, coordinates: Array) -> Array:
    return view.logdensity(view.evaluate(coordinates))
