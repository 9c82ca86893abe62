"""Ready moves for bits, counts and labels. Each visits every entry of its position in turn."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmc.core.accept import Barker, Rule, accept_or_reject
from jaxmc.core.arrays import Array, PyTree, is_traced, select
from jaxmc.core.checks import count, require
from jaxmc.core.errors import SamplingError
from jaxmc.core.info import Info, faults_at
from jaxmc.core.lockstep import repeat
from jaxmc.core.position import as_arrays, size_of
from jaxmc.core.random import Noise, NoiseShape
from jaxmc.core.struct import static
from jaxmc.core.target import Point, Target
from jaxmc.core.tuner import Tuner
from jaxmc.kernels.gibbs.entrywise import EntrywiseKernel
from jaxmc.tuning.integer import IntegerStepTuner

_MAX_CATEGORIES = 4096


class BitFlip(EntrywiseKernel):
    """Propose to flip each entry, a boolean or a 0 or 1, in turn (Metropolis et al., 1953).

    It leaves the target invariant. A step costs one density call for each bit. It cannot cross
    between modes that differ in several bits at once.

    Attributes:
        rule: `Barker()` draws each bit from its exact conditional. `Metropolis()` flips more often,
            but between equal densities it always does, which can trap a sweep in a cycle.
    """

    rule: Rule = dataclasses.field(default=Barker(), kw_only=True)

    def conform(self, target: Target, position: PyTree) -> PyTree:
        return whole_numbers(self, position, 0, 1)

    def move_entry(
        self, noise: Noise, target: Target, state: Point, number: Array
    ) -> tuple[Point, Info]:
        proposal = target.evaluate((state.position == 0).astype(state.position.dtype))
        log_ratio = target.logdensity(proposal) - target.logdensity(state)
        return accept_or_reject(noise.uniform[0], log_ratio, proposal, state, self.rule)


class IntegerStep(EntrywiseKernel):
    """A walk on each integer in turn, with jumps of geometric length (Metropolis et al., 1953).

    It leaves the target invariant. A step costs one density call for each entry. The density must
    be `-inf` outside the support, or the entry must have a constraint. It mixes slowly if entries
    are strongly dependent, and cannot move those that a fixed total ties together.

    Attributes:
        step_size: Jumps have the length `1 + floor(step_size * E)` for a standard exponential `E`.
            One number, or one for each entry of the flattened position. `None` is tuned for each
            entry, or is 1 without warm-up.
    """

    step_size: Any = None

    def validate(self) -> None:
        require("step_size", self.step_size, "from 0 to 1e7", lambda x: (x >= 0) & (x <= 1e7))

    def conform(self, target: Target, position: PyTree) -> PyTree:
        position = whole_numbers(self, position, -np.inf, np.inf)
        if any(leaf.dtype == bool for leaf in jax.tree.leaves(position)):
            raise SamplingError("IntegerStep cannot move a boolean. Use BitFlip.")
        size = size_of(position)
        if np.size(self.step_size) not in (1, size):
            raise ValueError(f"step_size must have 1 or {size} entries; got {self.step_size}.")
        return position

    def tuner(self) -> Tuner:
        return IntegerStepTuner(self) if self.step_size is None else Tuner(self)

    def entry_noise(self, dtype: Any) -> NoiseShape:
        return NoiseShape(uniforms=3, dtype=dtype)

    def move_entry(
        self, noise: Noise, target: Target, state: Point, number: Array
    ) -> tuple[Point, Info]:
        (decision, sign, length), x = noise.uniform, state.position
        sizes = jnp.asarray(1 if self.step_size is None else self.step_size, length.dtype).ravel()
        # A lone size serves every entry, because the index is clamped.
        jump = 1 + jnp.floor(-lax.dynamic_index_in_dim(sizes, number, 0, False) * jnp.log(length))
        y = jnp.where(sign < 0.5, x - jump.astype(x.dtype), x + jump.astype(x.dtype))
        proposal = target.evaluate(y)
        log_ratio = target.logdensity(proposal) - target.logdensity(state)
        return accept_or_reject(decision, log_ratio, proposal, state)


class Enumerate(EntrywiseKernel):
    """Draw each entry, a label from 0 to `categories - 1`, from its exact conditional in turn.

    This is Gibbs sampling (Geman and Geman, 1984), and it leaves the target invariant. A step costs
    `categories - 1` density calls for each entry. For many labels that are independent given the
    rest, a `Conditional` draws them all at once. It cannot cross between modes that differ in
    several labels at once.

    Attributes:
        categories: The number of labels, up to 4,096.
    """

    categories: int = static()

    def validate(self) -> None:
        count("categories", self.categories, 1, _MAX_CATEGORIES)

    def conform(self, target: Target, position: PyTree) -> PyTree:
        position = whole_numbers(self, position, 0, self.categories - 1)
        for leaf in jax.tree.leaves(position):
            if np.asarray(self.categories - 1).astype(leaf.dtype) != self.categories - 1:
                raise SamplingError(f"{leaf.dtype} cannot hold {self.categories} categories.")
        return position

    def entry_noise(self, dtype: Any) -> NoiseShape:
        return NoiseShape(uniforms=self.categories - 1, dtype=dtype)

    def move_entry(
        self, noise: Noise, target: Target, state: Point, number: Array
    ) -> tuple[Point, Info]:
        def offer(i: Array, carry: tuple[Point, Array, Array]) -> tuple[Point, Array, Array]:
            """Each label replaces the one held with its share of the mass seen so far."""
            held, log_mass, faults = carry
            label = (state.position.astype(jnp.int32) + 1 + i) % self.categories
            point = target.evaluate(label.astype(state.position.dtype))
            value = target.logdensity(point)
            uniform = lax.dynamic_index_in_dim(noise.uniform, i, keepdims=False)
            held = accept_or_reject(uniform, value - log_mass, point, held, Barker())[0]
            log_mass = select(jnp.isfinite(value), jnp.logaddexp(log_mass, value), log_mass)
            return held, log_mass, faults | faults_at(point)

        carry = (state, target.logdensity(state), jnp.int32(0))
        state, _, faults = repeat(self.categories - 1, offer, carry)
        return state, Info(faults=faults)


def whole_numbers(kernel: Any, position: PyTree, low: float, high: float) -> PyTree:
    """The position as arrays. Raises unless it holds whole numbers in this range."""
    position = as_arrays(position)
    for leaf in map(np.asarray, [] if is_traced(position) else jax.tree.leaves(position)):
        values = leaf.astype(float)
        for value in leaf[~((values >= low) & (values <= high) & (values == np.round(values)))]:
            span = f" from {low} to {high}" if np.isfinite(high) else ""
            raise SamplingError(
                f"{type(kernel).__name__} moves whole numbers{span}, but its start holds {value}."
            )
    return position
