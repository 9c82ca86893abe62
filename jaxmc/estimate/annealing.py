"""The kernel that `anneal` runs: any other kernel, under a falling temperature."""

from typing import Any, ClassVar, Self

import jax.numpy as jnp

from jaxmc.core.arrays import Array, PyTree, namespace, select
from jaxmc.core.cache import Cache
from jaxmc.core.errors import Problem, SamplingError
from jaxmc.core.info import Fault, Info
from jaxmc.core.kernel import Kernel, Pilot, noise_driven
from jaxmc.core.layered import Layered
from jaxmc.core.path import Path
from jaxmc.core.position import precision, size_of
from jaxmc.core.random import Noise, NoiseShape
from jaxmc.core.reweighted import require_general
from jaxmc.core.struct import Struct
from jaxmc.core.target import Target, TargetLike, as_target
from jaxmc.estimate.anneal_strides import Strides, with_atoms
from jaxmc.kernels.metropolis.random_walk import RandomWalk

_SCOUTING_STEPS = 16
# The default schedule spends this share of the steps on cooling by this factor.
_SEARCH_SHARE, _SEARCH_COOLING = 0.8, 1e-4
_COLDEST, _HOTTEST = 1e-25, 1e30


class Geometric(Struct):
    """Temperatures that fall by the same factor at each step."""

    hot: Any
    cold: Any

    def at(self, progress: Array, resolution: Array) -> Array:
        return self.hot ** (1 - progress) * self.cold**progress


class SearchThenQuench(Struct):
    """Slow cooling from `hot`, and then fast cooling down to the log density's rounding error."""

    hot: Any

    def at(self, progress: Array, resolution: Array) -> Array:
        cool = self.hot * _SEARCH_COOLING ** jnp.minimum(progress / _SEARCH_SHARE, 1)
        quenched = jnp.maximum(progress - _SEARCH_SHARE, 0) / (1 - _SEARCH_SHARE)
        return cool * jnp.minimum(resolution / cool, 1) ** quenched


class Cooling(Layered):
    """A chain under annealing. It shows the best state that it has seen.

    Attributes:
        peak: The user's log density at `best`.
        count: The steps so far.
    """

    current: Any
    best: Any
    peak: Any
    count: Any
    strides: Strides

    # A start need not have a gradient, because no chain has to stay there.
    gradient: ClassVar[None] = None

    @property
    def shown(self) -> Any:
        return self.best

    @property
    def log_density(self) -> Array:
        return self.peak


