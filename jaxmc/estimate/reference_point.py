"""The Monte Carlo likelihood around a reference point, and the search that moves that point."""

import enum
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxmc.core.arrays import Array, PyTree, select, take
from jaxmc.estimate.newton import inverse, maximise

_NEWTON_STEPS = 25
# With weights worth less than this share of the draws, a maximum is not trusted even as a move.
_LEAST_TRUSTED = 0.2
# A long move may expect to gain this much log likelihood for each observation, or so many times
# what the last one would gain again.
_LEAST_REACH, _GROWTH = 4.0, 4.0


class Status(enum.IntEnum):
    SEARCHING = 0
    FOUND = 1
    FLAT = 2  # in some direction, all draws agree with the data
    NO_DRAWS = 3


class MonteCarloLikelihood(NamedTuple):
    """The log likelihood of one observation, on average, less its value at the reference point.

    Attributes:
        combine: `combine(coordinates, statistics)` is the unnormalised log density.
        observed: The statistics of the data, on a first axis.
        simulated: Those of draws at the reference point.
    """

    combine: Callable[[Array, PyTree], Array]
    observed: PyTree
    simulated: PyTree
    reference: Array

    def value(self, at: Array) -> Array:
        ratios = self._log_ratios(at, self.simulated)
        log_mean = jax.nn.logsumexp(ratios) - jnp.log(len(ratios))
        return self._log_ratios(at, self.observed).mean() - log_mean

    def weights(self, at: Array) -> Array:
        """The draws' weights for the model at `at`. Their mean is one."""
        ratios = self._log_ratios(at, self.simulated)
        return len(ratios) * jax.nn.softmax(ratios)

    def scores(self, at: Array) -> tuple[Array, Array]:
        """The data's mean score, and each draw's, less that of the first draw.

        Where they all agree, they are then exactly zero.
        """
        scores = jax.vmap(jax.grad(self.combine), (None, 0))
        simulated = scores(at, self.simulated)
        return (scores(at, self.observed) - simulated[0]).mean(0), simulated - simulated[0]

    def _log_ratios(self, at: Array, statistics: PyTree) -> Array:
        def log_ratio(one: PyTree) -> Array:
            return self.combine(at, one) - self.combine(self.reference, one)

        # Less a common term, so that large statistics do not cancel in the derivatives.
        first = take(self.observed, 0)
        return jax.vmap(log_ratio)(statistics) - log_ratio(first)


class Search(NamedTuple):
    """The state of the search between rounds.

    Attributes:
        reference: Where the next draws are made; once found, the estimate.
        last: The reference point before it.
        slope: The derivative at `last` along the move from there.
        covariance: The inverse information of one observation.
        influence: `[draw, d]`, whose mean is the Monte Carlo error of the estimate.
        share: The share of the draws that their weights at the estimate are worth.
    """

    rounds: Array
    status: Array
    reference: Array
    last: Array
    slope: Array
    covariance: Array
    influence: Array
    share: Array


def search(
    draw: Callable[[Array, Array], tuple[MonteCarloLikelihood, Array]],
    start: Array,
    draws: int,
    max_rounds: int,
    ess_share: float,
) -> Search:
    """Move the reference point until the maximum lies where the weights are still even.

    `draw(round, reference)` gives the likelihood there, and whether its draws are valid.
    """
    zero, size = jnp.zeros((), start.dtype), len(start)
    first = Search(
        *(jnp.int32(0), jnp.int32(Status.SEARCHING), start, start, zero),
        *(jnp.zeros((size, size), start.dtype), jnp.zeros((draws, size), start.dtype), zero),
    )
    return lax.while_loop(
        lambda now: (now.status == int(Status.SEARCHING)) & (now.rounds < max_rounds),
        lambda now: _next(now, *draw(now.rounds, now.reference), ess_share),
        first,
    )


def _next(
    now: Search, likelihood: MonteCarloLikelihood, is_valid: Array, ess_share: float
) -> Search:
    here, move = now.reference, now.reference - now.last
    peak = maximise(likelihood.value, here, _NEWTON_STEPS)
    observed, (local, at_peak) = jax.vmap(likelihood.scores)(jnp.stack([here, peak.at]))
    weights, shortfalls = likelihood.weights(peak.at), observed[1] - at_peak
    share = 1 / (weights**2).mean()
    is_trusted = peak.is_maximum & (share > min(_LEAST_TRUSTED, ess_share))
    is_trusted &= _surround_zero(shortfalls, weights)

    gradient, centred = observed[0] - local.mean(0), local - local.mean(0)
    slope = gradient @ move
    reach = jnp.maximum(_GROWTH * slope, _LEAST_REACH)
    step, is_flat = _scoring_step(gradient, centred.T @ centred / len(local), reach)
    step = jnp.where(is_trusted, peak.at - here, jnp.where(is_flat, 0, step))
    status = jnp.where(is_flat, int(Status.FLAT), int(Status.SEARCHING))
    onward = Search(
        rounds=now.rounds + 1,
        status=jnp.where(is_trusted & (share >= ess_share), int(Status.FOUND), status),
        reference=here + step,
        last=here,
        slope=gradient @ step,
        covariance=peak.covariance,
        influence=(weights[:, None] * shortfalls) @ peak.covariance,
        share=share,
    )
    back = now._replace(
        rounds=now.rounds + 1,
        status=jnp.where(now.rounds == 0, int(Status.NO_DRAWS), now.status),
        reference=now.last + move / 2,
        slope=now.slope / 2,
    )
    # By the trapezoid rule, the likelihood has fallen along a move that ends this steeply.
    has_overshot = ~is_trusted & (slope < -jnp.where(is_flat, 1, now.slope))
    return select(is_valid & jnp.isfinite(gradient).all() & ~has_overshot, onward, back)


def _surround_zero(rows: Array, weights: Array) -> Array:
    """Whether the rows lie on both sides of zero, in the direction in which their mean is furthest.

    If the data are at the edge of the draws, they do not, and rounding has made the maximum.
    """
    moments = inverse((weights * rows.T) @ rows)
    along = rows @ moments.matrix @ (weights @ rows)
    return moments.is_definite & (2 * weights @ along <= weights @ jnp.abs(along))


def _scoring_step(gradient: Array, information: Array, reach: Array) -> tuple[Array, Array]:
    """A move beyond the draws, where only the slope is known, and whether a direction is flat.

    It is Fisher scoring with `outer(gradient, gradient) / reach` added to the information, which
    bounds the gain that it expects even where the draws do not vary at all.
    """
    pull = jnp.outer(gradient, gradient)
    shares = jnp.stack([0, 1 / reach, 1])[:, None, None]
    (plain, damped, _), _, is_definite = jax.vmap(inverse)(information + shares * pull)
    # By Sherman and Morrison where possible, since a huge gradient would swamp the sum.
    full = plain @ gradient
    step = jnp.where(is_definite[0], full / (1 + gradient @ full / reach), damped @ gradient)
    return step, ~is_definite[0] & ~is_definite[2]
