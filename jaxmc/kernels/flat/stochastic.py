"""The methods that change the weights after every step, by a gain that shrinks."""

from dataclasses import KW_ONLY
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmc.core.arrays import AnyArray, Array, is_traced, namespace
from jaxmc.core.checks import require, require_choice
from jaxmc.core.info import Info
from jaxmc.core.target import Target
from jaxmc.kernels.flat.base import FlatHistogram
from jaxmc.kernels.flat.learning import Learning, visit_ratios

SCHEDULES = ("1/t", "halving")

# A stage is long enough to raise the known bins far above any that is still to be found.
_LEAST_STEPS, _LEAST_VISITS = 32, 64
# The least share of its visits that every bin needs before the gain halves.
_ROUGHLY_FLAT = 0.4
# A stage that is never flat ends when it is this many times as long as all before it.
_PATIENCE = 8
# Below this gain, a visit changes the bias too little to matter to the walker.
_CALM_GAIN = 2.0**-8


class Stochastic(FlatHistogram):
    """The gain starts at 1, and halves after each stage in which every bin had its visits.

    Which bins are empty is not known beforehand, so finding a new one starts the gain afresh.
    """

    def gain(self, learning: Learning) -> AnyArray:
        """What one visit adds to a bin's weight."""
        return learning.stage

    def span(self, learning: Learning) -> AnyArray:
        """At a gain `g`, an error in the weights fades in `span / g` visits."""
        xp = namespace(learning)
        return 1 / xp.where(learning.live, self.wanted(learning), 1).min(-1)

    def change(self, learning: Learning, visits: Array, gain: Array) -> Array:
        """The change in the weights."""
        raise NotImplementedError

    def is_settled(self, learning: Learning) -> AnyArray:
        return learning.stage < _CALM_GAIN

    def learned(self, learning: Learning, visits: Array) -> Learning:
        is_new = (visits > 0) & ~learning.live
        learning = learning.counted(visits)
        restart = self._upsets(learning, is_new)
        learning = learning.replace(
            restarted=jnp.where(restart, learning.steps - 1, learning.restarted)
        )
        gain = self.gain(learning)
        # Walkers that stand together must not raise their bin by more than one walker can.
        most = learning.per_walker / jnp.maximum(visits.max(), 1)
        change = self.change(learning, visits, jnp.minimum(gain, most))
        learning = learning.replace(weights=learning.weights.plus(change))
        is_due = restart | self._has_ended(learning)
        return learning.next_stage(is_due, jnp.where(restart, 1, self._halved(gain)), restart)

    def _upsets(self, learning: Learning, is_new: Array) -> Array:
        """Whether a new bin would trap the walkers, unless the gain is high."""
        return is_new.any()

    def _halved(self, gain: Array) -> Array:
        return gain / 2

    def _flatness(self) -> Any:
        return _ROUGHLY_FLAT

    def _least_spans(self, learning: Learning) -> Any:
        return jnp.maximum(_LEAST_VISITS, 0.25 / learning.stage)

    def _has_ended(self, learning: Learning) -> Array:
        least = jnp.maximum(
            _LEAST_STEPS * learning.per_step, self._least_spans(learning) * self.span(learning)
        )
        length = learning.visits_since(learning.staged)
        before = learning.visits_since(0) - length
        ratios = visit_ratios(learning.visits.value, self.wanted(learning))
        is_overdue = length >= _PATIENCE * jnp.maximum(before, least)
        return (length >= least) & (ratios.min() >= self._flatness()) | is_overdue


class Additive(Stochastic):
    """`log_constants += gain * (visits - frequencies)`, for each walker.

    Attributes:
        frequencies: How often each bin is to be visited. They sum to one, and those of empty bins
            are shared out equally. `None` makes them equal.
    """

    _: KW_ONLY
    frequencies: Any = None

    def validate(self) -> None:
        super().validate()
        self._require_one_for_each_bin("frequencies", "positive", lambda x: x > 0)
        if self.frequencies is None or is_traced(self.frequencies):
            return
        if not abs((total := np.sum(np.asarray(self.frequencies, float))) - 1) <= 1e-5:
            raise ValueError(f"frequencies must sum to 1; they sum to {total:.6g}.")

    def wanted(self, learning: Learning) -> AnyArray:
        return self._raised(learning) * learning.live

    def log_mass(self, learning: Learning) -> AnyArray:
        return learning.log_constants + namespace(learning).log(self._raised(learning))

    def change(self, learning: Learning, visits: Array, gain: Array) -> Array:
        # With the raised frequencies, the mean weight of the live bins stays where it is.
        return gain * (visits - visits.sum() * self._raised(learning))

    def _raised(self, learning: Learning) -> AnyArray:
        """The frequencies, each with its share of those of the empty bins."""
        xp, live = namespace(learning), learning.live
        given = 1 / self.bins if self.frequencies is None else self.frequencies
        given = xp.asarray(given, learning.log_constants.dtype)
        spare = xp.where(live, 0, given).sum(-1, keepdims=True)
        raised = given + spare / xp.maximum(live.sum(-1, keepdims=True), 1).astype(given.dtype)
        return xp.broadcast_to(raised, live.shape)


