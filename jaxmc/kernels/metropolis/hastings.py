"""Metropolis-Hastings with the user's own proposal, in the user's own space."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxmc.core.accept import METROPOLIS, Rule, accept_or_reject
from jaxmc.core.arrays import Array, PyTree
from jaxmc.core.errors import SamplingError
from jaxmc.core.info import Info
from jaxmc.core.kernel import Kernel
from jaxmc.core.position import as_arrays
from jaxmc.core.random import Noise, NoiseShape
from jaxmc.core.space import leaf_names
from jaxmc.core.target import Point, Target, as_scalar


class _ProposalKernel(Kernel):
    rule: Rule = dataclasses.field(default=METROPOLIS, kw_only=True)

    def validate(self) -> None:
        for name, value in vars(self).items():
            if not callable(value) and not (name == "log_q" and value is None):
                raise ValueError(f"{name} must be callable; got {value!r}.")

    def _propose(self, key: Array, position: PyTree) -> PyTree:
        raise NotImplementedError

    def _log_q(self, to: PyTree, origin: PyTree) -> Any:
        raise NotImplementedError

    def conform(self, position: PyTree) -> PyTree:
        position = as_arrays(position)
        proposed = jax.eval_shape(lambda x: self._checked_proposal(jax.random.key(0), x), position)
        real = as_arrays(position, real=True)

        def conform_leaf(leaf: Array, as_real: Array, new: Array) -> Array:
            # An integer start stays discrete only if the proposal keeps it so.
            if jnp.issubdtype(new.dtype, jnp.floating):
                return as_real
            return leaf if leaf.dtype == as_real.dtype else leaf.astype(jnp.result_type(leaf, new))

        return jax.tree.map(conform_leaf, position, real, proposed)

    def noise_shape(self, state: Point) -> NoiseShape:
        return NoiseShape(uniforms=1, words=2, dtype=state.log_density.dtype)

    def move(self, noise: Noise, target: Target, state: Point) -> tuple[Point, Info]:
        x = state.position
        y = jax.tree.map(
            lambda new, old: new.astype(old.dtype), self._checked_proposal(noise.key, x), x
        )
        proposal = target.evaluate(y)
        back, forth = (as_scalar(self._log_q(*pair), "log_q", x) for pair in ((x, y), (y, x)))
        log_ratio = target.logdensity(proposal) - target.logdensity(state) + (back - forth)
        return accept_or_reject(noise.uniform[0], log_ratio, proposal, state, self.rule)

    def _checked_proposal(self, key: Array, position: PyTree) -> PyTree:
        proposed = jax.tree.map(jnp.asarray, self._propose(key, position))
        wanted, got = (
            dict(zip(leaf_names(tree), map(jnp.shape, jax.tree.leaves(tree)), strict=True))
            for tree in (position, proposed)
        )
        if wanted != got:
            raise SamplingError(
                f"The proposal has the shapes {got}, but the position has {wanted}."
            )
        return jax.tree.unflatten(jax.tree.structure(position), jax.tree.leaves(proposed))


class MetropolisHastings(_ProposalKernel):
    """Metropolis-Hastings with any proposal, on real or discrete states (Hastings, 1970).

    Reversible for any target. A step costs one proposal, one density call and two calls of
    `log_q`. Nothing is tuned, so it mixes only as well as the proposal suits the target. A proposal
    outside a constraint is rejected.

    Attributes:
        propose: `propose(key, x)` returns a new position.
        log_q: `log_q(to, frm)` is the log density of proposing `to` from `frm`. `None` declares
            the proposal symmetric.
        rule: `Metropolis()`, `Barker()` or `Hastings(gamma)`.
    """

    propose: Callable[[Array, PyTree], PyTree]
    log_q: Callable[[PyTree, PyTree], Any] | None = None

    def _propose(self, key: Array, position: PyTree) -> PyTree:
        return self.propose(key, position)

    def _log_q(self, to: PyTree, origin: PyTree) -> Any:
        return 0.0 if self.log_q is None else self.log_q(to, origin)


class Independence(_ProposalKernel):
    """Metropolis-Hastings whose proposal ignores the current state (Tierney, 1994).

    Reversible, at the cost of `MetropolisHastings`. It forgets its start at the rate
    `1 - 1 / max(f / q)`, so it sticks wherever the proposal's tails are lighter than the target's.

    Attributes:
        propose: `propose(key)` returns a position.
        log_q: `log_q(x)` is its log density, up to a constant. `None` declares it uniform.
        rule: `Metropolis()`, `Barker()` or `Hastings(gamma)`.
    """

    propose: Callable[[Array], PyTree]
    log_q: Callable[[PyTree], Any]

    def _propose(self, key: Array, position: PyTree) -> PyTree:
        return self.propose(key)

    def _log_q(self, to: PyTree, origin: PyTree) -> Any:
        return 0.0 if self.log_q is None else self.log_q(to)
