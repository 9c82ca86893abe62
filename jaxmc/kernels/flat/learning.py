"""What the walkers of one chain have learned, and the stages that they learn it in."""

from typing import Any

import jax.numpy as jnp

from jaxmc.core.arrays import AnyArray, Array, namespace, select
from jaxmc.core.struct import Struct, static

# A bin's count is judged only if this many visits were due.
_JUDGED_VISITS = 50


class Sum(Struct):
    """A sum that carries its rounding error along (Kahan, 1965), so tiny terms still count."""

    value: Array
    excess: Array

    @classmethod
    def of(cls, value: Array) -> "Sum":
        return cls(value, jnp.zeros_like(value))

    def plus(self, term: Array) -> "Sum":
        term = term.astype(self.value.dtype) - self.excess
        value = self.value + term
        return Sum(value, (value - self.value) - term)

    def cleared(self, condition: Array) -> "Sum":
        """Zero if `condition`, and otherwise itself."""
        return select(condition, Sum.of(jnp.zeros_like(self.value)), self)


class Learning(Struct):
    """The weights of one chain, with the histogram that drives them.

    Attributes:
        weights: `log_constants`, one number for each bin.
        bias: What the next step subtracts from the log density in each bin.
        seen: Which bins have ever been visited.
        visits: The histogram of this stage.
        last_visits: That of the stage before.
        stage: The setting of this stage: a gain, or a length.
        steps: The steps so far.
        restarted: The step at which a new bin last started the gain afresh.
        staged: The step at which this stage began.
        per_step: The visits that one step counts.
        per_walker: Those of one walker.
    """

    weights: Sum
    bias: Array
    seen: Array
    visits: Sum
    last_visits: Array
    stage: Array
    steps: Array
    restarted: Array
    staged: Array
    per_step: Array
    per_walker: int = static()

    @classmethod
    def first(cls, weights: Array, stage: Any, per_step: int, per_walker: int = 1) -> "Learning":
        zeros, start = jnp.zeros_like(weights), jnp.int32(0)
        return cls(
            weights=Sum.of(weights),
            bias=weights,
            seen=zeros > 0,
            visits=Sum.of(zeros),
            last_visits=zeros,
            stage=jnp.asarray(stage, weights.dtype),
            steps=start,
            restarted=start,
            staged=start,
            per_step=jnp.asarray(per_step, weights.dtype),
            per_walker=per_walker,
        )

    @property
    def log_constants(self) -> AnyArray:
        return self.weights.value

    @property
    def recent_visits(self) -> AnyArray:
        return self.visits.value + self.last_visits

    @property
    def live(self) -> AnyArray:
        """The bins that count as not empty. One that only the start lay in drops out in time."""
        return self.recent_visits > 0

    def visits_since(self, step: Any) -> AnyArray:
        return (self.steps - step).astype(self.per_step.dtype) * self.per_step

    def counted(self, visits: Array) -> "Learning":
        """After one more step, with this histogram."""
        return self.replace(
            seen=self.seen | (visits > 0), visits=self.visits.plus(visits), steps=self.steps + 1
        )

    def next_stage(self, is_due: Array, stage: Array, remember: Any = False) -> "Learning":
        """A new stage if one is due. With `remember`, no bin stops being `live`."""
        last = jnp.where(remember, self.recent_visits, self.visits.value)
        return self.replace(
            visits=self.visits.cleared(is_due),
            last_visits=jnp.where(is_due, last, self.last_visits),
            stage=jnp.where(is_due, stage, self.stage),
            staged=jnp.where(is_due, self.steps, self.staged),
        )


def visit_ratios(visits: AnyArray, wanted: AnyArray) -> AnyArray:
    """Each bin's visits over those due at the `wanted` frequencies; 1 where too few were due."""
    xp, due = namespace(visits, wanted), wanted * visits.sum(-1, keepdims=True)
    return xp.where(due >= _JUDGED_VISITS, visits / xp.maximum(due, 1), 1)
