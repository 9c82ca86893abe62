"""Parallel tempering."""

import dataclasses
import functools
import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.core.arrays import Array, PyTree, lookup, namespace, take
from jaxmc.core.checks import require_choice
from jaxmc.core.devices import over_devices
from jaxmc.core.errors import Problem
from jaxmc.core.info import Info, summed, totals
from jaxmc.core.lanes import map_members
from jaxmc.core.layered import Ensemble, Members, copies, plain
from jaxmc.core.position import precision, size_of
from jaxmc.core.random import Noise, NoiseShape
from jaxmc.core.target import Target, TargetLike, as_target
from jaxmc.core.tuner import Tuner
from jaxmc.diagnostics.normalizers import stepping_stones
from jaxmc.kernels.tempering import swaps
from jaxmc.kernels.tempering.ladder import LadderKernel, cold_info
from jaxmc.tuning.ladder import LadderTuner
from jaxmc.tuning.spacing import swap_log_ratios

SWAPS = ("even-odd", "random")
_LEAST_SWAP_RATE, _LEAST_ROUND_TRIPS = 0.1, 10
_NOWHERE_YET, _COOLING, _HEATING = range(3)


class Replicas(Ensemble):
    """A state on each rung. It shows the cold one.

    Attributes:
        headings: `[rung]`, which end of the ladder each state is on its way to.
        round_trips: How many states have gone from the hot end to the cold end and back.
        is_odd: Whether the odd pairs try to swap next.
    """

    headings: Array
    round_trips: Array
    is_odd: Array

    is_pooled: ClassVar[bool] = False