class WangLandau(Additive):
    """Wang and Landau (2001), by default with the 1/t gain of Belardinelli and Pereyra (2007).

    It has no invariant law while it learns, but its weights converge, and with them its weighted
    draws. It does badly where a barrier lies within the bins and not across them. Chosen
    frequencies follow Bornn et al. (2013). `FlatHistogram` has the cost and other settings.

    Attributes:
        schedule: With "1/t" the gain halves until it meets `bins / visits`, and then follows that.
            With "halving" it goes on halving, and the error stops shrinking long before the end.
        flatness: The share of its visits that every bin needs before the gain halves. `None` is
            0.8 for "halving" and 0.4 for "1/t".
        final_gain: With "halving", the weights are final once the gain is below this.
    """

    _: KW_ONLY
    schedule: str = "1/t"
    flatness: Any = None
    final_gain: Any = 1e-8

    def validate(self) -> None:
        super().validate()
        require_choice("schedule", self.schedule, SCHEDULES)
        for name in ("flatness", "final_gain"):
            require(name, getattr(self, name), "one number in (0, 1)", _within(0, 1))

    def gain(self, learning: Learning) -> AnyArray:
        xp = namespace(learning)
        if self.schedule == "halving":
            return xp.where(learning.stage < self.final_gain, 0, learning.stage)
        floor = self.span(learning) / learning.visits_since(learning.restarted)
        return xp.clip(floor, learning.stage, 1)

    def estimates(self, target: Target, states: Any, info: Info) -> dict[str, Any]:
        estimates = super().estimates(target, states, info)
        if self.schedule == "halving" and not self.frozen:
            estimates["is_settled"] = (states.learning.stage < self.final_gain).all()
        return estimates

    def _flatness(self) -> Any:
        default = 0.8 if self.schedule == "halving" else _ROUGHLY_FLAT
        return default if self.flatness is None else self.flatness

    def _least_spans(self, learning: Learning) -> Any:
        if self.schedule == "halving":  # final weights have one last stage, without end
            return jnp.where(learning.stage < self.final_gain, jnp.inf, _LEAST_VISITS)
        return super()._least_spans(learning)


class SAMC(Additive):
    """Stochastic approximation Monte Carlo (Liang, Liu and Carroll, 2007).

    The gain is `t0 / max(t0, t ** xi)`, where `t` counts the visits of all walkers. It converges
    like `WangLandau`, and does badly where that does. `FlatHistogram` has the cost and other
    settings.

    Attributes:
        t0: Above 1. The mean weight can rise by only about `t0 * log(t) / bins`, so a small one
            never reaches rare bins. `None` is `1 / min(frequencies)`, which has the least error in
            the long run, and until all bins have their visits it holds the gain up by stages.
        xi: In `(0.5, 1]`.
    """

    _: KW_ONLY
    t0: Any = None
    xi: Any = 1.0

    def validate(self) -> None:
        super().validate()
        require("t0", self.t0, "one finite number above 1", _within(1, np.inf))
        require("xi", self.xi, "one number in (0.5, 1]", lambda x: _within(0.5, 2)(x) and x <= 1)

    def gain(self, learning: Learning) -> AnyArray:
        xp, is_given = namespace(learning), self.t0 is not None
        t0 = self.t0 if is_given else self.span(learning)
        t = learning.visits_since(0 if is_given else learning.restarted)
        gain = (t0 / xp.maximum(t0, t**self.xi)).astype(t.dtype)
        return gain if is_given else xp.maximum(gain, learning.stage)

    def is_settled(self, learning: Learning) -> AnyArray:
        return self.gain(learning) < 2 * _CALM_GAIN


class GeneralizedWangLandau(Stochastic):
    """Wang-Landau in which a visit also raises all higher bins (Liang, 2005).

    The bias of bin `k` is the log of `mass[k] + rho * mass[k - 1] + rho ** 2 * mass[k - 2] + ...`,
    so low bins get most of the visits. That suits a search for low energies, and does badly on an
    upper tail. It learns the masses themselves, which is the same update as the paper's and never
    leaves a negative difference. The gain halves in stages that double in length. Like
    `WangLandau`, it has no invariant law while it learns.
    `FlatHistogram` has the cost and other settings.

    Attributes:
        rho: Zero or more. At 0 the histogram is flat.
    """

    _: KW_ONLY
    rho: Any = 0.5

    def validate(self) -> None:
        super().validate()
        require(
            "rho",
            self.rho,
            "one finite number, 0 or more",
            lambda x: _within(-1, np.inf)(x) and x >= 0,
        )

    def bias(self, log_constants: Array) -> Array:
        def join(low: tuple[Array, Array], high: tuple[Array, Array]) -> tuple[Array, Array]:
            return jnp.logaddexp(low[0] + high[1], high[0]), low[1] + high[1]

        return lax.associative_scan(
            join, (log_constants, jnp.log(jnp.full_like(log_constants, self.rho)))
        )[0]

    def log_mass(self, learning: Learning) -> AnyArray:
        return learning.log_constants

    def wanted(self, learning: Learning) -> AnyArray:
        return self._shares(learning) / self.span(learning)[..., None]

    def span(self, learning: Learning) -> AnyArray:
        return self._shares(learning).sum(-1)

    def change(self, learning: Learning, visits: Array, gain: Array) -> Array:
        rise = jax.nn.softplus(
            jnp.log(jnp.expm1(gain) * visits) + learning.bias - learning.log_constants
        )
        return rise - jnp.sum(rise * self.wanted(learning))

    def _shares(self, learning: Learning) -> AnyArray:
        xp = namespace(learning)
        return xp.where(
            learning.live, xp.exp(xp.minimum(learning.log_constants - learning.bias, 0)), 0
        )

    def _upsets(self, learning: Learning, is_new: Array) -> Array:
        return (is_new & (self._shares(learning) > 0.5)).any()

    def _least_spans(self, learning: Learning) -> Any:
        return jnp.maximum(_LEAST_VISITS, 1 / learning.stage)


def _within(low: float, high: float) -> Any:
    return lambda x: x.ndim == 0 and low < x < high
