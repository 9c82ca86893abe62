"""The interface of a Markov kernel."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import jax

from jaxmc.core.arrays import AnyArray, Array, PyTree, namespace
from jaxmc.core.block import BlockKey
from jaxmc.core.cache import Cache, catch_up
from jaxmc.core.errors import Problem, SamplingError
from jaxmc.core.info import Breakdown, Info, totals
from jaxmc.core.keyed import with_flat_bits
from jaxmc.core.layered import Extended, start_of
from jaxmc.core.position import as_arrays
from jaxmc.core.random import Noise, NoiseShape, noise_from_key
from jaxmc.core.struct import Struct
from jaxmc.core.target import Point, Target, TargetLike, as_target
from jaxmc.core.ticking import Pace, Ticker
from jaxmc.core.tuner import Tuner


class Atom(NamedTuple):
    """A kernel that has no parts, with its place in a composite.

    Attributes:
        path: Its number among the parts of each composite around it, outermost first.
        blocks: The keys of the blocks that it is confined to, outermost first.
        share: The share of steps in which it runs.
    """

    kernel: "Kernel"
    path: tuple[int, ...] = ()
    blocks: tuple[BlockKey, ...] = ()
    share: float = 1.0


class Pilot(NamedTuple):
    """A run of another kernel that serves as a kernel's warm-up.

    Attributes:
        draws: How many steps it takes after its own warm-up.
        conclude: `conclude(tuned kernel, estimates, states)` gives the kernel to sample with, and
            the start of each chain.
    """

    kernel: "Kernel"
    draws: int
    conclude: Callable[[Any, dict[str, Any], Any], tuple["Kernel", PyTree]]


class Kernel(Struct):
    """A Markov transition, written for one chain. Its numbers are pytree leaves.

    A subclass defines `step`, and draws from the key with `jax.random`. To get random numbers
    in bulk, which is several times faster on a cheap density, it defines `noise_shape` and
    `move` instead.
    """

    # Whether it draws from a formula for one target, instead of reading the density it is handed.
    knows_target: ClassVar[bool] = False
    # Whether it can start from an `Extended` position, such as `Members`.
    takes_extended: ClassVar[bool] = False
    # The settings that a user may give as lists.
    array_fields: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        for name in self.array_fields:
            if (value := getattr(self, name, None)) is not None:
                vars(self)[name] = namespace(value).asarray(value)
        self.validate()

    def validate(self) -> None:
        """Raise `ValueError` for a bad setting. It runs on construction, and again in `sample`."""

    @property
    def cache(self) -> Cache:
        """How much of a `Point` it reads and keeps valid."""
        return Cache.DENSITY

    def init(self, target: TargetLike, position: PyTree) -> Point:
        """The state of a chain that stands at `position`."""
        target = as_target(target)
        require_start(self, position)
        point = Point(self.conform(target, position), None)
        return catch_up(max(self.cache, Cache.DENSITY), target, point)[0]

    def step(self, key: Array, target: TargetLike, state: Point) -> tuple[Point, Info]:
        """One transition. It is pure, so it works under `jit`, `vmap` and `lax.scan`."""
        target = as_target(target)
        noise = noise_from_key(key, self.noise_shape(target, start_of(state)))
        return self.move(noise, target, state)

    def resolved(self, target: Target, position: PyTree) -> Self:
        """The kernel with the parts whose default depends on the target. `sample` asks first."""
        return self

    def detached(self, position: PyTree) -> Self:
        """For one run, the kernel with users' functions as programs; see `program.detach`."""
        return self

    def conform(self, target: Target, position: PyTree) -> PyTree:
        """The position as arrays, in the dtypes that this kernel's states have."""
        return as_arrays(position)

    def tuner(self) -> Tuner:
        """What warm-up does for this kernel. By default it only runs the chains."""
        return Tuner(self)

    def noise_shape(self, target: Target, position: PyTree) -> NoiseShape:
        """How much noise `move` needs at positions shaped like this one."""
        raise NotImplementedError(
            f"{type(self).__name__} must define step, or noise_shape and move."
        )

    def move(self, noise: Noise, target: Target, state: Point) -> tuple[Point, Info]:
        """One transition, from noise that is already drawn."""
        raise NotImplementedError

    def ticker(self, target: Target, state: Point, pace: Pace) -> Ticker | None:
        """If steps vary in length: `move` in ticks, for states shaped like this one."""
        return None

    def visit(self, noise: Noise, target: Target, point: Point) -> tuple[Point, Info]:
        """One transition as a part of a composite, from a point that another kernel left.

        What is out of date in either point is `None`.
        """
        point, cost = catch_up(max(self.cache, Cache.DENSITY), target, point)
        state, info = self.move(noise, target, self.adopt(target, point))
        point = state if type(state) is Point else Point(state.position, state.log_density)
        return point, info.replace(**totals(cost, info))

    def adopt(self, target: Target, point: Point) -> Any:
        """This kernel's state at a point that is up to date. Composites call it at every visit."""
        if type(self).init is Kernel.init:
            return point
        state = self.init(target, point.position)
        if type(state) is not Point:
            raise TypeError(
                f"The state of {type(self).__name__} is not a Point, and a composite would reset "
                "it at every step. If it follows from the position alone, say so by defining "
                "adopt(target, point) to return it."
            )
        return state

    def atoms(self) -> list[Atom]:
        """The simple kernels that it is made of."""
        return [Atom(self)]

    def pilot(self, target: Target, position: PyTree) -> Pilot | None:
        """The run that `sample` makes in place of this kernel's warm-up, if there is one."""
        return None

    def estimates(self, target: Target, states: Any, info: Info) -> dict[str, Any]:
        """`Result.estimates`, from the last states `[chain, ...]` and the `Info` `[chain, draw]`.

        Outside a trace those are NumPy arrays.
        """
        return {}

    def findings(self, estimates: dict[str, Any]) -> list[Problem]:
        """What these estimates, as NumPy arrays, show to be doubtful about a run."""
        return []

    def notes(self, estimates: dict[str, Any]) -> list[str]:
        """What a reader should know about how the results were made. These are no faults."""
        return []

    def breakdown(self, states: Any) -> Breakdown | None:
        """Which chains' last states `[chain, ...]` show that the method could not go on."""
        return None

    def weights_for(self, values: AnyArray, log_weights: AnyArray) -> AnyArray:
        """The log weights with which to average each row of `[entry, n]`, from the raw `[n]`."""
        return log_weights