class ParallelTempering(LadderKernel):
    """A chain on each rung, with swaps between neighbours (Geyer, 1991; Syed et al., 2022).

    It leaves the product of the rungs' laws invariant, and the draws are the cold rung's. A step
    costs one step of the inner kernel on each rung; swaps call no density. It does badly across a
    sudden change of phase, such as to a narrow mode that hot rungs do not feel. Its other settings
    are those of `LadderKernel`.

    `Result.estimates` has "betas", "swap_rates", "barrier" (the sum of the rejection rates),
    "round_trips" and "log_normalizers" (of each rung, less the cold one's). If the ladder begins
    at a known law, it has "log_evidence" and "log_evidence_mcse" too.

    Attributes:
        swaps: "even-odd" tries the even and the odd pairs in turn, so that states keep their
            direction. "random" is the classical, reversible choice of neighbours, which diffuses.
    """

    swaps: str = dataclasses.field(default="even-odd", kw_only=True)

    def validate(self) -> None:
        super().validate()
        require_choice("swaps", self.swaps, SWAPS)

    def conform(self, target: Target, position: PyTree) -> PyTree:
        if isinstance(position, Members):
            return position.conformed(lambda one: self.conform_one(target, one))
        return self.conform_one(target, position)

    def init(self, target: TargetLike, position: PyTree) -> Any:
        target = as_target(target)
        position = self.conform(target, position)
        betas, path = self.ladder(target, position), self.path(target)
        kernel = self.resolved(target, position).kernel
        members = jax.vmap(lambda beta, x: kernel.init(path.at(beta), x))(
            betas, copies(position, len(betas))
        )
        headings = jnp.full(len(betas), _NOWHERE_YET, jnp.int32)
        return Replicas(members, headings, jnp.int32(0), jnp.bool_(False))

    def tuner(self) -> Tuner:
        return LadderTuner(self)

    def noise_shape(self, target: Target, position: PyTree) -> NoiseShape:
        return NoiseShape.total(self._shapes(target, position), precision(plain(position)))

    def move(self, noise: Noise, target: Target, state: Any) -> tuple[Any, Info]:
        for_moves, for_draw, for_swaps = noise.shared_out(self._shapes(target, state.start))
        state, info = self.explore(for_moves, for_draw, target, state)
        state, slopes = self.exchange(for_swaps.uniform, target, state)
        extras = {"slopes": slopes, "round_trips": state.round_trips}
        return state, info.replace(log_density=state.shown.log_density, extras=extras)

    def explore(
        self, for_moves: Noise, for_draw: Noise, target: Target, state: Replicas
    ) -> tuple[Replicas, Info]:
        """Move each rung by itself. `Info.parts` has the inner kernels' own, `[rung, ...]`."""
        betas, drawn = self.ladder(target, state.start), self.drawn_rungs
        shared = self.resolved(target, state.position).kernel

        def move(kernel: Any, noise: Noise, beta: Array, member: Any) -> tuple[Any, Info]:
            return self.move_rung(kernel or shared, noise, target, beta, member)

        # A model that is tempered through its parameters lays out its own arrays.
        mapped: Any = jax.vmap(move)
        if not self.path(target).is_scaled:
            mapped = functools.partial(map_members, move, size=size_of(state.position))
        members, infos = over_devices(
            mapped,
            self.rung_kernels,
            for_moves.rows(len(betas) - drawn),
            betas[drawn:],
            jax.tree.map(lambda x: x[drawn:], state.members),
        )
        others = Info(**summed(infos))
        if drawn:
            hottest, cost = self.draw_rung(for_draw, target, take(state.members, 0))
            members = jax.tree.map(lambda x, xs: jnp.concatenate([x[None], xs]), hottest, members)
            others = Info(**totals(others, cost))
        info = cold_info(take(infos, -1), others)
        return state.replace(members=members), info.replace(parts=infos)

    def exchange(self, uniforms: Array, target: Target, state: Replicas) -> tuple[Replicas, Array]:
        """Try swaps. Returns the new state, and the `Path.slope` of each of its rungs."""
        betas, path = self.ladder(target, state.start), self.path(target)
        slopes = jax.vmap(path.slope)(state.members)
        if self.swaps == "random":
            order = swaps.random_neighbours(uniforms, betas, slopes)
        else:
            order = swaps.even_odd(uniforms, betas, slopes, state.is_odd)
        members, headings, slopes = jax.tree.map(
            lambda x: lookup(x, order),
            (state.members, state.headings, slopes),
        )
        rung = jnp.arange(len(betas))
        has_arrived = (rung == len(betas) - 1) & (headings == _COOLING)
        state = state.replace(
            members=jax.vmap(path.moved)(betas, members),
            headings=jnp.where(rung == 0, _COOLING, jnp.where(has_arrived, _HEATING, headings)),
            round_trips=state.round_trips + (headings[0] == _HEATING),
            is_odd=~state.is_odd & (len(betas) > 2),
        )
        return state, slopes

    def swap_noise(self, rungs: int, dtype: Any) -> NoiseShape:
        """What `exchange` needs."""
        return NoiseShape(uniforms=2 * rungs if self.swaps == "random" else rungs - 1, dtype=dtype)

    def estimates(self, target: Target, states: Any, info: Info) -> dict[str, Any]:
        slopes, trips, xp = info.extras["slopes"], info.extras["round_trips"], namespace(info)
        betas, one = self.ladder_of(target, states), take(states.position, 0)
        chances = xp.exp(xp.minimum(swap_log_ratios(betas, slopes), 0))
        rates = chances.mean((0, 1), float)  # NumPy's float32 sums stall after 2**24 draws
        return {
            "betas": betas,
            "swap_rates": rates,
            "barrier": (1 - rates).sum(),
            "round_trips": (trips[:, -1] - trips[:, 0]).sum(),
        } | self.normalizer_estimates(target, one, betas, *stepping_stones(betas, slopes))

    def findings(self, estimates: dict[str, Any]) -> list[Problem]:
        rates, betas, trips = (estimates[name] for name in ("swap_rates", "betas", "round_trips"))
        if rates[worst := np.argmin(rates)] < _LEAST_SWAP_RATE:
            # Rates near zero hide how much longer the ladder must be.
            wanted = max(2 * len(betas), math.ceil(3 * estimates["barrier"]))
            message = (
                f"The ladder is too short: the rungs at beta = {betas[worst]:.3g} and "
                f"{betas[worst + 1]:.3g} swap at a rate of {rates[worst]:.2g}."
            )
            return [Problem("short_ladder", message, f"Use {wanted} rungs or more.")]
        if trips < _LEAST_ROUND_TRIPS:
            message = (
                f"Only {trips} states went along the whole ladder and back, so the weights of "
                "separate modes may be wrong."
            )
            return [Problem("few_round_trips", message, "Draw more, or thin.")]
        return []

    def _shapes(self, target: Target, position: PyTree) -> list[NoiseShape]:
        rungs, one = self.num_rungs(position), plain(position)
        for_move, for_draw = self.rung_noise(target, one)
        for_moves = for_move.times(rungs - self.drawn_rungs)
        return [for_moves, for_draw, self.swap_noise(rungs, precision(one))]
