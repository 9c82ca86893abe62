"""The build-up ladder, whose rungs hold tours of more and more cities."""

import dataclasses
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np

from jaxmc.core.accept import METROPOLIS
from jaxmc.core.arrays import Array, PyTree, namespace, select
from jaxmc.core.cache import Cache
from jaxmc.core.checks import count, require
from jaxmc.core.errors import Problem, SamplingError
from jaxmc.core.info import Info
from jaxmc.core.layered import Layered, plain
from jaxmc.core.position import precision
from jaxmc.core.random import Noise, NoiseShape
from jaxmc.core.struct import static
from jaxmc.core.target import Point, Target, TargetLike
from jaxmc.core.tuner import Stage, Tuner, Window
from jaxmc.kernels.tempering.simulated import AtRung, rung_shares
from jaxmc.kernels.weighted.base import WeightedKernel
from jaxmc.kernels.weighted.tempered import neighbour_proposal, propose_rung
from jaxmc.tours.insertion import partial_length, resized, restricted
from jaxmc.tours.model import as_salesman, spacing
from jaxmc.tours.two_opt import TwoOpt, try_reversals

_FIRST_SIZE, _BLOCK, _MOST_GAPS = 10, 5, 12


class PartialTour(Layered):
    """A tour of one rung's cities, with its weight. Below the top rung it is not a draw.

    Attributes:
        point: The tour, followed by the other cities in order, and the start's log density.
        last_top: The tour when it was last at the top rung.
    """

    point: Point
    rung: Array
    log_w: Array
    last_top: Array
    rungs: int = static()

    @property
    def shown(self) -> Point:
        return self.point

    @property
    def log_weight(self) -> Array:
        return jnp.where(self.rung == self.rungs - 1, self.log_w, -jnp.inf)


