"""Crossovers between the rungs of a ladder. Each keeps the product of the rungs' laws invariant."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.nn import logsumexp

from jaxmc.core.accept import METROPOLIS
from jaxmc.core.arrays import Array, PyTree, take
from jaxmc.core.lockstep import repeat
from jaxmc.core.path import Path
from jaxmc.core.position import size_of
from jaxmc.core.random import Noise, NoiseShape, choose
from jaxmc.core.struct import Struct
from jaxmc.kernels.population import snooker
from jaxmc.kernels.population.masks import by_leaf, segments
from jaxmc.tuning.population import usual_scale

_SNOOKER_TRIES = 2


class Breeding(Struct):
    """What crossovers need to know of the ladder. Their `members` are states `[rung, ...]`.

    Attributes:
        kernel: The inner kernel, whose states the members are.
        temperature: Parents and anchors are drawn in proportion to `target ** (1 / temperature)`.
    """

    kernel: Any
    path: Path
    betas: Array
    temperature: Any

    def cross_pairs(self, noise: Noise, members: Any, cuts: int | None) -> tuple[Any, Array]:
        """The members after one pair for each row of noise has tried, and the acceptance rate.

        The pairs go one after another, since the roulette reads every member. With `cuts=None`
        each entry is exchanged by a coin toss.
        """
        pairs = len(noise.uniform)

        def cross(turn: Array, carry: tuple[Any, Array]) -> tuple[Any, Array]:
            uniforms = lax.dynamic_index_in_dim(noise.uniform, turn, keepdims=False)
            members, chance = self._cross_pair(uniforms, carry[0], cuts)
            return members, carry[1] + chance / pairs

        return repeat(pairs, cross, (members, jnp.zeros((), self.betas.dtype)))

    def snooker(self, noise: Noise, members: Any) -> tuple[Any, Array]:
        """The members after a random half has moved on lines through the rest, and the rate."""
        rungs, size = members.coordinates.shape
        half, rung = rungs // 2, jnp.arange(rungs)
        choices, lines = noise.shared_out(snooker_noise(rungs, self.betas.dtype))
        shift = (choices.uniform[half] * rungs).astype(jnp.int32)
        place, movers = (rung - shift) % rungs, (rung[:half] + shift) % rungs
        # The choice of anchor does not read any mover, so it needs no correction.
        others = (rung[half:] + shift) % rungs
        shares = _shares(self._log_fitness(members)[others])
        anchors = others[jax.vmap(choose, (0, None))(choices.uniform[:half], shares)]

        def move(noise: Noise, beta: Array, member: Any, anchor: Array) -> tuple[Any, Any]:
            view = self._view(beta, member)
            return snooker.walk_line(noise, view, member, anchor, usual_scale(size))

        moved, info = jax.vmap(move)(
            lines.rows(half),
            self.betas[movers],
            take(members, movers),
            members.coordinates[anchors],
        )
        return _put(members, moved, jnp.minimum(place, half)), info.acceptance_rate.mean()

    def _cross_pair(self, uniforms: Array, members: Any, cuts: int | None) -> tuple[Any, Array]:
        (first, second, decision), rungs = uniforms[:3], len(self.betas)
        fitness = self._log_fitness(members)
        fitter = choose(first, _shares(fitness))
        pair = jnp.stack([fitter, (fitter + 1 + (second * (rungs - 1)).astype(int)) % rungs])
        betas, parents = self.betas[pair], take(members, pair)
        size = size_of(_genes(parents)) // 2
        mask = uniforms[3:] < 0.5 if cuts is None else segments(uniforms[3:], size)

        # A child keeps the rung of the parent that gave it the rest. Sorting them would bias.
        genes = jax.tree.map(
            lambda both, mask: jnp.where(mask, both[::-1], both),
            _genes(parents),
            by_leaf(mask, take(_genes(parents), 0)),
        )
        children = jax.vmap(self._evaluate)(betas, parents, genes)
        rung = jnp.arange(rungs)
        slots = jnp.where(rung == pair[0], 0, jnp.where(rung == pair[1], 1, 2))
        proposed = _put(fitness, self._log_fitness(children), slots)
        log_ratio = jnp.sum(_log_density(children) - _log_density(parents))
        log_ratio += log_selection(proposed, pair) - log_selection(fitness, pair)
        usable = jnp.isfinite(children.log_density).all() & ~jnp.isnan(log_ratio)
        chance = jnp.where(usable, METROPOLIS(log_ratio), 0)
        return _put(members, children, jnp.where(decision < chance, slots, 2)), chance

    def _log_fitness(self, members: Any) -> Array:
        values = jax.vmap(self.path.untempered)(members)
        return jnp.where(jnp.isfinite(values), values / self.temperature, -jnp.inf)

    def _view(self, beta: Array, member: Any) -> Any:
        return self.path.at(beta).unconstrained(member.position, member.gradient is not None)

    def _evaluate(self, beta: Array, parent: Any, genes: PyTree) -> Any:
        if parent.coordinates is None:
            return self.kernel.init(self.path.at(beta), genes)
        return self._view(beta, parent).evaluate(genes)


def log_selection(log_fitness: Array, pair: Array) -> Array:
    """The log probability of drawing this pair in either order, less a constant."""
    return logsumexp(log_fitness[pair]) - logsumexp(log_fitness)


def pair_noise(cuts: int | None, size: int, dtype: Any) -> NoiseShape:
    """What one row of the noise of `Breeding.cross_pairs` holds."""
    return NoiseShape(uniforms=3 + (cuts or size), dtype=dtype)


def snooker_noise(rungs: int, dtype: Any) -> list[NoiseShape]:
    """What `Breeding.snooker` needs: for its choices, and for its lines."""
    lines = snooker.line_noise(_SNOOKER_TRIES, dtype).times(rungs // 2)
    return [NoiseShape(uniforms=rungs // 2 + 1, dtype=dtype), lines]


def _genes(members: Any) -> PyTree:
    """What is exchanged. In unconstrained coordinates, children always keep the constraints."""
    return members.position if members.coordinates is None else members.coordinates


def _log_density(members: Any) -> Array:
    jacobian = None if members.coordinates is None else members.log_jacobian
    return members.log_density if jacobian is None else members.log_density + jacobian


def _shares(log_fitness: Array) -> Array:
    return jnp.exp(log_fitness - log_fitness.max())


def _put(members: PyTree, new: PyTree, slots: Array) -> PyTree:
    """Each rung takes the entry of `new` at its slot, or stays if that is past the end."""

    def put(old: Array, new: Array) -> Array:
        stays = jnp.expand_dims(slots == len(new), range(1, old.ndim))
        return jnp.where(stays, old, jnp.take(new, slots, 0, mode="clip"))

    return jax.tree.map(put, members, new)
