"""The interface of a Markov kernel."""

from typing import Any

import jax

from jaxmc.core.arrays import Array, PyTree
from jaxmc.core.info import Info
from jaxmc.core.position import as_arrays
from jaxmc.core.random import Noise, NoiseShape, noise_from_key
from jaxmc.core.struct import Struct
from jaxmc.core.target import Point, Target, TargetLike, as_target
from jaxmc.core.tuner import Tuner


class Kernel(Struct):
    """A Markov transition, written for one chain. Its numbers are pytree leaves.

    A subclass defines `step`, and draws from the key with `jax.random`. To get random numbers
    in bulk, which is several times faster on a cheap density, it defines `noise_shape` and
    `move` instead.
    """

    def __post_init__(self) -> None:
        self.validate()

    def validate(self) -> None:
        """Raise `ValueError` for a bad setting. It runs on construction, and again in `sample`."""

    def init(self, target: TargetLike, position: PyTree) -> Point:
        """The state of a chain that stands at `position`."""
        return as_target(target).evaluate(self.conform(position))

    def step(self, key: Array, target: TargetLike, state: Point) -> tuple[Point, Info]:
        """One transition. It is pure, so it works under `jit`, `vmap` and `lax.scan`."""
        return self.move(noise_from_key(key, self.noise_shape(state)), as_target(target), state)

    def conform(self, position: PyTree) -> PyTree:
        """The position as arrays, in the dtypes that this kernel's states have."""
        return as_arrays(position)

    def tuner(self) -> Tuner:
        """What warm-up does for this kernel. By default it only runs the chains."""
        return Tuner(self)

    def noise_shape(self, state: Point) -> NoiseShape:
        """How much noise `move` needs."""
        raise NotImplementedError(
            f"{type(self).__name__} must define step, or noise_shape and move."
        )

    def move(self, noise: Noise, target: Target, state: Point) -> tuple[Point, Info]:
        """One transition, from noise that is already drawn."""
        raise NotImplementedError


class _KeyedKernel(Kernel):
    kernel: Kernel

    def noise_shape(self, state: Point) -> NoiseShape:
        return NoiseShape(words=2)

    def move(self, noise: Noise, target: Target, state: Point) -> tuple[Point, Info]:
        result: Any = self.kernel.step(noise.key, target, state)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Info)):
            raise TypeError(
                f"{type(self.kernel).__name__}.step must return a state and a jaxmc.Info; "
                f"it returned {jax.tree.structure(result)}."
            )
        return result


def noise_driven(kernel: Kernel) -> Kernel:
    """A kernel whose `move` does what this one's `step` does, even if `step` was overridden."""
    return kernel if type(kernel).step is Kernel.step else _KeyedKernel(kernel)
