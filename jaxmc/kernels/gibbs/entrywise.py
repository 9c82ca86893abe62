"""Sweeps over the entries of a position, one at a time, in one compiled loop."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxmc.core.arrays import Array, PyTree
from jaxmc.core.block import Block
from jaxmc.core.cache import Cache
from jaxmc.core.info import Info
from jaxmc.core.kernel import Kernel, noise_driven
from jaxmc.core.lockstep import repeat
from jaxmc.core.position import as_arrays, precision, size_of, widened
from jaxmc.core.random import Noise, NoiseShape
from jaxmc.core.target import Point, Target


class _EntryTarget(Target):
    """A target as a density of one entry, whose place in its leaf may be traced."""

    function: Target
    leaf: Any = None
    index: Any = None
    rest: PyTree = None

    def __call__(self, position: PyTree) -> Array:
        return self.with_terms(position)[0]

    def with_terms(self, position: PyTree) -> tuple[Array, PyTree]:
        point = self.function.evaluate(self.put(position))
        return point.log_density, point.terms

    def logdensity(self, point: Point) -> Array:
        return self.function.logdensity(point)

    def whole(self, position: PyTree) -> PyTree:
        return self.function.whole(self.put(position))

    def get(self) -> Array:
        return lax.dynamic_index_in_dim(self._array.ravel(), self.index, keepdims=False)

    def put(self, value: Array) -> PyTree:
        flat = lax.dynamic_update_index_in_dim(self._array.ravel(), value, self.index, 0)
        return self.leaf.put(self.rest, [flat.reshape(self._array.shape)])

    @property
    def _array(self) -> Array:
        return jnp.asarray(self.leaf.get(self.rest)[0])


class EntrywiseKernel(Kernel):
    """The base of kernels that visit every entry in turn, each with its own decision."""

    def entry_noise(self, dtype: Any) -> NoiseShape:
        """How much noise one entry needs."""
        return NoiseShape(uniforms=1, dtype=dtype)

    def move_entry(
        self, noise: Noise, target: Target, state: Point, number: Array
    ) -> tuple[Point, Info]:
        """One transition of a scalar, which is entry `number` of the flattened position."""
        raise NotImplementedError

    def noise_shape(self, target: Target, position: PyTree) -> NoiseShape:
        dtype = precision(position)
        return self.entry_noise(dtype).times(size_of(position))._replace(dtype=dtype)

    def move(self, noise: Noise, target: Target, state: Point) -> tuple[Point, Info]:
        sizes = [x.size for x in jax.tree.leaves(state.position)]
        rows = noise.rows(sum(sizes))

        def visit(leaf: int, index: Array, carry: tuple[Point, Array, Array]) -> tuple[Any, ...]:
            (state, rates, faults), number = carry, sum(sizes[:leaf]) + index
            entry = _EntryTarget(
                target, target.args, None, Block.of_leaves([leaf]), index, state.position
            )
            own = jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, number, 0, False), rows)
            point, info = self.move_entry(own, entry, state.at(entry.get()), number)
            rate = 1 if info.acceptance_rate is None else info.acceptance_rate
            faults |= 0 if info.faults is None else info.faults
            return point.at(entry.put(point.position)), rates + rate, faults

        carry = (state, jnp.zeros_like(state.log_density), jnp.int32(0))
        for leaf, size in enumerate(sizes):
            carry = repeat(size, functools.partial(visit, leaf), carry)
        state, rates, faults = carry
        return state, Info(rates / sum(sizes), log_density=state.log_density, faults=faults)


class Entrywise(EntrywiseKernel):
    """A kernel for one scalar, applied to every entry in turn (Metropolis et al., 1953).

    It leaves the target invariant, but the fixed order makes it irreversible, and can make it
    reducible if the kernel always accepts. A step costs one step of the kernel for each entry.
    Unlike a `Gibbs` block for each entry, it compiles in a time that does not grow with their
    number. Nothing is tuned.

    Attributes:
        kernel: Such as `MetropolisHastings`. Its position is one entry.
    """

    kernel: Kernel

    def validate(self) -> None:
        if not isinstance(self.kernel, Kernel) or any(
            atom.kernel.cache != Cache.DENSITY for atom in self.kernel.atoms()
        ):
            raise ValueError(
                "Entrywise takes a kernel that proposes in the user's own space, such as "
                f"MetropolisHastings; got {self.kernel!r}. CoordinateWalk and Slice are the tuned "
                "kernels that move one real coordinate at a time."
            )
        self.kernel.validate()

    @property
    def knows_target(self) -> bool:  # type: ignore[override]
        return any(atom.kernel.knows_target for atom in self.kernel.atoms())

    def conform(self, target: Target, position: PyTree) -> PyTree:
        def like(leaf: Array) -> Array:
            return self.kernel.conform(target, jnp.zeros((), leaf.dtype))

        position = as_arrays(position)
        return widened(position, jax.eval_shape(lambda x: jax.tree.map(like, x), position))

    def entry_noise(self, dtype: Any) -> NoiseShape:
        return noise_driven(self.kernel).noise_shape(Target(jnp.sum), jnp.zeros((), dtype))

    def move_entry(
        self, noise: Noise, target: Target, state: Point, number: Array
    ) -> tuple[Point, Info]:
        return noise_driven(self.kernel).visit(noise, target, state)
