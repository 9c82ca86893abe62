"""Simulated tempering."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.core.accept import METROPOLIS
from jaxmc.core.arrays import AnyArray, Array, PyTree, namespace, select, take
from jaxmc.core.checks import require
from jaxmc.core.errors import Problem, SamplingError
from jaxmc.core.info import Info, totals
from jaxmc.core.kernel import Kernel, Pilot
from jaxmc.core.layered import Extended, Layered, Members, plain
from jaxmc.core.position import precision
from jaxmc.core.random import Noise, NoiseShape
from jaxmc.core.struct import static
from jaxmc.core.target import Target, TargetLike, as_target
from jaxmc.diagnostics.normalizers import from_rung_chances
from jaxmc.kernels.tempering.ladder import LadderKernel, cold_info
from jaxmc.kernels.tempering.parallel import ParallelTempering

_PILOT_DRAWS = 1000
_LEAST_SHARE, _LEAST_CROSSINGS = 0.1, 20


class AtRung(Extended):
    """A start on a chosen rung, counted from the hot end. Other starts are on the cold rung."""

    position: PyTree
    rung: Any

    @property
    def stacked(self) -> PyTree:
        return jax.tree.map(lambda x: namespace(x).asarray(x)[None], self.position)

    def conformed(self, conform: Callable[[PyTree], PyTree], rungs: int) -> "AtRung":
        """This start on a ladder of so many rungs, with `conform` applied to its position."""
        rung = namespace(self.rung).asarray(self.rung)
        require("rung", rung, f"from 0 to {rungs - 1}", lambda x: np.isin(x, range(rungs)))
        return AtRung(conform(self.position), rung.astype(np.int32))


class OnLadder(Layered):
    """One state and its rung. Off the cold rung, a draw has no weight.

    Attributes:
        is_odd: Whether the odd pairs of rungs are open next.
        last_end: The end of the ladder that it was last at.
        crossings: How often it has gone from one end to the other.
    """

    inner: Any
    rung: Array
    is_odd: Array
    last_end: Array
    crossings: Array
    rungs: int = static()

    @property
    def shown(self) -> Any:
        return self.inner

    @property
    def start(self) -> AtRung:
        return AtRung(self.position, self.rung)

    @property
    def log_weight(self) -> Any:
        return jnp.where(self.rung == self.rungs - 1, jnp.zeros_like(self.log_density), -jnp.inf)


class SimulatedTempering(LadderKernel):
    """One chain that walks up and down the ladder (Marinari and Parisi, 1992).

    It leaves the joint law of state and rung invariant for any `log_constants`. Every step is
    recorded, with no weight off the cold rung. A step costs one step of the inner kernel, and one
    draw of the reference if there is one. The chain keeps its direction until a move is refused.
    Its warm-up is a run of `ParallelTempering`, which sets the ladder, kernels and constants. It
    does badly where that does. Its other settings are those of `LadderKernel`.

    `Result.estimates` has "betas", "rung_shares", "crossings" and "log_normalizers", and
    "log_evidence" and "log_evidence_mcse" if the ladder begins at a known law.

    Attributes:
        log_constants: The guess at each rung's log normaliser. A rung is visited in proportion to
            its true normaliser over the guess. `None` is learned, or zero without warm-up.
    """

    log_constants: Any = dataclasses.field(default=None, kw_only=True)

    array_fields: ClassVar[tuple[str, ...]] = ("betas", "log_constants")

    def validate(self) -> None:
        super().validate()
        require("log_constants", self.log_constants, "finite", np.isfinite)
        if self.log_constants is not None and self.log_constants.shape != np.shape(self.betas):
            raise ValueError("log_constants needs betas, and one entry for each of them.")

    def conform(self, target: Target, position: PyTree) -> PyTree:
        if isinstance(position, Members):
            raise SamplingError(f"{type(self).__name__} has one state, so it takes no Members.")
        if not isinstance(position, AtRung):
            return self.conform_one(target, position)
        return position.conformed(lambda x: self.conform_one(target, x), self.num_rungs(position))

    def init(self, target: TargetLike, position: PyTree) -> Any:
        target = as_target(target)
        position = self.conform(target, position)
        betas, kernel = self.ladder(target, position), self.resolved(target, position).kernel
        rung = jnp.int32(position.rung if isinstance(position, AtRung) else len(betas) - 1)
        inner = kernel.init(self.path(target).at(betas[rung]), plain(position))
        return OnLadder(inner, rung, jnp.bool_(False), rung, jnp.int32(0), len(betas))

    def pilot(self, target: Target, position: PyTree) -> Pilot:
        names = [field.name for field in dataclasses.fields(LadderKernel)]

        def conclude(tuned: Any, estimates: dict[str, Any], states: Any) -> tuple[Kernel, PyTree]:
            kernel = self.replace(**{name: getattr(tuned, name) for name in names})
            if self.log_constants is None:
                kernel = kernel.replace(log_constants=estimates["log_normalizers"])
            return kernel, states.position

        rehearsal = ParallelTempering().replace(**{name: getattr(self, name) for name in names})
        return Pilot(rehearsal, _PILOT_DRAWS, conclude)

    def noise_shape(self, target: Target, position: PyTree) -> NoiseShape:
        one = plain(position)
        return NoiseShape.total(self._shapes(target, one), precision(one))

    def move(self, noise: Noise, target: Target, state: Any) -> tuple[Any, Info]:
        for_move, for_draw, own = noise.shared_out(self._shapes(target, state.position))
        betas, path, rung = self.ladder(target, state.start), self.path(target), state.rung
        if self.rung_kernels is None:
            kernel = self.resolved(target, state.position).kernel
        else:
            row = jnp.maximum(rung - self.drawn_rungs, 0)
            kernel = jax.tree.map(lambda x: jnp.asarray(x)[row], self.rung_kernels)
        inner, info = self.move_rung(kernel, for_move, target, betas[rung], state.inner)
        others = info
        if self.drawn_rungs:
            drawn, cost = self.draw_rung(for_draw, target, state.inner)
            inner, others = select(rung == 0, drawn, inner), Info(**totals(info, cost))
        own_info = jax.tree.map(lambda x: x * (rung == state.rungs - 1), Info(**totals(info)))
        info = cold_info(own_info.replace(acceptance_rate=info.acceptance_rate), others)

        slope, constants = path.slope(inner), self._constants(betas)
        state = self.change_rung(
            own.uniform,
            state.replace(inner=inner),
            lambda to: (betas[to] - betas[rung]) * slope - constants[to] + constants[rung],
        )
        at_end = (state.rung == 0) | (state.rung == state.rungs - 1)
        state = state.replace(
            inner=path.moved(betas[state.rung], inner),
            last_end=jnp.where(at_end, state.rung, state.last_end),
            crossings=state.crossings + (jnp.abs(state.rung - state.last_end) == state.rungs - 1),
        )
        extras = {"rung": state.rung, "slope": slope, "crossings": state.crossings}
        return state, info.replace(log_density=state.log_density, extras=extras)

    def change_rung(self, uniforms: Array, state: Any, log_ratio: Any) -> Any:
        """Try another rung, with two uniforms. `log_ratio(rung)` is that of the joint density."""
        up = state.rung % 2 == state.is_odd
        other = jnp.clip(jnp.where(up, state.rung + 1, state.rung - 1), 0, state.rungs - 1)
        rung = jnp.where(uniforms[0] < METROPOLIS(log_ratio(other)), other, state.rung)
        return state.replace(rung=rung, is_odd=~state.is_odd & (state.rungs > 2))

    def estimates(self, target: Target, states: Any, info: Info) -> dict[str, Any]:
        found, one = self.visit_estimates(target, states, info), take(states.position, 0)
        betas, constants = found["betas"], self._constants(found["betas"])
        normalizers = from_rung_chances(betas, constants, info.extras["slope"])
        return found | self.normalizer_estimates(target, one, betas, *normalizers)

    def visit_estimates(self, target: Target, states: Any, info: Info) -> dict[str, Any]:
        """The ladder, and how the chains moved along it."""
        crossings = info.extras["crossings"]
        return {
            "betas": self.ladder_of(target, states),
            "rung_shares": rung_shares(info.extras["rung"], states.rungs),
            "crossings": (crossings[:, -1] - crossings[:, 0]).sum(),
        }

    def findings(self, estimates: dict[str, Any]) -> list[Problem]:
        shares, crossings = estimates["rung_shares"], estimates["crossings"]
        if shares[rare := np.argmin(shares)] * len(shares) < _LEAST_SHARE:
            beta = estimates["betas"][rare]
            message = f"The rung at beta = {beta:.3g} had only {shares[rare]:.2%} of the steps."
            advice = "Let warm-up learn log_constants, use more rungs, or draw more."
            return [Problem("uneven_rungs", message, advice)]
        if crossings < _LEAST_CROSSINGS:
            message = (
                f"The chains crossed the ladder only {crossings} times, so the weights of separate "
                "modes may be wrong."
            )
            return [Problem("few_round_trips", message, "Draw more, or use more rungs.")]
        return []

    def _constants(self, betas: Any) -> Any:
        xp = namespace(betas, self.log_constants)
        return (
            0 * betas if self.log_constants is None else xp.asarray(self.log_constants, betas.dtype)
        )

    def _shapes(self, target: Target, position: PyTree) -> list[NoiseShape]:
        return [
            *self.rung_noise(target, position),
            NoiseShape(uniforms=2, dtype=precision(position)),
        ]


def rung_shares(visited: AnyArray, rungs: int) -> AnyArray:
    """The share of the steps `[chain, draw]` that each rung had."""
    return (visited[..., None] == np.arange(rungs)).mean((0, 1))
