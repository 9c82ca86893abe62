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
# Chains this near a bound are tested too, at these shares of the way to where floats end.
_NEAR_BOUND, _PROBES = 1e-3, (0.65, 0.85, 0.95)
# How far the log density may fall from one probe to the next, rounding included, and be level.
_LEVEL = (0.1, 0.5)


def has_run_away(target: Target, real: Block, first: Point, states: Point) -> bool:
    """Untraced only: whether `find_unbounded` has anything to test. It is cheap."""
    if target.constraints is not None and _is_near_bound(target, jax.device_get(states.position)):
        return True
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

    A proper density, however heavy its tails, is far lower a million times further out. Towards a
    bound, a coordinate can go only as far as floats resolve, and the density must fall by then.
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

    one = take(first.position, 0)
    space = view(one).space

    def heights(index: Array, *places: Array) -> Array:
        """`[place, chain]`, with one coordinate moved."""
        moved = jnp.stack([ends.at[:, index].set(place) for place in places])
        return jax.vmap(logdensity, (None, 0))(states.position, moved)

    def never_falls(index: Array) -> Array:
        own = ends[:, index]
        further = own + 1e6 * jnp.sign(travel[:, index]) * distance[index]
        beyond = ends[0].at[index].set(_RUNAWAY * jnp.sign(own[jnp.argmax(abs(own))]))
        wall = space.unconstrain(space.constrain(beyond)[0])[index]
        probes = [share * wall for share in _PROBES]
        here, there, *near_wall = heights(index, own, further, *probes)

        overflows = ~jnp.isfinite(further * 1e3).all()
        is_lost = (distance[index] >= _RUNAWAY) & (overflows | (there > here - 1e-3).all())
        has_wall = (abs(wall) > _SUSPECT) & (abs(wall) < 0.9 * _RUNAWAY)
        is_reached = (abs(own) > abs(probes[0])) | (near_wall[0] > here - 1)
        is_level = -np.array(_LEVEL, own.dtype) < jnp.diff(jnp.stack(near_wall), axis=0).T
        return is_lost | (has_wall & is_reached.all() & is_level.all())

    # Other coordinates may rightly be wider than the one at fault.
    suspects = jax.lax.top_k(distance, min(len(distance), 8))[1]
    found = jnp.zeros(len(distance), bool).at[suspects].set(jax.lax.map(never_falls, suspects))
    by_leaf = [part.any() for part in space.split(found)]
    return jnp.array(real.put([False] * len(jax.tree.leaves(one)), by_leaf))


def _is_near_bound(target: Target, positions: PyTree) -> bool:
    constraints = target.space(take(positions, 0)).constraints
    gaps = (
        np.abs(x - np.asarray(bound))
        for x, constraint in zip(jax.tree.leaves(positions), constraints, strict=True)
        if constraint
        for bound in (0, *([] if constraint.tied_axes else jax.tree.leaves(constraint)))
    )
    return any(((gap > 0) & (gap < _NEAR_BOUND)).any() for gap in gaps)


def _height(view: Unconstrained, coordinates: Array) -> Array:
    return view.logdensity(view.evaluate(coordinates))
