"""Multicanonical sampling: the weights change only between stages."""

from dataclasses import KW_ONLY
from typing import Any

import jax.numpy as jnp

from jaxmc.core.arrays import AnyArray, Array, namespace
from jaxmc.core.checks import is_count, require
from jaxmc.kernels.flat.base import FlatHistogram
from jaxmc.kernels.flat.learning import Learning, visit_ratios

_LEAST_STEPS, _FIRST_VISITS = 32, 64
# The last stage's weights were usable if it gave every bin this share of its visits.
_ROUGHLY_FLAT = 0.2


class Multicanonical(FlatHistogram):
    """Multicanonical sampling (Berg and Neuhaus, 1992).

    Within a stage the weights are frozen, and the walkers leave the biased target invariant. After
    it, `log_constants += log(visits + 1)`. A stage extends the range by only about the log of its
    length, so over hundreds of nats prefer `WangLandau`. `FlatHistogram` has the cost and other
    settings.

    Attributes:
        stage_length: The steps of the first stage. `None` gives each bin 64 visits.
        growth: The factor by which a stage that found no new bin lengthens the next; at least 1.
            The last two stages set the accuracy.
    """

    _: KW_ONLY
    stage_length: Any = None
    growth: Any = 1.5

    def validate(self) -> None:
        super().validate()
        require(
            "stage_length",
            self.stage_length,
            "a positive integer",
            lambda x: not x.ndim and is_count(x),
        )
        require("growth", self.growth, "from 1 to 100", lambda x: not x.ndim and 1 <= x <= 100)

    def first_stage(self, per_step: int) -> Any:
        default = max(_LEAST_STEPS, _FIRST_VISITS * self.bins // per_step)
        return default if self.stage_length is None else self.stage_length

    def learned(self, learning: Learning, visits: Array) -> Learning:
        is_new = ((visits > 0) & ~learning.seen).any()
        learning = learning.counted(visits)
        learning = learning.replace(restarted=jnp.where(is_new, learning.steps, learning.restarted))
        is_due = learning.steps - learning.staged >= learning.stage
        rise = jnp.log1p(learning.visits.value)
        rise = jnp.where(is_due, rise - jnp.sum(rise * self.wanted(learning)), 0)
        growth = jnp.where(learning.restarted > learning.staged, 1, self.growth)
        learning = learning.replace(weights=learning.weights.plus(rise))
        return learning.next_stage(is_due, (learning.stage * growth).astype(rise.dtype))

    def wanted(self, learning: Learning) -> AnyArray:
        seen = learning.seen.astype(learning.log_constants.dtype)
        return seen / namespace(seen).maximum(seen.sum(-1, keepdims=True), 1)

    def log_mass(self, learning: Learning) -> AnyArray:
        # The weights already stand for the last stage, which would have been flat under them.
        last = learning.last_visits.sum(-1, keepdims=True) * self.wanted(learning)
        return learning.log_constants + namespace(learning).log(learning.visits.value + last)

    def is_settled(self, learning: Learning) -> AnyArray:
        ratios = visit_ratios(learning.last_visits, self.wanted(learning))
        is_complete = ((learning.last_visits > 0) == learning.seen).all(-1)
        return is_complete & (ratios.min(-1) >= _ROUGHLY_FLAT) & (learning.staged > 0)
