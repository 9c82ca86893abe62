"""From the user's starts to chains that are ready to run."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np

from jaxmc.core.arrays import Array, PyTree, is_traced
from jaxmc.core.block import Block
from jaxmc.core.coverage import real_block
from jaxmc.core.errors import SamplingError
from jaxmc.core.kernel import Kernel
from jaxmc.core.layered import Layered, plain
from jaxmc.core.program import call, compiled, has_users_code
from jaxmc.core.space import leaf_names
from jaxmc.core.target import Point, Target
from jaxmc.core.tuner import Tuner
from jaxmc.run import xla_cpu
from jaxmc.run.default import default_tuner
from jaxmc.run.evidence import StartReport, start_alike, start_chains
from jaxmc.run.problems import start_problems
from jaxmc.tuning.default import DefaultTuner


class Launch(NamedTuple):
    """Chains before their first step.

    Attributes:
        given: The states at the user's own starts.
        report: What is wrong with those.
        states: Where the chains do start.
        gradients: What each chain's start cost.
        real: The leaves along which the chains could run away, if there are any.
    """

    given: Point
    report: StartReport
    states: Point
    tuner: Tuner
    gradients: int
    real: Block | None


def launch(
    seed: Array,
    kernel: Kernel,
    target: Target,
    positions: PyTree,
    *,
    tune: bool,
    exact: bool,
    traced: bool,
    meanwhile: Callable[[Tuner, Point], AbstractContextManager[Any]],
    adaptive: bool = False,
    is_warm: bool = False,
) -> Launch:
    """Check the starts; with `tune`, let the kernel's tuner move them unless they are `exact`.

    That happens inside `meanwhile(tuner, states)`, which gets their shapes if those are known.
    With `adaptive`, the kernel is the default, and its tuner may change it.
    With `is_warm`, the starts are where another run ended.
    """
    options = () if traced else xla_cpu.setup_options(target.function)
    stays = not tune or type(kernel.tuner()).begin is Tuner.begin
    if stays and not exact:
        first = jax.tree.map(lambda x: x[:1], positions)
        chains = np.zeros(len(jax.tree.leaves(positions)[0]), bool)
        given, report = call(start_alike, kernel, target, first, chains, options=options)
    else:
        given, report = call(start_chains, kernel, target, positions, options=options)
    report = report if is_traced(report) else jax.tree.map(np.asarray, report)
    if is_warm or (tune and not exact):
        # A missing gradient at one point matters only if the user makes a chain start there.
        report = report.replace(bad_gradients=report.bad_gradients & False)
    if not traced and not report.valid:
        _refuse(kernel, target, positions, report)

    gradients = int(given.gradient is not None)
    if not tune:
        return Launch(given, report, given, Tuner(kernel), gradients, None)
    real = real_block(kernel, _blank(positions))
    if stays:
        return Launch(given, report, given, kernel.tuner(), gradients, real)
    args = (default_tuner(kernel, target) if adaptive else kernel.tuner(), seed, target, given)
    begin = compiled(_begin_exact if exact else _begin_near, *args, options=options)
    is_foreseen = not (traced or has_users_code(args) or isinstance(given, Layered))
    with meanwhile(begin.eval_shape(*args)[0], given) if is_foreseen else nullcontext():
        tuner, positions = begin(*args)
    if not traced:
        tuner, positions = tuner.trimmed(positions)
    if not traced and isinstance(tuner, DefaultTuner):
        tuner, positions = tuner.revised(kernel.tuner(), target, given, positions, options)
    # Settings shape a state only if it is layered, and otherwise the same program serves again.
    kernel = tuner.kernel if isinstance(given, Layered) else kernel
    states = call(start_chains, kernel, target, positions, options=options)[0]
    return Launch(given, report, states, tuner, 2 * gradients, real)


def _blank(positions: PyTree) -> PyTree:
    """Zeros in the shapes of one position."""
    return plain(jax.tree.map(lambda x: np.broadcast_to(0, x.shape[1:]), positions))


def _refuse(kernel: Kernel, target: Target, positions: PyTree, report: StartReport) -> NoReturn:
    problem = start_problems(report, leaf_names(_blank(positions)))[0]
    try:  # so far the kernel has seen only the first start, and it may know a better reason
        kernel.conform(target, jax.tree.map(lambda x: x[problem.chain], positions))
    except SamplingError as error:
        raise SamplingError(f"Chain {problem.chain}: {error}") from None
    raise SamplingError(str(problem))


def _begin_near(tuner: Tuner, seed: Array, target: Target, states: Point) -> tuple[Tuner, PyTree]:
    return tuner.begin(seed, target, states, exact=False)


def _begin_exact(tuner: Tuner, seed: Array, target: Target, states: Point) -> tuple[Tuner, PyTree]:
    return tuner.begin(seed, target, states, exact=True)