class Annealing(Kernel):
    """A step of `kernel` on `logdensity / temperature`. It leaves no density invariant.

    Attributes:
        schedule: A function of the step's number, `Geometric` or `SearchThenQuench`. `None` is the
            last, from a temperature that the pilot measures.
        steps: The length of the schedule.
        reach: How many times its usual value an open step size may grow to.
    """

    kernel: Kernel
    schedule: Any = None
    steps: Any = 1
    reach: Any = float("inf")

    def validate(self) -> None:
        require_general(self.kernel, self)

    @property
    def cache(self) -> Cache:
        # The runner refuses a density that rounding makes too coarse to sample, but not to climb.
        return Cache.POSITION

    def resolved(self, target: Target, position: PyTree) -> Self:
        return self.replace(kernel=self.kernel.resolved(target, position))

    def conform(self, target: Target, position: PyTree) -> PyTree:
        return self.kernel.conform(Path(target).at(1.0), position)

    def init(self, target: TargetLike, position: PyTree) -> Any:
        plain = Path(as_target(target)).at(1.0)
        state = self.kernel.init(plain, position)
        if isinstance(state, Layered):
            raise SamplingError(
                f"anneal cools one state in each chain, and {type(self.kernel).__name__} keeps "
                "rungs, members or weights of its own. Pass the kernel inside it."
            )
        strides = Strides.start(self.kernel, plain, state.position)
        return Cooling(state, state, state.log_density, jnp.int32(0), strides)

    def noise_shape(self, target: Target, position: PyTree) -> NoiseShape:
        return noise_driven(self.kernel).noise_shape(Path(target).at(1.0), position)

    def move(self, noise: Noise, target: Target, state: Any) -> tuple[Any, Info]:
        path, temperature = Path(target), self._temperature(state)
        # A model's own kernels are exact at zero. Any other needs the support, which zero forgets.
        beta = jnp.where(path.is_scaled & (temperature >= _HOTTEST), 0, 1 / temperature)
        # In equilibrium a state lies about half a temperature per entry below the peak. Far lower,
        # the chain is lost on a plateau or frozen in a poorer basin, and goes back to its best.
        depth = state.peak - path.untempered(state.current)
        is_lost = depth > temperature * (20 + 3 * size_of(state.position))
        current = path.moved(beta, select(is_lost, state.best, state.current))

        kernel, tempered = state.strides.applied(self.kernel), path.at(beta)
        current, info = noise_driven(kernel).move(noise, tempered, current)
        current = path.completed(kernel, beta, current)
        value = path.untempered(current)
        best, peak = select(value > state.peak, (current, value), (state.best, state.peak))
        strides = state.strides.learned(
            self.kernel, tempered, state.position, noise, info, self.reach
        )
        broken = int(Fault.NAN_DENSITY | Fault.INFINITE_DENSITY)
        return Cooling(current, best, peak, state.count + 1, strides), Info(
            log_density=value,
            faults=None if info.faults is None else info.faults & broken,
            num_gradients=info.num_gradients,
            extras={"best": peak, "temperature": temperature},
        )

    def pilot(self, target: Target, position: PyTree) -> Pilot | None:
        """A short walk that takes every move, to see how much a move changes the log density."""
        if self.schedule is not None:
            return None
        # On a flat density, any other real kernel would go as far as its caps allow.
        parts = [atom.kernel for atom in self.kernel.atoms()]
        parts = [RandomWalk() if part.cache >= Cache.COORDINATES else part for part in parts]
        dtype = precision(position)
        hottest = SearchThenQuench(dtype.type(float("inf")))
        scout = Annealing(with_atoms(self.kernel, parts), hottest, self.steps, 1.0)

        def conclude(_: Any, estimates: dict[str, Any], states: Any) -> tuple[Kernel, PyTree]:
            schedule = SearchThenQuench(estimates["typical_change"].astype(dtype))
            return self.replace(schedule=schedule), states.position

        return Pilot(scout, _SCOUTING_STEPS, conclude)

    def estimates(self, target: Target, states: Any, info: Info) -> dict[str, Any]:
        xp, best = namespace(info), info.extras["best"].max(0)
        values = info.log_density
        changes = xp.abs(xp.diff(values, axis=1, prepend=values[:, :1])).ravel()
        moves = xp.sum(changes > 0)
        ranked = xp.sort(xp.where(changes > 0, changes, xp.inf))
        late_gain = best[-1] - best[-1 - len(best) // 20]
        return {
            "typical_change": xp.where(moves > 0, ranked[3 * moves // 4], 1),
            "late_gain": late_gain / xp.maximum(best[-1] - best[0], xp.abs(best[-1]) + _COLDEST),
        }

    def findings(self, estimates: dict[str, Any]) -> list[Problem]:
        if not estimates["late_gain"] > 0.01:
            return []
        message = "The best log density was still rising fast in the last twentieth of the steps."
        advice = "Run more steps. If it never settles, check its sign: anneal maximises it."
        return [Problem("still_rising", message, advice)]

    def _temperature(self, state: Cooling) -> Array:
        dtype = state.peak.dtype
        resolution = jnp.maximum(jnp.finfo(dtype).eps * jnp.abs(state.peak), _COLDEST)
        if callable(self.schedule):
            temperature = self.schedule(state.count)
        else:
            progress = jnp.minimum(state.count / jnp.maximum(self.steps - 1, 1), 1)
            temperature = self.schedule.at(progress.astype(dtype), resolution)
        # Below the rounding error every temperature acts as zero does, so none need be zero.
        return jnp.clip(temperature, resolution / 16, _HOTTEST).astype(dtype)
