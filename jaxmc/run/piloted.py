"""A whole call: its checkpoint, and the run of another kernel that may serve as its warm-up."""

import operator
from collections.abc import Callable

import jax

from jaxmc.core.arrays import Array, PyTree, is_traced, take
from jaxmc.core.errors import SamplingError
from jaxmc.core.kernel import Kernel
from jaxmc.core.layered import Extended, plain
from jaxmc.core.target import Target
from jaxmc.run.checkpoint.journal import Journal, checkpoint_of
from jaxmc.run.execute import execute
from jaxmc.run.request import Request
from jaxmc.run.result import Result
from jaxmc.run.sizes import Sizes


def execute_piloted(
    seed: Array, kernel: Kernel, target: Target, positions: PyTree, exact: bool, request: Request
) -> Result:
    """`execute`, after the pilot run that the kernel asks for, if it does."""
    if request.stream and type(kernel).weights_for is not Kernel.weights_for:
        raise SamplingError(
            f"stream=True does not suit {type(kernel).__name__}, whose weights are truncated by "
            "looking at all draws at once. Save memory with thin= or record=."
        )
    call = (seed, kernel, target, positions, exact, request)
    if request.checkpoint is None:
        return _both_runs(*call, lambda _: None)
    # Most runs need neither, and importing them takes 50 ms.
    from jaxmc.run.checkpoint.identity import identify
    from jaxmc.run.checkpoint.results import add_findings, method_of

    heading = {"call": identify(*call), "method": method_of(kernel)}
    with checkpoint_of(request.checkpoint, heading["call"]) as store:
        result = _both_runs(*call, lambda name: Journal(store, name, heading))
        if not result.remarks and "findings" not in store.manifest:
            add_findings(store, result)
    return result


def _both_runs(
    seed: Array,
    kernel: Kernel,
    target: Target,
    positions: PyTree,
    exact: bool,
    request: Request,
    journal: Callable[[str], Journal | None],
) -> Result:
    one = take(positions, 0)
    if request.warmup == 0 or not (pilot := kernel.pilot(target, one)):
        return execute(seed, kernel, target, positions, exact, request, journal("main"))

    chains = len(jax.tree.leaves(positions)[0])
    Sizes.of(kernel, request.record, plain(one), chains).require_memory(request)
    if isinstance(positions, Extended):
        positions = jax.vmap(plain)(positions)
    unrecorded = request.replace(
        record=lambda _: (), draws=pilot.draws, thin=1, stream=False, backend="xla"
    )
    run = execute(~seed, pilot.kernel, target, positions, exact, unrecorded, journal("pilot"))
    if run.remarks:  # it was interrupted, and holds no draws of the user's
        raise KeyboardInterrupt
    if not is_traced(run) and not run.valid:
        raise SamplingError("\n".join(map(str, run.problems)))
    kernel, positions = pilot.conclude(run.kernel, run.estimates, run.state)
    request = request.replace(warmup=0, follows_pilot=True)
    result = execute(seed, kernel, target, positions, True, request, journal("main"))
    counts = jax.tree.map(operator.add, result.gradient_counts, run.gradient_counts)
    return result.replace(gradient_counts=counts)
