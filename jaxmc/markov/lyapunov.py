"""The drift condition `PV <= rate * V + offset * [x in C]`, for `V >= 1` and a small set `C`.

With a minorisation on `C`, it makes an irreducible, aperiodic chain geometrically ergodic (Meyn
and Tweedie, 2009).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.core.arrays import Array, PyTree
from jaxmc.core.checks import count
from jaxmc.core.random import as_key
from jaxmc.markov.inputs import as_matrix, as_vector

# An estimated ratio counts as under 1 if it is this many standard errors under it.
_MARGIN = 3.0
_ROUNDING = 1e-12
_MAX_DRAWS = 10**8


class Drift(NamedTuple):
    """The best constants of a drift condition, at the points that were checked.

    Attributes:
        holds: Whether the ratio is under 1 at every point outside the small set, by more than
            rounding and three standard errors.
        rate: The largest ratio outside the small set.
        offset: The largest `PV - rate * V` inside it, or 0.
        ratio: `PV / V` at each point.
        mcse: The standard error of each ratio; 0 where it is exact.
    """

    holds: bool
    rate: float
    offset: float
    ratio: np.ndarray
    mcse: np.ndarray


def drift(P: Any, V: Any, small_set: Any) -> Drift:
    """The exact drift of a finite chain: `PV <= rate * V + offset * small_set`.

    With a minorisation on that set, it shows geometric ergodicity (Meyn and Tweedie, 2009).

    Args:
        P: A transition matrix.
        V: A number, at least 1, for each state.
        small_set: A boolean for each state.
    """
    P = as_matrix(P)
    V = _checked_heights(as_vector(V, "V", len(P)))
    return _constants(V, P @ V / V, np.zeros_like(V), _as_mask(small_set, len(P)))


def estimate_drift(
    key: int | Array,
    move: Callable[[Array, Array], Array],
    V: Callable[[Array], Any],
    points: Any,
    small_set: Any,
    *,
    draws: int = 10_000,
) -> Drift:
    """The drift of any chain at some points, from simulated steps. It is evidence, not proof.

    Args:
        key: An integer seed, a typed key or a legacy key.
        move: `move(key, x)` returns the position after one step from `x`.
        V: A function of a position, at least 1 everywhere.
        points: Positions, as an array or a pytree of arrays with one more axis in front.
        small_set: A boolean for each point.
        draws: The number of steps simulated from each point.
    """
    draws = count("draws", draws, 2, _MAX_DRAWS)
    points = jax.tree.map(jnp.asarray, points, is_leaf=lambda x: isinstance(x, list))
    shapes = [x.shape for x in jax.tree.leaves(points)]
    if len({shape[:1] for shape in shapes}) != 1 or not shapes[0]:
        raise ValueError(f"points needs a first axis of one length; got the shapes {shapes}.")
    small_set = _as_mask(small_set, shapes[0][0])

    def at_point(inputs: tuple[Array, PyTree]) -> tuple[Array, ...]:
        key, x = inputs
        if jnp.shape(here := V(x)) != ():
            raise ValueError(f"V must return a scalar; it returned shape {jnp.shape(here)}.")
        after = jax.vmap(lambda key: V(move(key, x)))(jax.random.split(key, draws))
        change = after / here - 1
        return here, after.min(), change.mean(), change.std(ddof=1)

    found = jax.lax.map(at_point, (jax.random.split(as_key(key), len(small_set)), points))
    here, lowest, change, spread = (np.asarray(x, np.float64) for x in found)
    _checked_heights(np.fmin(here, lowest))
    if not (finite := np.isfinite([here, change, spread]).all(0)).all():
        raise ValueError(f"V is NaN or overflows at point {finite.argmin()}, or one step from it.")
    return _constants(here, 1 + change, spread / draws**0.5, small_set)


def _checked_heights(V: np.ndarray) -> np.ndarray:
    if (V < 1).any():
        raise ValueError(f"V must be at least 1 everywhere; it reaches {np.nanmin(V):.6g}.")
    return V


def _as_mask(small_set: Any, size: int) -> np.ndarray:
    mask = np.asarray(small_set)
    if mask.dtype != bool or mask.size != size:
        raise ValueError(f"small_set must be {size} booleans; got {mask.dtype}{list(mask.shape)}.")
    if mask.all():
        raise ValueError("Every point is in small_set, so there is no drift to check.")
    return mask.ravel()


def _constants(V: np.ndarray, ratio: np.ndarray, mcse: np.ndarray, small_set: np.ndarray) -> Drift:
    rate = ratio[~small_set].max()
    offset = ((ratio - rate) * V)[small_set].max(initial=0)
    holds = (ratio + _MARGIN * mcse)[~small_set].max() < 1 - _ROUNDING
    return Drift(bool(holds), float(rate), float(offset), ratio, mcse)