class BuildUp(WeightedKernel):
    """Weighted moves between tours of more and fewer cities (after Wong and Liang, 1997).

    It keeps the tours of a `Salesman` correctly weighted. Cities are added in the order of their
    numbers, so number them by `build_order`. A step is one R-type move to a neighbouring rung, at
    the cost of a pass over the tour for each city that it adds or removes, and one step of
    `TwoOpt`. Shedding cities frees a tour from a poor outline. The way back takes about the
    square of the number of rungs, in steps, so it does badly with many. Its other settings are
    those of `WeightedKernel`.

    Attributes:
        sizes: The number of cities at each rung, rising to all. `None` goes up from 10 by 5, or
            by more if that would take over 12 steps.
        heating: Each rung's temperature as a multiple of the target's, or 1 for all. `None`
            follows the distance between neighbouring cities, so that no rung is frozen.
        tries: As for `TwoOpt`.
        log_constants: The guess at each rung's log normaliser. `None` is learned in warm-up, less
            that of the first rung.
        is_weighted: Warm-up clears it, to learn from ordinary Metropolis moves.
    """

    sizes: Any = static(default=None)
    _: dataclasses.KW_ONLY
    heating: Any = None
    tries: int | None = static(default=None, kw_only=True)
    log_constants: Any = None
    is_weighted: Any = dataclasses.field(default=True, repr=False)

    takes_extended: ClassVar[bool] = True
    array_fields: ClassVar[tuple[str, ...]] = ("heating", "log_constants")

    def __post_init__(self) -> None:
        if self.sizes is not None:
            sizes = tuple(count("Each of sizes", size) for size in np.atleast_1d(self.sizes))
            vars(self).update(sizes=sizes)
        super().__post_init__()

    def validate(self) -> None:
        super().validate()
        TwoOpt(self.tries)
        require("sizes", self.sizes, "two or more, rising", lambda x: len(x) > 1 and np.diff(x) > 0)
        if self.heating is not None and self.heating.shape not in ((), np.shape(self.sizes)):
            raise ValueError("heating needs sizes, and one entry for each of them.")
        wanted = "positive, and 1 at the top rung"
        require(
            "heating", self.heating, wanted, lambda x: (x > 0) & (x < np.inf) & (x.flat[-1] == 1)
        )
        require("log_constants", self.log_constants, "finite", np.isfinite)
        if self.log_constants is not None and self.log_constants.shape != np.shape(self.sizes):
            raise ValueError("log_constants needs sizes, and one entry for each of them.")

    @property
    def cache(self) -> Cache:
        return Cache.POSITION

    def resolved(self, target: Target, position: PyTree) -> Self:
        model, sizes = as_salesman(target, self), self._sizes(target)
        if self.heating is not None:
            return self.replace(sizes=sizes)
        xp = namespace(model)
        distances = xp.asarray(model.distances)
        gaps = xp.stack([spacing(distances[:size, :size]) for size in sizes])
        return self.replace(sizes=sizes, heating=gaps / gaps[-1])

    def conform(self, target: Target, position: PyTree) -> PyTree:
        model, rungs = as_salesman(target, self), len(self._sizes(target))
        if not isinstance(position, AtRung):
            return model.conform(position)
        return position.conformed(model.conform, rungs)

    def init(self, target: TargetLike, position: PyTree) -> Any:
        model = as_salesman(target, self)
        position, sizes = self.conform(model, position), self._sizes(model)
        rung = jnp.int32(position.rung if isinstance(position, AtRung) else len(sizes) - 1)
        tour = jnp.asarray(plain(position))
        point = Point(restricted(tour, jnp.array(sizes, jnp.int32)[rung]), model(tour))
        return PartialTour(point, rung, jnp.zeros_like(point.log_density), tour, len(sizes))

    def tuner(self) -> Tuner:
        return ConstantsTuner(self) if self.log_constants is None else Tuner(self)

    def noise_shape(self, target: Target, position: PyTree) -> NoiseShape:
        return NoiseShape.total(self._shapes(target, plain(position)), precision(position))

    def move(self, noise: Noise, target: Target, state: Any) -> tuple[Any, Info]:
        model, rung = as_salesman(target, self), state.rung
        sizes, heating = (
            jnp.array(self._sizes(model), jnp.int32),
            self.resolved(model, None).heating,
        )
        factors = jnp.broadcast_to(1 / heating, sizes.shape).astype(state.log_w.dtype)
        own, for_cities, for_tries = noise.shared_out(self._shapes(model, state.position))
        constants = jnp.zeros(len(sizes)) if self.log_constants is None else self.log_constants
        constants = jnp.asarray(constants, state.log_w.dtype)

        other, log_q_ratio = propose_rung(own.uniform[0], neighbour_proposal(len(sizes)), rung)
        lower, upper = jnp.minimum(rung, other), jnp.maximum(rung, other)
        # The smaller tour changes its temperature, and cities come and go at that of the larger.
        tour, work = resized(
            for_cities.uniform,
            model.scaled(factors[upper]),
            state.position,
            sizes[rung],
            sizes[other],
        )
        smaller = jnp.where(other > rung, state.position, tour)
        length = partial_length(model.distances, smaller, sizes[lower])
        work += model.scaled(factors[other] - factors[rung]).log_weight(length)
        log_ratio = work + constants[rung] - constants[other] + log_q_ratio
        decision = self.decide(own.uniform[1], state.log_w, log_ratio)
        accepted, log_w = select(
            self.is_weighted,
            (decision.accepted, decision.log_weight),
            (own.uniform[1] < METROPOLIS(log_ratio), state.log_w),
        )
        tour, now = select(accepted, (tour, other), (state.position, rung))
        tour, rate = try_reversals(for_tries, model.scaled(factors[now]), tour, sizes[now])

        last_top = jnp.where(now == len(sizes) - 1, tour, state.last_top)
        state = PartialTour(state.point.replace(position=tour), now, log_w, last_top, len(sizes))
        crossing = lower + (other < rung) * (len(sizes) - 1)  # the gaps upwards, then downwards
        extras = {"rung": now, "log_weight": log_w, "is_capped": decision.is_capped}
        extras |= {"crossing": crossing, "work": work, "last_top": last_top}
        return state, Info(rate, accepted, extras=extras)

    def estimates(self, target: Target, states: Any, info: Info) -> dict[str, Any]:
        xp, extras = namespace(info), info.extras
        top = xp.where(extras["rung"] == states.rungs - 1, extras["log_weight"], -xp.inf)
        shares = rung_shares(extras["rung"], states.rungs)
        return self.weight_estimates(top, extras["is_capped"]) | {"rung_shares": shares}

    def findings(self, estimates: dict[str, Any]) -> list[Problem]:
        return self.weight_findings(estimates)

    def _sizes(self, target: Target) -> tuple[int, ...]:
        cities = as_salesman(target, self).size
        if self.sizes is None and cities > 1:
            first = min(_FIRST_SIZE, cities // 2)
            block = max(_BLOCK, -(-(cities - first) // _MOST_GAPS))
            return (*range(first, cities, block), cities)
        if self.sizes is None or self.sizes[-1] != cities:
            raise SamplingError(f"sizes must rise to all {cities} cities; got {self.sizes}.")
        return self.sizes

    def _shapes(self, target: Target, tour: Array) -> list[NoiseShape]:
        block, dtype = int(np.diff(self._sizes(target)).max()), precision(tour)
        return [
            NoiseShape(uniforms=2, dtype=dtype),
            NoiseShape(uniforms=block, dtype=dtype),
            TwoOpt(self.tries).noise_shape(target, tour),
        ]


class ConstantsTuner(Tuner):
    """Learns each ratio of normalisers from the proposals in both directions across its gap.

    With `W` the work of a proposal, the ratio is `E exp(W / 2)` from below over that from above.
    `E exp(W)` from below is exact too, but rests on rare proposals when it is cold.

    Attributes:
        log_means: Of `exp(W / 2)`: `[2, gap]`, from below and from above. NaN before the first.
        counts: How many proposals each holds.
    """

    log_means: Any = None
    counts: Any = None

    def default_length(self, states: Point) -> int:
        return max(2000, 8 * len(self.kernel.sizes) ** 2)

    def begin(self, seed: Array, target: Target, states: Any, exact: bool) -> tuple[Self, PyTree]:
        counts = jnp.zeros((2, states.rungs - 1), states.log_w.dtype)
        tuner = self.replace(log_means=counts * jnp.nan, counts=counts)._applied()
        return tuner, AtRung(states.position, states.rung * exact)

    def entering(self, window: Window) -> Self:
        is_weighted = jnp.asarray(window.stage == int(Stage.SAMPLE))
        return self.replace(kernel=self.kernel.replace(is_weighted=is_weighted))

    def after_step(self, info: Info) -> Self:
        is_own = info.extras["crossing"] == np.arange(self.counts.size).reshape(2, -1, 1)
        terms = jnp.where(is_own, info.extras["work"] / 2, -jnp.inf)
        old = jnp.where(self.counts > 0, self.log_means + jnp.log(self.counts), -jnp.inf)
        top = jnp.maximum(terms.max(-1), old)
        total = jnp.exp(terms - top[..., None]).sum(-1) + jnp.exp(old - top)
        counts = self.counts + is_own.sum(-1)
        log_means = jnp.where(counts > 0, top + jnp.log(total / counts), self.log_means)
        return self.replace(log_means=log_means, counts=counts)._applied()

    def after_window(self, target: Target, states: Point, window: Window) -> Self:
        # Early tours are far from equilibrium.
        return self.replace(counts=self.counts * (window.stage > int(Stage.LAST_ROUGH)))

    def finish(self, given: Any) -> Any:
        return given.replace(log_constants=self.kernel.log_constants)

    def _applied(self) -> Self:
        halves = self.log_means * np.array([[1], [-1]], self.counts.dtype)
        ratios = jnp.nan_to_num(2 * jnp.nanmean(halves, 0))
        constants = jnp.cumsum(jnp.pad(ratios, (1, 0)))
        return self.replace(kernel=self.kernel.replace(log_constants=constants))
