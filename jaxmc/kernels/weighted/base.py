"""What the weighted kernels share: the decision, the estimator, and the check on the weights."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.core.arrays import AnyArray, Array, namespace
from jaxmc.core.checks import count, require
from jaxmc.core.errors import Problem
from jaxmc.core.kernel import Kernel
from jaxmc.core.struct import static
from jaxmc.diagnostics.truncation import stratified_truncation

_STRETCHES, _LEAST_STRETCHES = 100, 10


class Decision(NamedTuple):
    """The outcome of a weighted move.

    Attributes:
        log_odds: Those of taking the proposal, or the one to stay that replaces an impossible one.
        is_capped: Whether `cap` switched `theta` off.
    """

    accepted: Array
    log_odds: Array
    log_weight: Array
    is_capped: Array


class WeightedKernel(Kernel):
    """The base of kernels whose state has a dynamic weight `w`, which is kept as its log.

    Attributes:
        theta: A move with Hastings ratio `R` is accepted with probability `wR / (wR + theta)`.
            0 accepts every move.
        cap: A weight from which on `theta` is 0. It is the published guard against overflow, which
            logs do not need, and it makes the weights only approximately right.
        strata: The number of strata in which `Result.mean` truncates the weights.
        trim: The share of weights that it lowers in each. 0 gives the raw weighted mean.
    """

    _: dataclasses.KW_ONLY
    theta: Any = 1.0
    cap: Any = None
    strata: int = static(default=10, kw_only=True)
    trim: float = static(default=0.01, kw_only=True)

    def validate(self) -> None:
        super().validate()
        count("strata", self.strata, 1, 10_000)
        for name, wanted, test in (
            ("theta", "one finite number, zero or more", lambda x: 0 <= x < np.inf),
            ("cap", "one positive number", lambda x: x > 0),
            ("trim", "a share from 0 to under 1", lambda x: 0 <= x < 1),
        ):
            value = getattr(self, name)
            if value is None and name != "cap":
                raise ValueError(f"{name} must be {wanted}; got None.")
            require(name, value, wanted, lambda x, test=test: x.ndim == 0 and test(x))  # type: ignore[misc]

    def decide(self, uniform: Array, log_weight: Array, log_ratio: Array) -> Decision:
        """One weighted move. A ratio of zero or NaN counts as a proposal to stay.

        The weight must grow by the same factor on average at every state, so it changes then too.
        """
        is_possible = jnp.isfinite(log_ratio)
        log_r = log_weight + jnp.where(is_possible, log_ratio, 0).astype(log_weight.dtype)
        is_capped = jnp.bool_(False) if self.cap is None else log_weight >= jnp.log(1.0 * self.cap)
        log_theta = jnp.where(is_capped, -jnp.inf, jnp.log(jnp.asarray(self.theta, log_r.dtype)))
        log_odds, taken, refused = self.outcomes(log_weight, log_r, log_theta)
        accepted = uniform < jax.nn.sigmoid(log_odds)
        log_weight = jnp.where(accepted, taken, refused).astype(log_r.dtype)
        return Decision(accepted & is_possible, log_odds, log_weight, is_capped)

    def outcomes(
        self, log_weight: Array, log_r: Array, log_theta: Array
    ) -> tuple[Array, Array, Array]:
        """The R-type rule: the log odds of accepting, and the log weight if so and if not."""
        total = jnp.logaddexp(log_r, log_theta)
        return log_r - log_theta, total, log_weight + total - log_theta

    def weights_for(self, values: AnyArray, log_weights: AnyArray) -> AnyArray:
        return stratified_truncation(values, log_weights, self.strata, self.trim)

    def notes(self, estimates: dict[str, Any]) -> list[str]:
        return [
            "Estimates from dynamic weights are biased, by up to a fifth in tests, and mcse does "
            "not count that. Confirm them with an unweighted kernel."
        ]

    def weight_estimates(self, log_weights: AnyArray, is_capped: AnyArray) -> dict[str, Any]:
        """How evenly the weights `[chain, draw]` are spread over a run, and how often capped."""
        xp, logs = namespace(log_weights), log_weights.ravel()
        logs = stratified_truncation(xp.zeros_like(logs), logs, 1, self.trim)
        weights = xp.exp(logs - logs.max())
        ends = np.linspace(0, len(logs) - 1, _STRETCHES + 1)[1:].astype(int)
        sums = xp.diff(xp.cumsum(weights)[ends], prepend=0)
        return {
            "weight_spread": sums.sum() ** 2 / (sums**2).sum() / min(_STRETCHES, len(logs)),
            "capped_share": is_capped.mean(),
        }

    def weight_findings(self, estimates: dict[str, Any]) -> list[Problem]:
        """The finding for weights that have degenerated, if they have."""
        if not estimates["weight_spread"] < _LEAST_STRETCHES / _STRETCHES:
            return []
        return [
            Problem(
                "degenerate_weights",
                "The weights have degenerated: even after truncation, the estimates rest on about "
                f"{estimates['weight_spread']:.0%} of the run.",
                "Alternate with an ordinary kernel, use weighted moves only between the rungs of "
                "a finer ladder, or draw more.",
            )
        ]
