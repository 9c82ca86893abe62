"""`solve`: a short tour of some cities."""

import functools
import math
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmc.core.arrays import AnyArray, Array, is_traced, namespace
from jaxmc.core.checks import count, require_choice
from jaxmc.core.errors import SamplingWarning
from jaxmc.core.random import as_key
from jaxmc.core.struct import Struct
from jaxmc.estimate.anneal import anneal
from jaxmc.run.sample import sample
from jaxmc.tours.completion import completed
from jaxmc.tours.insertion import build_order
from jaxmc.tours.ladder import BuildUp
from jaxmc.tours.local_search import nearest, polished
from jaxmc.tours.model import Salesman, distance_matrix, spacing, tour_length

_LADDER_CHAINS, _ANNEALED_CHAINS = 8, 4
# Temperatures, as multiples of the distance between neighbouring cities.
_LADDER_TEMPERATURE, _HOT, _COLD = 0.25, 1.5, 0.1
_SMALL_OUTLINE = 60
_MAX_WINDOW, _MAX_EFFORT = 12, 1000


class Tour(Struct):
    """What `solve` returns. It is a pytree.

    Attributes:
        order: The cities in the order of their visits, from city 0.
        length: The length of that closed tour.
        lengths: That of each tour that was finished. If many equal the best, it may be optimal.
    """

    order: AnyArray
    length: Any
    lengths: AnyArray


def solve(
    key: int | Array,
    coordinates: Any = None,
    *,
    distances: Any = None,
    method: str = "ladder",
    effort: float = 1.0,
    window: int = 8,
    polish: bool = True,
    progress: bool | None = None,
) -> Tour:
    """A short closed tour of up to 5,000 cities. Nothing proves that it is the shortest.

    It works under `jit` and `vmap`.

    Args:
        key: An integer seed or a JAX key.
        coordinates: `[city, axis]`, for Euclidean distances.
        distances: In their place, a symmetric `[city, city]` matrix.
        method: "ladder" draws outlines, on about a third of the cities, with `BuildUp`, and
            completes each by cheapest insertion (Wong and Liang, 1997). "anneal" cools whole
            tours under `TwoOpt`. In equal time it did as well or better on every problem
            measured, from 22 to 2,000 cities.
        effort: A factor on the work, which at 1 takes under a minute up to 2,000 cities.
        window: For the ladder, how many cities around each insertion are put in their best order.
            The cost of that doubles with each.
        polish: Whether 2-opt and Or-opt moves shorten each finished tour, and each large outline.
        progress: As for `sample`.
    """
    require_choice("method", method, ("ladder", "anneal"))
    if not (isinstance(effort, int | float | np.number) and 0 < effort <= _MAX_EFFORT):
        raise ValueError(f"effort must be above 0 and at most {_MAX_EFFORT}; got {effort!r}.")
    key, window = as_key(key), count("window", window, 0, _MAX_WINDOW)
    matrix = distance_matrix(coordinates, distances)
    if len(matrix) <= 3:
        tours: AnyArray = np.arange(len(matrix), dtype=np.int32)[None]
    else:
        order = _concrete(jax.jit(build_order)(matrix))
        ordered = namespace(order).asarray(matrix)[order[:, None], order]
        # Only the tours matter here, not whether they would serve as a sample.
        with warnings.catch_warnings(action="ignore", category=SamplingWarning):
            if method == "ladder":
                tours = _built_up(key, ordered, effort, window, bool(polish), progress)
            else:
                tours = _annealed(key, ordered, effort, progress)
        tours = _concrete(_renumbered(order, _polished(ordered, tours) if polish else tours))
    lengths = tour_length(matrix, tours)
    best = namespace(lengths).argmin(lengths)
    return Tour(namespace(lengths).asarray(tours)[best], lengths[best], lengths)


def _built_up(
    key: Array, distances: AnyArray, effort: float, window: int, polish: bool, progress: bool | None
) -> AnyArray:
    """Completions of tours from the top of the ladder, each about a round trip after the last."""
    size = min(len(distances), max(40, min(len(distances) // 3, 200)))
    top = distances[:size, :size]
    model = Salesman(distances=top, temperature=_LADDER_TEMPERATURE * spacing(top))
    kernel = BuildUp(tries=min(size, 128)).resolved(model, None)
    per_chain = effort * min(
        400, 4 + 1.2e7 / len(distances) ** 2
    )  # larger tours cost more to finish
    rows = math.ceil(min(32 * effort, per_chain))
    result = sample(
        key,
        model,
        np.arange(size),
        kernel,
        chains=_LADDER_CHAINS,
        draws=rows,
        thin=100 + 3 * len(kernel.sizes) ** 2,
        record=lambda _: (),
        progress=progress,
    )
    outlines = result.info.extras["last_top"].reshape(-1, size)
    if size == len(distances):
        return outlines
    return _completions(key, distances, outlines, math.ceil(per_chain / rows), window, polish)


def _annealed(key: Array, distances: AnyArray, effort: float, progress: bool | None) -> AnyArray:
    size, gap = len(distances), spacing(distances)
    return anneal(
        key,
        Salesman(distances=distances),
        np.arange(size),
        chains=_ANNEALED_CHAINS,
        steps=max(1, round(effort * min(2000 * size, 250_000))),
        schedule=(_HOT * gap, _COLD * gap),
        progress=progress,
    ).positions


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _completions(
    key: Array, distances: Array, outlines: Array, copies: int, window: int, polish: bool
) -> Array:
    """Whole tours: from each outline, one in the build order and the rest in random orders."""
    size = outlines.shape[1]
    # Polished, small outlines would be too much alike.
    if polish and size > _SMALL_OUTLINE:
        outlines = _polished(distances[:size, :size], outlines)
    others = jnp.tile(jnp.arange(size, len(distances), dtype=jnp.int32), (copies, len(outlines), 1))
    shuffled = jax.random.permutation(key, others, -1, independent=True)
    others = shuffled.at[0].set(others[0]).reshape(copies * len(outlines), -1)
    pairs = jnp.tile(outlines, (copies, 1)), others
    return lax.map(
        lambda pair: completed(distances, pair[0], pair[1], window),
        pairs,
        batch_size=_LADDER_CHAINS,
    )


@jax.jit
def _polished(distances: Array, tours: Array) -> Array:
    one = functools.partial(polished, distances, nearest(distances))
    return lax.map(one, tours, batch_size=min(len(tours), _LADDER_CHAINS))


@jax.jit
def _renumbered(order: Array, tours: Array) -> Array:
    """In the user's numbers, and from city 0."""
    return jax.vmap(lambda tour: order[jnp.roll(tour, -jnp.argmin(tour))])(tours)


def _concrete(array: Array) -> AnyArray:
    return array if is_traced(array) else np.asarray(array)
