"""What targets without a density, and their kernels, have in common."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn

import jax
import numpy as np

from jaxmc.core.arrays import Array, PyTree, is_traced
from jaxmc.core.cache import Cache, catch_up
from jaxmc.core.errors import SamplingError
from jaxmc.core.info import Info
from jaxmc.core.kernel import require_start
from jaxmc.core.position import as_arrays
from jaxmc.core.random import Noise, NoiseShape
from jaxmc.core.target import Point, Target, TargetLike
from jaxmc.core.tuner import Tuner
from jaxmc.kernels.metropolis.random_walk import RandomWalk
from jaxmc.tuning.intractable import SimulationTuner


class SimulatedTarget(Target):
    """A posterior that is known only through simulations of its data."""

    function: ClassVar[None] = None  # type: ignore[misc]
    args: tuple[Any, ...] = dataclasses.field(default=(), kw_only=True)
    constraints: PyTree = dataclasses.field(default=None, kw_only=True)
    log_prior: Callable[..., Any]

    why_no_derivative: ClassVar[str]
    why_no_density: ClassVar[str]

    def __call__(self, position: PyTree) -> NoReturn:
        raise SamplingError(self.why_no_density)

    @property
    def prior(self) -> Target:
        return Target(self.log_prior, self.args, self.constraints)

    @property
    def known(self) -> Target:
        """The part of the log density that can be computed."""
        return self.prior

    def guide(self, position: PyTree) -> Target | None:
        """A rough stand-in for the posterior that needs no simulation, if there is one."""
        return None


class SimulatingKernel(RandomWalk):
    """A random walk whose accept step rests on a simulation at the proposal.

    Attributes:
        stage: The `Stage` of the run. Only warm-up sets it.
    """

    stage: Any = dataclasses.field(default=None, kw_only=True, repr=False)

    target_type: ClassVar[type[SimulatedTarget]]
    tuner_type: ClassVar[Any] = SimulationTuner

    @property
    def cache(self) -> Cache:
        return Cache.DENSITY  # the runner would probe the density along any coordinates

    def state_at(self, target: Any, point: Point) -> Any:
        """The first state, from a point of `target.known`."""
        raise NotImplementedError

    def decide(
        self, noise: Noise, target: Any, state: Any, proposal: Point, known_ratio: Array
    ) -> tuple[Any, Info]:
        """Simulate at a proposal, and accept or reject it.

        `known_ratio` is the log Hastings ratio of `target.known`, for any way of proposing.
        """
        raise NotImplementedError

    def conform(self, target: Target, position: PyTree) -> PyTree:
        if not isinstance(target, self.target_type):
            raise SamplingError(
                f"{type(self).__name__} simulates data, so its target must be a jaxmc."
                f"{self.target_type.__name__} itself, and not a plain density or a block of one."
            )
        return super().conform(target, position)

    def init(self, target: TargetLike, position: PyTree) -> Any:
        require_start(self, position)
        simulated: Any = target
        point = Point(self.conform(simulated, position), None)
        return self.state_at(target, catch_up(Cache.COORDINATES, simulated.known, point)[0])

    def tuner(self) -> Tuner:
        return self.tuner_type(**vars(super().tuner()))

    def adopt(self, target: Target, point: Point) -> NoReturn:
        raise SamplingError(f"{type(self).__name__} cannot be a part of another kernel.")

    def noise_shape(self, target: Target, position: PyTree) -> NoiseShape:
        return super().noise_shape(target, position)._replace(words=2)

    def move(self, noise: Noise, target: Any, state: Point) -> tuple[Point, Info]:
        kernel, view = self.with_defaults(state), target.known.unconstrained(state.position, False)
        return kernel.decide(noise, target, state, *kernel.trial(noise.normal, view, state))


def as_data(data: Any) -> PyTree:
    """Observations as a pytree of arrays. A list of numbers, or a table, is one array."""

    def is_table(x: Any) -> bool:
        return isinstance(x, list) and not any(hasattr(y, "shape") for y in jax.tree.leaves(x))

    def convert(x: Any) -> Any:
        if isinstance(x, jax.Array) or is_traced(x) or type(x) is float:
            return x
        if (array := np.asarray(x)).dtype.kind not in "biuf":
            raise ValueError(f"data must hold numbers and numeric arrays; got {x!r:.80}.")
        return array

    data = jax.tree.map(convert, data, is_leaf=is_table)
    if not sum(map(np.size, jax.tree.leaves(data))):
        raise ValueError(f"data has no numbers in it: {data!r}.")
    return as_arrays(data)
