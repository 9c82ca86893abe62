"""`expectation`: an average under a target, as a differentiable function."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxmc.core.arrays import Array, PyTree
from jaxmc.core.checks import count
from jaxmc.core.kernel import Kernel
from jaxmc.core.target import TargetLike
from jaxmc.run.result import Result
from jaxmc.run.sample import sample


def expectation(
    key: int | Array,
    fn: Callable[[PyTree], PyTree],
    target: TargetLike | Callable[..., Any],
    position: PyTree,
    kernel: Kernel | None = None,
    *,
    batches: int | None = None,
    **options: Any,
) -> PyTree:
    """The estimate of `E fn(x)`, with right derivatives of every order.

    They are taken in `args`, and in anything that `target` or `fn` closes over. A first derivative
    costs one gradient of the density for each kept draw. Its variance grows with that of the
    density's derivative, and so with the amount of data. A bound that moves with a parameter must
    be a constraint: the move of an edge where the density drops to `-inf` is not seen.

    Args:
        key, target, position, kernel: As for `sample`.
        fn: A function of one position, which returns any pytree of arrays.
        batches: Return this many estimates on a first axis, each from a consecutive share of every
            chain's draws. The standard error of any derivative is its standard deviation over them,
            divided by the root of their number, if each share is far longer than a correlation.
        **options: Those of `sample`, except `record`.
    """
    if not callable(fn):
        raise ValueError(f"fn must be a function of the position; got {fn!r}.")
    if "record" in options:
        raise ValueError("expectation takes no record, since a derivative needs whole positions.")
    if batches is not None:
        count("batches", batches, 2, count("draws", options.get("draws", 1000)))
    result = sample(key, target, position, kernel, **options)
    return (result if batches is None else _in_batches(result, batches)).mean(fn)


def _in_batches(result: Result, batches: int) -> Result:
    def split(x: Any) -> Any:
        length = x.shape[1] // batches
        return (
            x[:, : batches * length].reshape(len(x), batches, length, *x.shape[2:]).swapaxes(0, 1)
        )

    parts = {name: getattr(result, name) for name in ("draws", "log_weights", "sensitivity")}
    return result.replace(valid=result.valid & np.ones(batches, bool), **jax.tree.map(split, parts))
