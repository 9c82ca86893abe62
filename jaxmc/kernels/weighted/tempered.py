"""Simulated tempering whose rung moves are weighted."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.core.arrays import AnyArray, Array, PyTree, is_traced, namespace
from jaxmc.core.checks import require
from jaxmc.core.errors import Problem
from jaxmc.core.info import Info
from jaxmc.core.kernel import Kernel, Pilot
from jaxmc.core.position import precision
from jaxmc.core.random import Noise, choose
from jaxmc.core.target import Target, TargetLike
from jaxmc.kernels.tempering.simulated import AtRung, OnLadder, SimulatedTempering
from jaxmc.kernels.weighted.base import WeightedKernel

# The share of swaps that neighbours on a learned ladder would refuse.
_GAP = 0.4


class WeightedAtRung(AtRung):
    """A start with a weight, from which a run goes on: `PerChain(result.state.start)`."""

    log_w: Any


class WeightedOnLadder(OnLadder):
    """A state, its rung and its weight. Only on the cold rung does the weight count.

    Attributes:
        next_rung: Where the last rung move leads. It takes effect in the next step, so that a
            draw comes after an ordinary move. Its weight then says less about its value, and
            truncating that weight biases less.
        next_log_w: The log weight that goes with it.
    """

    log_w: Any
    next_rung: Any
    next_log_w: Any
    is_capped: Any

    @property
    def start(self) -> AtRung:
        return WeightedAtRung(self.position, self.rung, self.log_w)

    @property
    def log_weight(self) -> Any:
        return super().log_weight + self.log_w


class TemperedDynamicWeighting(WeightedKernel, SimulatedTempering):
    """Simulated tempering with R-type moves between rungs (Liang and Wong, 1999).

    It keeps state and rung correctly weighted for any `log_constants`. A large weight carries the
    chain over gaps in the ladder that Metropolis would rarely cross. A step costs one step of the
    inner kernel, which leaves the weight alone. `Result.mean` truncates the weights, at a small
    bias, so where `SimulatedTempering` crosses its ladder freely, that is the better choice. Its
    other settings, and its warm-up, are those of `SimulatedTempering` and `WeightedKernel`.

    `Result.estimates` has "betas", "rung_shares", "crossings", "weight_spread" and
    "capped_share". `Info.extras` has each step's "rung" and its "log_weight" on that rung.

    Attributes:
        rung_proposal: `[rung, rung]`, each row the chances of proposing the rungs from one of
            them. `None` proposes either neighbour, and at an end the only one.
    """

    rung_proposal: Any = dataclasses.field(default=None, kw_only=True)

    array_fields: ClassVar[tuple[str, ...]] = ("betas", "log_constants", "rung_proposal")

    def validate(self) -> None:
        super().validate()
        if (chances := self.rung_proposal) is None:
            return
        if chances.shape != (self.rungs if self.betas is None else len(self.betas),) * 2:
            raise ValueError(
                "rung_proposal needs betas or rungs, and a row and a column for each rung; got "
                f"shape {chances.shape}."
            )
        wanted = "rows of chances that sum to 1"
        require("rung_proposal", chances, wanted, lambda x: (x >= 0) & (abs(x.sum(1) - 1) < 1e-5))
        wanted = "able to undo each of its moves"
        require("rung_proposal", chances, wanted, lambda x: (x > 0) == (x.T > 0))

    def conform(self, target: Target, position: PyTree) -> PyTree:
        start = super().conform(target, position)
        if not isinstance(position, WeightedAtRung):
            return start
        log_w = namespace(position.log_w).asarray(position.log_w, precision(start.position))
        return WeightedAtRung(start.position, start.rung, log_w)

    def init(self, target: TargetLike, position: PyTree) -> Any:
        state = super().init(target, position)
        log_w = jnp.asarray(getattr(position, "log_w", 0), state.log_density.dtype)
        return WeightedOnLadder(
            **vars(state),
            log_w=log_w,
            next_rung=state.rung,
            next_log_w=log_w,
            is_capped=jnp.bool_(False),
        )

    def pilot(self, target: Target, position: PyTree) -> Pilot:
        rehearsal = super().pilot(target, position)

        def conclude(tuned: Any, estimates: dict[str, Any], states: Any) -> tuple[Kernel, PyTree]:
            kernel, starts = rehearsal.conclude(tuned, estimates, states)
            if self.rungs is None and self.betas is None and not is_traced(estimates):
                kernel = _coarsened(kernel, estimates["barrier"])
            return kernel, starts

        return rehearsal._replace(conclude=conclude)

    def move(self, noise: Noise, target: Target, state: Any) -> tuple[Any, Info]:
        state = state.replace(rung=state.next_rung, log_w=state.next_log_w)
        state, info = super().move(noise, target, state)
        extras = {name: info.extras[name] for name in ("rung", "crossings")}
        extras |= {"log_weight": state.log_w, "is_capped": state.is_capped}
        return state, info.replace(extras=extras)

    def change_rung(self, uniforms: Array, state: Any, log_ratio: Any) -> Any:
        chances = self.rung_proposal
        chances = neighbour_proposal(state.rungs) if chances is None else chances
        other, log_q_ratio = propose_rung(uniforms[1], chances, state.rung)
        decision = self.decide(uniforms[0], state.log_w, log_ratio(other) + log_q_ratio)
        return state.replace(
            next_rung=jnp.where(decision.accepted, other, state.rung),
            next_log_w=decision.log_weight,
            is_capped=decision.is_capped,
        )

    def estimates(self, target: Target, states: Any, info: Info) -> dict[str, Any]:
        xp, extras = namespace(info), info.extras
        cold = xp.where(extras["rung"] == states.rungs - 1, extras["log_weight"], -xp.inf)
        found = self.visit_estimates(target, states, info)
        return found | self.weight_estimates(cold, extras["is_capped"])

    def findings(self, estimates: dict[str, Any]) -> list[Problem]:
        return self.weight_findings(estimates) + super().findings(estimates)


def _coarsened(kernel: Any, barrier: float) -> Kernel:
    """The kernel on fewer of its rungs. Between close ones, a weight takes too long to fall."""
    gaps = len(kernel.betas) - 1
    places = np.linspace(0, gaps, 1 + int(np.clip(np.ceil(barrier / _GAP), 1, gaps)))
    kept, drawn = places.round().astype(int), kernel.drawn_rungs
    return kernel.replace(
        betas=np.asarray(kernel.betas)[kept],
        log_constants=np.asarray(kernel.log_constants)[kept],
        rung_kernels=jax.tree.map(
            lambda x: np.asarray(x)[kept[drawn:] - drawn], kernel.rung_kernels
        ),
    )


def neighbour_proposal(rungs: int) -> np.ndarray:
    """The chances of a move to an adjacent rung, which from either end is inwards."""
    moves = np.eye(rungs, k=1) + np.eye(rungs, k=-1) if rungs > 1 else np.ones((1, 1))
    return moves / moves.sum(1, keepdims=True)


def propose_rung(uniform: Array, chances: AnyArray, rung: Array) -> tuple[Array, Array]:
    """A rung from one row of the chances, and `log q(back) - log q(forth)`."""
    chances = jnp.asarray(chances, uniform.dtype)
    other = choose(uniform, chances[rung])
    return other, jnp.log(chances[other, rung] / chances[rung, other])
