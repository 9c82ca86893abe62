"""Dynamic weighting on the user's own target."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logit

from jaxmc.core.accept import guard
from jaxmc.core.arrays import Array, PyTree, select
from jaxmc.core.cache import Cache, catch_up
from jaxmc.core.checks import require, require_choice
from jaxmc.core.errors import Problem, SamplingError
from jaxmc.core.info import Info, faults_at, totals
from jaxmc.core.kernel import Kernel, Pilot, noise_driven
from jaxmc.core.layered import Layered
from jaxmc.core.position import precision
from jaxmc.core.random import Noise, NoiseShape
from jaxmc.core.reweighted import Reweighted
from jaxmc.core.target import Point, Target, TargetLike
from jaxmc.kernels.gibbs.algebra import Compose
from jaxmc.kernels.metropolis.hastings import ProposalKernel
from jaxmc.kernels.metropolis.random_walk import RandomWalk
from jaxmc.kernels.weighted.base import WeightedKernel


class WeightedPoint(Layered):
    """A point and the log of its weight."""

    point: Point
    log_w: Any

    @property
    def shown(self) -> Point:
        return self.point

    @property
    def log_weight(self) -> Any:
        return self.log_w


class DynamicWeighting(WeightedKernel):
    """Take proposals that Metropolis would refuse, and weight the draws (Wong and Liang, 1997).

    The R-type move keeps draws correctly weighted: `E[w h(x)]` stays proportional to `E h`. The
    draws without their weights do not follow the target. A step costs one density call, and a step
    of `between`. The weights have no finite long-run mean, so `Result.mean` truncates them, which
    leaves a bias, of 18% on a target with exponential tails. Without `between` on an unbounded
    space they degenerate. Prefer `ParallelTempering` for estimates. `theta`, `cap`, `strata`
    and `trim` are those of `WeightedKernel`.

    Attributes:
        kernel: What proposes: `RandomWalk`, `MetropolisHastings`, `Independence` or
            `AuxiliaryHastings`. Warm-up tunes it as an ordinary kernel, and ends with `w = 1`.
        between: An ordinary kernel that follows each weighted move, and leaves `w` alone.
            "same" is `kernel` itself, and `None` makes only weighted moves.
        rule: "R", or "Q" for the move that accepts with probability `min(1, wR / theta)`. That one
            is only approximate, and its runs say so.
        growth: The factor by which a refused Q-type move raises `w`.
    """

    kernel: Any = dataclasses.field(default_factory=RandomWalk)
    between: Any = "same"
    _: dataclasses.KW_ONLY
    rule: str = "R"
    growth: Any = 2.0

    def validate(self) -> None:
        super().validate()
        if type(self.kernel) is not RandomWalk and not isinstance(self.kernel, ProposalKernel):
            raise ValueError(
                "DynamicWeighting takes its proposals from RandomWalk, MetropolisHastings, "
                f"Independence or AuxiliaryHastings; got {type(self.kernel).__name__}. Any other "
                "kernel can alternate with them, as between=."
            )
        if not (isinstance(self.between, Kernel | None) or self.between == "same"):
            raise ValueError(f"between must be a Kernel, 'same' or None; got {self.between!r}.")
        self._ordinary.validate()
        require_choice("rule", self.rule, ("R", "Q"))
        require("growth", self.growth, "over 1, and finite", lambda x: (x > 1) & (x < np.inf))

    @property
    def cache(self) -> Cache:
        return self.kernel.cache

    def conform(self, target: Target, position: PyTree) -> PyTree:
        if isinstance(target, Reweighted):
            raise SamplingError(
                "DynamicWeighting keeps weights of its own, which a kernel around it would drop. "
                "On a ladder, use TemperedDynamicWeighting."
            )
        return self._ordinary.conform(target, position)

    def init(self, target: TargetLike, position: PyTree) -> Any:
        point = self.kernel.init(target, self._ordinary.init(target, position).position)
        return WeightedPoint(point, jnp.zeros_like(point.log_density))

    def noise_shape(self, target: Target, position: PyTree) -> NoiseShape:
        return NoiseShape.total(self._shapes(target, position), precision(position))

    def move(self, noise: Noise, target: Target, state: Any) -> tuple[Any, Info]:
        own, *rest = noise.shared_out(self._shapes(target, state.position))
        proposal, log_ratio = self._trial(own, target, state.point)
        log_ratio = guard(log_ratio, proposal)
        decision = self.decide(own.uniform[0], state.log_w, log_ratio)
        point, infos = select(decision.accepted, proposal, state.point), []
        if self.between is not None:
            point, info = noise_driven(self._parts[1]).visit(rest[0], target, point)
            point, cost = catch_up(self.cache, target, point)
            infos = [info, cost]
        return WeightedPoint(point, decision.log_weight), Info(
            jnp.where(log_ratio > -jnp.inf, jax.nn.sigmoid(decision.log_odds), 0),
            decision.accepted,
            point.log_density,
            extras={"log_weight": decision.log_weight, "is_capped": decision.is_capped},
            **totals(Info(faults=faults_at(proposal)), *infos),
        )

    def outcomes(
        self, log_weight: Array, log_r: Array, log_theta: Array
    ) -> tuple[Array, Array, Array]:
        if self.rule == "R":
            return super().outcomes(log_weight, log_r, log_theta)
        larger = jnp.maximum(log_r, log_theta)
        return logit(jnp.exp(log_r - larger)), larger, log_weight + jnp.log(1.0 * self.growth)

    def pilot(self, target: Target, position: PyTree) -> Pilot:
        """Ordinary steps: draws of the target with equal weights are correctly weighted."""

        def conclude(tuned: Any, _: Any, states: Any) -> tuple[Kernel, PyTree]:
            has_two = isinstance(self.between, Kernel)
            kernel, between = tuned.kernels if has_two else (tuned, self.between)
            return self.replace(kernel=kernel, between=between), states.position

        return Pilot(self._ordinary, 1, conclude)

    def estimates(self, target: Target, states: Any, info: Info) -> dict[str, Any]:
        return self.weight_estimates(info.extras["log_weight"], info.extras["is_capped"])

    def findings(self, estimates: dict[str, Any]) -> list[Problem]:
        approximate = Problem(
            "approximate",
            "Q-type moves weight the draws only approximately, so estimates are biased.",
            "Use rule='R' for weights that are exact.",
        )
        return [*self.weight_findings(estimates), *[approximate] * (self.rule == "Q")]

    @property
    def _ordinary(self) -> Kernel:
        return Compose(*self._parts) if isinstance(self.between, Kernel) else self.kernel

    @property
    def _parts(self) -> list[Kernel]:
        between = self.kernel if self.between == "same" else self.between
        return [self.kernel] if between is None else [self.kernel, between]

    def _shapes(self, target: Target, position: PyTree) -> list[NoiseShape]:
        return [noise_driven(part).noise_shape(target, position) for part in self._parts]

    def _trial(self, noise: Noise, target: Target, point: Point) -> tuple[Point, Array]:
        if isinstance(self.kernel, ProposalKernel):
            return self.kernel.trial(noise.key, target, point)
        view = target.unconstrained(point.position, gradient=False)
        return self.kernel.with_defaults(point).trial(noise.normal, view, point)
