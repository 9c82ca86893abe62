"""The 2-opt move: reversing a stretch of a tour, which exchanges two edges for two others."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxmc.core.arrays import Array, PyTree, lookup
from jaxmc.core.cache import Cache
from jaxmc.core.checks import count
from jaxmc.core.info import Info
from jaxmc.core.kernel import Kernel
from jaxmc.core.lockstep import any_chain
from jaxmc.core.position import precision
from jaxmc.core.random import Noise, NoiseShape
from jaxmc.core.struct import static
from jaxmc.core.target import Point, Target
from jaxmc.tours.model import as_salesman


class TwoOpt(Kernel):
    """Metropolis steps that each reverse a uniformly chosen stretch of a tour (Croes, 1958).

    Reversible for a `Salesman`. A try reads four distances, and one that is accepted costs a pass
    over the tour. When it is cold nearly all tries join far cities, and are refused.

    Attributes:
        tries: The Metropolis steps in one step. `None` is a quarter of the cities, from 4 to 128.
    """

    tries: int | None = static(default=None)

    def validate(self) -> None:
        if self.tries is not None:
            count("tries", self.tries, 1, 2**16)

    @property
    def cache(self) -> Cache:
        return Cache.POSITION

    def conform(self, target: Target, position: PyTree) -> PyTree:
        return as_salesman(target, self).conform(position)

    def noise_shape(self, target: Target, position: PyTree) -> NoiseShape:
        tries = self.tries or min(max(len(position) // 4, 4), 128)
        return NoiseShape(uniforms=3 * tries, dtype=precision(position))

    def move(self, noise: Noise, target: Target, state: Point) -> tuple[Point, Info]:
        model = as_salesman(target, self)
        tour, rate = try_reversals(noise, model, state.position, model.size)
        # A traced start that was no tour keeps the length that says so.
        length = jnp.where(state.log_density == -jnp.inf, jnp.inf, model.length(tour))
        value = model.log_weight(length)
        return Point(tour, value, terms=length), Info(rate, log_density=value)


def try_reversals(noise: Noise, model: Any, tour: Array, size: Any) -> tuple[Array, Array]:
    """Metropolis steps on the first `size` places of a tour, and the share that were accepted.

    A refused try changes nothing, so all are judged at once, and again only after one is accepted.
    """
    first, second, uniforms = noise.uniform.reshape(3, -1)
    low, high = _stretch(first, second, size)
    places = jnp.stack([low - 1, low, high, jnp.where(high + 1 < size, high + 1, 0)])
    slack, numbers = -jnp.log(uniforms), jnp.arange(len(uniforms), dtype=jnp.int32)

    def first_accepted(tour: Array, start: Array) -> Array:
        a, b, c, d = lookup(tour, places)
        ac, bd, ab, cd = lookup(model.distances, jnp.stack([a, b, a, c]), jnp.stack([c, d, b, d]))
        is_taken = (model.beta * ((ac - ab) + (bd - cd)) < slack) & (low < high)
        return jnp.where(is_taken & (numbers >= start), numbers, len(numbers)).min()

    def take(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        tour, start, taken = carry
        number = first_accepted(tour, start)
        ends = (jnp.where(numbers == number, end, 0).max() for end in (low, high))
        return reversed_between(tour, *ends), number + 1, taken + (number < len(numbers))

    tour, _, taken = lax.while_loop(
        lambda carry: any_chain(carry[1] < len(numbers)), take, (tour, jnp.int32(0), jnp.int32(0))
    )
    return tour, (taken / len(numbers)).astype(uniforms.dtype)


def reverse_segment(key: Array, tour: Array) -> Array:
    """The 2-opt proposal, for `MetropolisHastings` on any cost. It is symmetric."""
    first, second = jax.random.uniform(key, (2,))
    return reversed_between(tour, *_stretch(first, second, len(tour)))


def reversed_between(tour: Array, low: Array, high: Array) -> Array:
    """The tour with its places from `low` to `high`, both included, in reverse."""
    places = jnp.arange(len(tour), dtype=jnp.int32)
    return lookup(tour, jnp.where((places >= low) & (places <= high), low + high - places, places))


def _stretch(first: Array, second: Array, size: Any) -> tuple[Array, Array]:
    """Two places after the first, in order, from two uniforms."""
    a, b = (jnp.minimum(1 + (u * (size - 1)).astype(jnp.int32), size - 1) for u in (first, second))
    return jnp.minimum(a, b), jnp.maximum(a, b)
