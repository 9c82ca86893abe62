"""Metropolis-Hastings with the user's own proposal, in the user's own space."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from jaxmc.core.accept import METROPOLIS, Rule, accept_or_reject
from jaxmc.core.arrays import Array, PyTree
from jaxmc.core.info import Info
from jaxmc.core.kernel import Kernel
from jaxmc.core.keyed import with_flat_bits
from jaxmc.core.position import as_arrays, cast_like, matched, precision, widened
from jaxmc.core.random import Noise, NoiseShape
from jaxmc.core.target import Point, Target, as_scalar


class ProposalKernel(Kernel):
    """The base of kernels around a user's `propose` and `log_q`."""

    rule: Rule = dataclasses.field(default=METROPOLIS, kw_only=True)

    def validate(self) -> None:
        for name in ("propose", "log_q", "rule"):
            value = getattr(self, name)
            if not callable(value) and not (name == "log_q" and value is None):
                raise ValueError(f"{name} must be callable; got {value!r}.")

    def _propose(self, key: Array, position: PyTree) -> tuple[PyTree, Any]:
        """A new position, and an auxiliary variable for `_log_q`."""
        raise NotImplementedError

    def _log_q(self, to: PyTree, auxiliary: Any, origin: PyTree) -> Any:
        raise NotImplementedError

    def conform(self, target: Target, position: PyTree) -> PyTree:
        def proposed(x: PyTree) -> PyTree:
            return matched(self._propose(jax.random.key(0), x)[0], x, "The proposal")

        # An integer start stays discrete only if the proposal keeps it so.
        position = as_arrays(position)
        return widened(position, jax.eval_shape(proposed, position))

    def noise_shape(self, target: Target, position: PyTree) -> NoiseShape:
        return NoiseShape(uniforms=1, words=2, dtype=precision(position))

    def move(self, noise: Noise, target: Target, state: Point) -> tuple[Point, Info]:
        proposal, log_ratio = self.trial(noise.key, target, state)
        return accept_or_reject(noise.uniform[0], log_ratio, proposal, state, self.rule)

    def trial(self, key: Array, target: Target, origin: Point) -> tuple[Point, Array]:
        """A proposal, and its log Hastings ratio."""
        x = origin.position

        def proposed() -> tuple[PyTree, list[Array]]:
            y, auxiliary = self._propose(key, x)
            y = cast_like(matched(y, x, "The proposal"), x)
            ways = ((x, y), (y, x))
            return y, [as_scalar(self._log_q(to, auxiliary, frm), "log_q", x) for to, frm in ways]

        y, (back, forth) = with_flat_bits(proposed)
        proposal = target.evaluate(y)
        return proposal, target.logdensity(proposal) - target.logdensity(origin) + (back - forth)


class MetropolisHastings(ProposalKernel):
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

    def _propose(self, key: Array, position: PyTree) -> tuple[PyTree, Any]:
        return self.propose(key, position), None

    def _log_q(self, to: PyTree, auxiliary: Any, origin: PyTree) -> Any:
        return 0.0 if self.log_q is None else self.log_q(to, origin)


class Independence(ProposalKernel):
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

    def _propose(self, key: Array, position: PyTree) -> tuple[PyTree, Any]:
        return self.propose(key), None

    def _log_q(self, to: PyTree, auxiliary: Any, origin: PyTree) -> Any:
        return 0.0 if self.log_q is None else self.log_q(to)


class AuxiliaryHastings(ProposalKernel):
    """Metropolis-Hastings whose proposal draws an auxiliary variable (Besag et al., 1995).

    Reversible, at the cost of `MetropolisHastings`. The ratio uses the same auxiliary value in both
    directions, so it need not be integrated out. That makes a state-dependent choice among
    proposals valid, but accepts less often than the marginal proposal would.

    Attributes:
        propose: `propose(key, x)` returns a new position and the auxiliary variable, any pytree.
        log_q: `log_q(to, auxiliary, frm)` is the joint log density of that pair.
        rule: `Metropolis()`, `Barker()` or `Hastings(gamma)`.
    """

    propose: Callable[[Array, PyTree], tuple[PyTree, PyTree]]
    log_q: Callable[[PyTree, PyTree, PyTree], Any]

    def _propose(self, key: Array, position: PyTree) -> tuple[PyTree, Any]:
        pair: Any = self.propose(key, position)
        if not (isinstance(pair, tuple) and len(pair) == 2):
            raise ValueError("propose must return a pair: the position and the auxiliary variable.")
        return pair

    def _log_q(self, to: PyTree, auxiliary: Any, origin: PyTree) -> Any:
        return 0.0 if self.log_q is None else self.log_q(to, auxiliary, origin)
