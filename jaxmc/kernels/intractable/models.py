"""What is asked of `model(theta)`: any log density of the data, with some optional methods.

`draw_exact(key)` gives an exact draw, or `try_draw_exact(key)` one with whether it succeeded.
`default_kernel()` simulates it approximately, `log_pseudo_likelihood(x)` serves to find starts, and
`conform(x)` raises for data that it never gives.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree

from jaxmc.core.arrays import Array, PyTree, full_precision, is_traced
from jaxmc.core.errors import SamplingError
from jaxmc.core.kernel import Kernel
from jaxmc.core.keyed import with_flat_bits
from jaxmc.core.position import is_boolean, matched, size_of
from jaxmc.core.target import as_target
from jaxmc.kernels.gibbs.discrete import BitFlip

# The pseudo-likelihood of booleans takes a density call for each, so it costs the square of this.
MOST_FLIPS = 4096
_FLIPS_AT_ONCE = 256


def built(model: Callable[..., Any], theta: PyTree, args: tuple[Any, ...]) -> Any:
    """`model(theta, *args)`."""
    with full_precision():
        found = model(theta, *args)
    if not callable(found):
        raise SamplingError(
            "model(theta) must return a target over the data, such as a lattice model or a log "
            f"density function; it returned a {type(found).__name__}."
        )
    return found


def inspected(
    ask: Callable[[Any], Any], model: Callable[..., Any], theta: PyTree, args: tuple[Any, ...]
) -> Any:
    """`ask(model(theta))`, for an answer that follows from shapes. Nothing is computed."""
    answers = []
    jax.eval_shape(lambda *inputs: answers.append(ask(built(model, *inputs))), theta, args)
    return answers[0]


def log_weight(model: Any, x: PyTree) -> Array:
    """The unnormalised log density of one data set."""
    return as_target(model).evaluate(x).log_density


def require_possible(model: Any, x: PyTree) -> None:
    """Raise if the model can tell that it never gives such data."""
    if hasattr(model, "conform"):
        try:
            model.conform(on_host(x))
        except SamplingError as error:
            reason = str(error).replace("the start has", "the data have")
            raise SamplingError(f"The data do not suit the model. {reason}") from None


def on_host(x: PyTree) -> PyTree:
    """Concrete values as NumPy arrays, which stay concrete inside a trace."""
    return x if is_traced(x) else jax.tree.map(np.asarray, x)


def has_exact_draws(model: Any) -> bool:
    return hasattr(model, "try_draw_exact") or hasattr(model, "draw_exact")


def exact_draw(model: Any, key: Array, like: PyTree, *limit: int) -> tuple[PyTree, Array]:
    """One exact draw, and whether it succeeded and has a finite density."""
    with full_precision():
        if hasattr(model, "try_draw_exact"):
            draw, succeeded = model.try_draw_exact(key, *limit)
        else:
            draw, succeeded = with_flat_bits(lambda: model.draw_exact(key, *limit)), True
    draw = matched(draw, like, "The model's exact draw")
    return draw, succeeded & jnp.isfinite(log_weight(model, draw))


def own_kernel(model: Any) -> Kernel | None:
    """The kernel that the model itself recommends."""
    return model.default_kernel() if hasattr(model, "default_kernel") else None


def kernel_for(model: Any, x: PyTree, for_reals: Kernel) -> Kernel:
    """A kernel that simulates data like `x`. Raises if their support cannot be told."""
    if kernel := own_kernel(model):
        return kernel
    if is_boolean(x):
        return BitFlip()
    leaves = jax.tree.leaves(on_host(x))
    if all(leaf.dtype.kind == "f" for leaf in leaves) and (
        is_traced(x) or size_of(x) < 8 or any((leaf != leaf.round()).any() for leaf in leaves)
    ):
        return for_reals
    raise SamplingError(
        "The data are whole numbers, and nothing says which values the model allows. Pass the "
        "kernel that simulates them, such as BitFlip(), Enumerate(n), IntegerStep() or Slice()."
    )


def has_pseudo_likelihood(model: Any, x: PyTree) -> bool:
    return hasattr(model, "log_pseudo_likelihood") or (is_boolean(x) and size_of(x) <= MOST_FLIPS)


def log_pseudo_likelihood(model: Any, x: PyTree) -> Array:
    """The sum of the log probabilities of each entry given the rest (Besag, 1975)."""
    if hasattr(model, "log_pseudo_likelihood"):
        return model.log_pseudo_likelihood(x)
    flat, unravel = ravel_pytree(x)

    def flipped(index: Array) -> Array:
        return log_weight(model, unravel(flat ^ (jnp.arange(flat.size) == index)))

    others = lax.map(flipped, jnp.arange(flat.size), batch_size=min(flat.size, _FLIPS_AT_ONCE))
    return jax.nn.log_sigmoid(log_weight(model, x) - others).sum()