def require_kernel(kernel: Any) -> None:
    """Raise unless the argument `kernel` is one."""
    if not isinstance(kernel, Kernel):
        raise ValueError(f"kernel must be a Kernel, such as jaxmc.NUTS(); got {kernel!r}.")


def require_start(kernel: Kernel, position: PyTree) -> None:
    """Raise if the kernel has no use for this kind of start."""
    if isinstance(position, Extended) and not kernel.takes_extended:
        raise SamplingError(
            f"{type(kernel).__name__} cannot start from {type(position).__name__}. For a start for "
            "each chain, use PerChain."
        )


class VisitingKernel(Kernel):
    """A kernel that defines `visit` instead of `move`, since it can do without some evaluations."""

    def move(self, noise: Noise, target: Target, state: Point) -> tuple[Point, Info]:
        point, info = self.visit(noise, target, state)
        state, cost = catch_up(max(self.cache, Cache.DENSITY), target, point)
        return state, info.replace(log_density=state.log_density, **totals(cost, info))


class _KeyedKernel(Kernel):
    kernel: Kernel

    @property
    def cache(self) -> Cache:
        return self.kernel.cache

    def adopt(self, target: Target, point: Point) -> Any:
        return self.kernel.adopt(target, point)

    def noise_shape(self, target: Target, position: PyTree) -> NoiseShape:
        return NoiseShape(words=2)

    def move(self, noise: Noise, target: Target, state: Point) -> tuple[Point, Info]:
        return with_flat_bits(lambda: self._step(noise.key, target, state))

    def _step(self, key: Array, target: Target, state: Point) -> tuple[Point, Info]:
        result: Any = self.kernel.step(key, target, state)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Info)):
            raise TypeError(
                f"{type(self.kernel).__name__}.step must return a state and a jaxmc.Info; "
                f"it returned {jax.tree.structure(result)}."
            )
        return result


def noise_driven(kernel: Kernel) -> Kernel:
    """A kernel whose `move` does what this one's `step` does, even if `step` was overridden."""
    return kernel if type(kernel).step is Kernel.step else _KeyedKernel(kernel)
