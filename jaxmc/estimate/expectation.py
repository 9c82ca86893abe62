"""`expectation`: an average under a target, as a differentiable function."""

import contextlib
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxmc.core.arrays import Array, PyTree, is_traced
from jaxmc.core.checks import count
from jaxmc.core.errors import SamplingWarning
from jaxmc.core.kernel import Kernel
from jaxmc.core.lockstep import any_chain
from jaxmc.core.target import TargetLike
from jaxmc.estimate.controls import Controls
from jaxmc.run.problems import MISSED_MODES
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
    control_variates: int = 0,
    **options: Any,
) -> PyTree:
    """The estimate of `E fn(x)`, with likelihood-ratio derivatives of every order (Glynn, 1990).

    They are taken in `args`, and in anything that `target` or `fn` closes over. A first derivative
    costs one gradient of the density for each kept draw. Its variance grows with that of the
    density's derivative, and so with the amount of data. A bound that moves with a parameter must
    be a constraint: the move of an edge where the density drops to `-inf` is not seen. `fn` must be
    continuous in what moves; the derivative of a plain step, such as `x < c` in `c`, is NaN.

    Under `jit` or `vmap` the default kernel cannot add jumps between modes. If it sees a second
    mode there, the estimate is NaN, with a warning; pass `ModeJumps()`.

    Args:
        key, target, position, kernel: As for `sample`.
        fn: A function of one position, which returns any pytree of arrays.
        batches: Return this many estimates on a first axis, each from a consecutive share of every
            chain's draws. The standard error of any derivative is its standard deviation over them,
            divided by the root of their number, if each share is far longer than a correlation.
        control_variates: 1 or 2 subtracts Stein control variates of that degree (Assaraf and
            Caffarel, 1999). It cuts the variance of the value and of its derivatives, for a density
            that is continuous within its constraints. It costs one more gradient for each draw.
        **options: Those of `sample`, except `record` and `stream`.
    """
    if not callable(fn):
        raise ValueError(f"fn must be a function of the position; got {fn!r}.")
    for name in ("record", "stream"):
        if options.get(name):
            raise ValueError(f"expectation takes no {name}, since a derivative needs positions.")
    if batches is not None:
        count("batches", batches, 2, count("draws", options.get("draws", 1000)))
    degree = count("control_variates", control_variates, 0, 2)
    controls = Controls.for_run(degree, target, position, kernel, options) if degree else None
    _require_one_argument(fn)
    result = _refusing_missed_modes(sample(key, target, position, kernel, **options))
    if controls is not None:
        result = controls.subtracted(fn, result)
    result = result if batches is None else _in_batches(result, batches)
    return result.mean(fn if controls is None else None)


def _require_one_argument(fn: Callable[..., Any]) -> None:
    with contextlib.suppress(ValueError):  # a built-in may have no signature
        try:
            inspect.signature(fn).bind(None)
        except TypeError:
            message = "fn gets the position alone, and not args. Let it close over the rest."
            raise TypeError(message) from None


def _refusing_missed_modes(result: Result) -> Result:
    """The caller never sees the result's problems, so this one must spoil the estimate."""
    if not is_traced(missed := result.evidence.missed_modes):
        return result

    def warn(missed: bool) -> None:
        if missed:
            warnings.warn(f"The expectation is NaN. {MISSED_MODES}", SamplingWarning, stacklevel=1)

    jax.debug.callback(warn, any_chain(missed))
    return result.replace(valid=result.valid & ~missed)


def _in_batches(result: Result, batches: int) -> Result:
    def split(x: Any) -> Any:
        length = x.shape[1] // batches
        return (
            x[:, : batches * length].reshape(len(x), batches, length, *x.shape[2:]).swapaxes(0, 1)
        )

    parts = {name: getattr(result, name) for name in ("draws", "log_weights", "sensitivity")}
    return result.replace(valid=result.valid & np.ones(batches, bool), **jax.tree.map(split, parts))
