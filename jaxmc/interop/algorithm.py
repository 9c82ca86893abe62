"""A kernel as BlackJAX's pair of functions."""

from collections.abc import Callable
from typing import Any

from jaxmc.core.arrays import Array, PyTree
from jaxmc.core.info import Info
from jaxmc.core.kernel import Kernel, require_kernel
from jaxmc.core.optional import optional
from jaxmc.core.target import TargetLike
from jaxmc.run.inputs import gather_target


def to_blackjax(
    kernel: Kernel,
    target: TargetLike | Callable[..., Any],
    *,
    args: tuple[Any, ...] = (),
    constraints: PyTree = None,
) -> Any:
    """A `blackjax.base.SamplingAlgorithm`, with `init(position)` and `step(rng_key, state)`.

    Nothing is tuned or checked, so pass the settings, or the `kernel` of a `Result`. The states and
    the `Info` are jaxmc's own. `state.position` is in the user's space. If `state.log_weight`
    exists and is not `None`, the positions follow the target only with those weights.

    Args:
        kernel: Any kernel.
        target, args, constraints: As for `sample`.
    """
    require_kernel(kernel)
    bound = gather_target(target, args, constraints)

    def init(position: PyTree, rng_key: Array | None = None) -> Any:
        return kernel.init(bound, position)

    def step(rng_key: Array, state: Any) -> tuple[Any, Info]:
        return kernel.step(rng_key, bound, state)

    return optional("blackjax", "blackjax").base.SamplingAlgorithm(init, step)
