"""Mutations of binary vectors."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc.core.accept import accept_or_reject
from jaxmc.core.arrays import PyTree
from jaxmc.core.checks import count, require
from jaxmc.core.errors import SamplingError
from jaxmc.core.info import Info
from jaxmc.core.kernel import Kernel
from jaxmc.core.position import precision, size_of
from jaxmc.core.random import Noise, NoiseShape
from jaxmc.core.struct import static
from jaxmc.core.target import Point, Target
from jaxmc.kernels.gibbs.discrete import whole_numbers
from jaxmc.kernels.population.masks import by_leaf, subset


class Mutation(Kernel):
    """Metropolis flips of random entries, each a boolean or a 0 or 1 (Liang and Wong, 2000).

    Reversible for any target on bits. A step costs one density call, and it takes about `d` steps
    to try every bit. An even number of flips keeps the parity of the ones, so mix that with an
    odd number. By default it flips one bit. On a peaked target, many flips at once are nearly
    always refused.

    Attributes:
        bits: How many distinct entries to flip.
        rate: Instead, the probability with which each entry flips.
    """

    bits: int | None = static(default=None)
    rate: Any = dataclasses.field(default=None, kw_only=True)

    def validate(self) -> None:
        if self.bits is not None:
            count("bits", self.bits)
            if self.rate is not None:
                raise ValueError("Mutation takes bits or rate, but not both.")
        require("rate", self.rate, "one number in (0, 1)", lambda x: x.ndim == 0 and 0 < x < 1)

    def conform(self, target: Target, position: PyTree) -> PyTree:
        position = whole_numbers(self, position, 0, 1)
        if (self.bits or 1) > (size := size_of(position)):
            raise SamplingError(f"Mutation cannot flip {self.bits} bits of {size}.")
        return position

    def noise_shape(self, target: Target, position: PyTree) -> NoiseShape:
        choices = (self.bits or 1) if self.rate is None else size_of(position)
        return NoiseShape(uniforms=1 + choices, dtype=precision(position))

    def move(self, noise: Noise, target: Target, state: Point) -> tuple[Point, Info]:
        x, choices = state.position, noise.uniform[1:]
        flips = subset(choices, size_of(x)) if self.rate is None else choices < self.rate
        y = jax.tree.map(
            lambda x, flip: jnp.not_equal(x, flip).astype(x.dtype), x, by_leaf(flips, x)
        )
        proposal = target.evaluate(y)
        log_ratio = target.logdensity(proposal) - target.logdensity(state)
        return accept_or_reject(noise.uniform[0], log_ratio, proposal, state)
