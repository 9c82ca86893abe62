"""Means of independent terms, with their errors."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.core.arrays import AnyArray, PyTree, blank_unless, namespace
from jaxmc.core.struct import Struct
from jaxmc.direct.checks import verify
from jaxmc.direct.simulate import each
from jaxmc.direct.tail import as_wide_floats, tail_shape, warn_if_heavy


class Estimate(Struct):
    """A Monte Carlo estimate. The first three fields have the structure of what was averaged.

    Attributes:
        value: The estimate.
        mcse: Its standard error.
        pareto_k: The tail shape of the terms' sizes. See `pareto_k`.
        valid: False if a term was NaN or infinite, or an input unusable. The rest is then NaN.
    """

    value: PyTree
    mcse: PyTree
    pareto_k: PyTree
    valid: Any


class Statistics(NamedTuple):
    """The parts of an `Estimate` for one array."""

    value: AnyArray
    mcse: AnyArray
    pareto_k: AnyArray


def average(draws: PyTree, fn: Callable[[PyTree], PyTree] | None = None) -> Estimate:
    """The estimate of `E fn(X)` from independent draws of `X`.

    Args:
        draws: An array, or a pytree of arrays, with the draws on the first axis. Those of a Markov
            chain are not independent: use `Result.mean` and `Result.mcse` for them.
        fn: A function of one draw. `None` averages the draws themselves.

    Raises:
        SamplingError: A term is NaN or infinite.

    Warns:
        SamplingWarning: The terms have a heavy tail.
    """
    draws = as_draws(draws)
    values = draws if fn is None else each(fn, draws)
    return summarise(values, mean_of, advice="Check that the mean exists.")


def as_draws(draws: PyTree) -> PyTree:
    """Arrays that share a first axis. A list of numbers is one array."""
    if isinstance(draws, list | tuple) and all(np.ndim(x) == 0 for x in jax.tree.leaves(draws)):
        draws = namespace(draws).asarray(draws)
    draws = jax.tree.map(lambda x: namespace(x).asarray(x), draws)
    shapes = [x.shape for x in jax.tree.leaves(draws)]
    if len({shape[:1] for shape in shapes}) != 1 or shapes[0][:1] < (2,):
        raise ValueError(
            f"draws needs a first axis of one length, at least 2; got the shapes {shapes}."
        )
    return draws


def mean_of(terms: AnyArray) -> Statistics:
    """The plain mean along the last axis."""
    xp = namespace(terms)
    # Squares of very large or very small terms would leave the range of a float.
    scale = xp.maximum(terms.max(-1), -terms.min(-1))
    scale = xp.where(scale > 0, scale, 1)
    scale = scale if xp is np else jax.lax.stop_gradient(scale)
    terms = terms / scale[..., None]
    error = terms.std(-1, ddof=1) / terms.shape[-1] ** 0.5
    return Statistics(terms.mean(-1) * scale, error * scale, tail_shape(abs(terms)))


def summarise(
    values: PyTree,
    statistics: Callable[[AnyArray], Statistics],
    *,
    advice: str,
    valid: AnyArray = np.True_,
    axis: int = 0,
    what: str = "averaged values",
    stacklevel: int = 2,
) -> Estimate:
    """Apply `statistics` to each leaf, check the outcome, and warn of heavy tails.

    The draws are on `axis`, after any batch axes. `statistics` gets `[..., *batch, draw]`.
    """
    leaves, structure = jax.tree.flatten(values)
    if any(map(jnp.iscomplexobj, leaves)):
        raise ValueError(f"The {what} must be real; return the real and imaginary parts as a pair.")

    def of_leaf(x: AnyArray) -> Statistics:
        x = as_wide_floats(x)
        with np.errstate(all="ignore"):
            parts = statistics(namespace(x).moveaxis(x, range(axis + 1), range(-axis - 1, 0)))
        return Statistics(
            *(namespace(p).moveaxis(p, range(-axis, 0), range(axis))[()] for p in parts)
        )

    def is_finite(part: Statistics) -> AnyArray:
        finite = namespace(part).isfinite(part.value) & namespace(part).isfinite(part.mcse)
        return finite.all(tuple(range(axis, finite.ndim)))

    parts = list(map(of_leaf, leaves))
    finite = functools.reduce(operator.and_, map(is_finite, parts), np.True_)
    # A batch that has left `vmap` keeps its invalid members, as NaN.
    verify(
        finite | ~valid, f"Some {what} are NaN or infinite. Check for a domain error or overflow."
    )
    value, mcse, shapes = (
        jax.tree.unflatten(structure, [part[i] for part in parts]) for i in range(3)
    )
    value, mcse, shapes = blank_unless(finite & valid, (value, mcse, shapes))
    warn_if_heavy(shapes, what, advice, stacklevel + 1)
    return Estimate(value, mcse, shapes, finite & valid)
