"""Approximate Bayesian computation: its target, and its Metropolis kernel."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxmc.core.accept import accept_or_reject
from jaxmc.core.arrays import Array, PyTree, full_precision, namespace, select
from jaxmc.core.checks import require, require_functions
from jaxmc.core.errors import Problem, SamplingError
from jaxmc.core.info import Breakdown, Fault, Info
from jaxmc.core.kernel import Kernel
from jaxmc.core.keyed import with_flat_bits
from jaxmc.core.position import matched
from jaxmc.core.random import Noise
from jaxmc.core.struct import Struct, static
from jaxmc.core.target import Point, Target, as_scalar
from jaxmc.core.tuner import Stage
from jaxmc.kernels.intractable.base import SimulatedTarget, SimulatingKernel, as_data
from jaxmc.tuning.intractable import JumpLengthTuner

WHY_NO_DERIVATIVE = (
    "ABC has no likelihood to differentiate: a simulation either falls within epsilon or does not."
)


class Comparison(Struct):
    """A simulator, and how near to the data its output must come. See `ABC` for the fields."""

    simulate: Callable[..., PyTree]
    data: PyTree
    epsilon: Any
    summary: Callable[[PyTree], PyTree] | None
    distance: Callable[[PyTree, PyTree], Any] | None
    batched: bool = static()

    def __post_init__(self) -> None:
        functions = {"summary": self.summary, "distance": self.distance}
        require_functions(
            simulate=self.simulate, **{name: f for name, f in functions.items() if f is not None}
        )
        epsilon = np.nan if self.epsilon is None else self.epsilon
        require("epsilon", epsilon, "one positive number", lambda x: x.ndim == 0 and x > 0)
        vars(self).update(data=as_data(self.data))

    def _simulations(self, key: Array, thetas: PyTree, args: tuple[Any, ...]) -> PyTree:
        """A data set for each row of `thetas`."""
        size = len(jax.tree.leaves(thetas)[0])
        if not self.batched:
            keys = jax.random.split(key, size) if size > 1 else key[None]
            return jax.vmap(lambda key, theta: self.simulate(key, theta, *args))(keys, thetas)
        found = self.simulate(key, thetas, *args)
        if (shapes := {np.shape(x)[:1] for x in jax.tree.leaves(found)}) != {(size,)}:
            raise SamplingError(
                f"With batched=True, simulate must return a data set for each of its {size} "
                f"parameters, on a first axis; its first axes are {shapes}."
            )
        return found

    def distances(self, key: Array, thetas: PyTree, args: tuple[Any, ...]) -> Array:
        """For each row of `thetas`, how far from the data one simulation falls."""
        summary = self.summary or (lambda x: x)
        with full_precision():
            observed = jax.tree.map(jnp.asarray, summary(self.data))

            def distance(theta: PyTree, simulated: PyTree) -> Array:
                mine = matched(summary(simulated), observed, "The summary of a simulation")
                return as_scalar((self.distance or _euclidean)(mine, observed), "distance", theta)

            each = jax.vmap(distance)
            return with_flat_bits(lambda: each(thetas, self._simulations(key, thetas, args)))


def _euclidean(first: PyTree, second: PyTree) -> Array:
    def gap(a: Array, b: Array) -> Array:
        dtype = jnp.result_type(0.0, a, b)  # unsigned integers would wrap around
        return a.astype(dtype) - b.astype(dtype)

    return jnp.linalg.norm(ravel_pytree(jax.tree.map(gap, first, second))[0])


class ABC(SimulatedTarget):
    """The prior times the chance that a simulation falls within `epsilon` of the data.

    That is near the posterior only if `epsilon` is small and the summary is nearly sufficient. It
    is the target for `ABCMetropolis`. Other kernels refuse it, and a run has no derivatives.

    Args:
        log_prior: `log_prior(theta, *args)`.
        simulate: `simulate(key, theta, *args)` returns one data set.
        data: The observed one.
        epsilon: A simulation is a hit if its distance is less than this.
        summary: `summary(data set)` returns what is compared. `None` is the data set itself.
        distance: `distance(simulated summary, observed summary)`. `None` is Euclidean.
        batched: Whether `simulate` takes one key and many `theta`, on a first axis, and returns as
            many data sets.
    """

    comparison: Comparison = dataclasses.field(kw_only=True)

    why_no_derivative: ClassVar[str] = WHY_NO_DERIVATIVE
    why_no_density: ClassVar[str] = (
        "An ABC target has no log density, only a simulator. Sample it with ABCMetropolis(), and "
        "not with a kernel that calls the density."
    )

    def __init__(
        self,
        log_prior: Callable[..., Any],
        simulate: Callable[..., PyTree],
        data: PyTree,
        epsilon: Any,
        *,
        summary: Callable[[PyTree], PyTree] | None = None,
        distance: Callable[[PyTree, PyTree], Any] | None = None,
        batched: bool = False,
    ) -> None:
        require_functions(log_prior=log_prior)
        comparison = Comparison(simulate, data, epsilon, summary, distance, batched)
        vars(self).update(log_prior=log_prior, comparison=comparison, args=(), constraints=None)

    def default_kernel(self) -> Kernel:
        return ABCMetropolis()


class ABCState(Point):
    """A point of the prior.

    Attributes:
        distance: That of the simulation that was accepted with it. At the start it is infinite.
        is_hit: Whether that is less than `epsilon`.
    """

    distance: Any = None
    is_hit: Any = None


class ABCMetropolis(SimulatingKernel):
    """ABC-MCMC (Marjoram, Molitor, Plagnol and Tavaré, 2003).

    Reversible for an `ABC` target. A step is a random-walk proposal and one simulation there; a
    miss repeats the position. It sticks in tails where hits are rare, so it needs long runs. In
    warm-up a chain that has not hit yet accepts any simulation nearer than its last, so it can
    start anywhere. Without warm-up, start it from draws of `abc_rejection`.

    Its settings are those of `EuclideanKernel`. No step size lifts the acceptance rate above the
    chance of a hit, so the step is tuned by the lengths of the accepted jumps instead.
    """

    target_type: ClassVar[type[SimulatedTarget]] = ABC
    tuner_type: ClassVar[Any] = JumpLengthTuner
    failure: ClassVar[Problem] = Problem(
        "nothing_accepted",
        "Chain {chain} accepted nothing: no simulation fell within epsilon of the data. The "
        "distance of its last state is {detail}.",
        "Raise epsilon, use fewer summaries, start nearer or run longer, and check that the "
        "summaries are not NaN and that the model can give such data.",
    )

    def validate(self) -> None:
        super().validate()
        if self.target_acceptance is not None and self.step_size is None:
            raise ValueError("ABCMetropolis has no use for target_acceptance; leave it out.")

    def state_at(self, target: Target, point: Point) -> ABCState:
        unknown = jnp.full_like(point.log_density, jnp.inf)
        return ABCState(**vars(point), distance=unknown, is_hit=jnp.bool_(False))

    def decide(
        self, noise: Noise, target: ABC, state: Any, proposal: Point, known_ratio: Array
    ) -> tuple[Point, Info]:
        is_allowed, epsilon = jnp.isfinite(proposal.log_density), target.comparison.epsilon
        theta = select(is_allowed, proposal.position, state.position)
        one = jax.tree.map(lambda x: x[None], theta)
        distance = target.comparison.distances(noise.key, one, target.args)[0]
        is_warming = False if self.stage is None else self.stage < int(Stage.SAMPLE)
        limit = jnp.maximum(epsilon, jnp.where(is_warming, state.distance, 0))
        new, info = accept_or_reject(
            noise.uniform[0],
            jnp.where(distance < limit, known_ratio, -jnp.inf),
            ABCState(**vars(proposal), distance=distance, is_hit=distance < epsilon),
            state,
        )
        faults = info.faults | jnp.where(jnp.isnan(distance), int(Fault.NAN_DENSITY), 0)
        extras = {name: getattr(new, name) for name in ("distance", "is_hit")}
        extras["jump"] = (noise.normal**2).mean()
        return new, info.replace(faults=faults, extras=extras)

    def steps_per_draw(self, size: int) -> int:
        return 8 * super().steps_per_draw(size)

    def breakdown(self, states: ABCState) -> Breakdown:
        xp = namespace(states)
        return Breakdown(~xp.asarray(states.is_hit), states.distance, self.failure)

    def estimates(self, target: Target, states: Any, info: Info) -> dict[str, Any]:
        xp = namespace(info)
        is_outside = ~info.extras["is_hit"] & xp.isfinite(info.extras["distance"])
        return {"acceptance_rate": info.acceptance_rate.mean(), "outside_share": is_outside.mean()}

    def findings(self, estimates: dict[str, Any]) -> list[Problem]:
        if not (share := estimates["outside_share"]) > 0:
            return []
        message = f"{100 * share:.2g}% of the draws were made before their chain's first hit."
        return [Problem("late_hit", message, "Run a longer warm-up, or raise epsilon.")]
