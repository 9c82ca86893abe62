"""The warm-up of `IntegerStep`."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmc.core.arrays import Array, PyTree, is_traced, namespace
from jaxmc.core.info import Info
from jaxmc.core.target import Point, Target
from jaxmc.core.tuner import Tuner, Window
from jaxmc.tuning.euclidean import history_rows
from jaxmc.tuning.step_size import StepSizeSearch

_LONGEST = 1e7


class IntegerStepTuner(Tuner):
    """Each entry's jumps follow its spread, times one factor that the acceptance rate sets.

    Attributes:
        draws: Recent positions, flattened: `[row, chain, entry]`.
    """

    search: Any = None
    factor: Any = None
    spread: Any = None
    draws: Any = None

    @property
    def rows(self) -> int:
        return len(self.draws)

    def begin(self, seed: Array, target: Target, states: Point, exact: bool) -> tuple[Self, PyTree]:
        (chains, size), one = _flat(states).shape, jnp.ones((), jnp.float32)
        tuner = self.replace(
            search=StepSizeSearch.start(0 * one),
            factor=one,
            spread=jnp.ones(size, jnp.float32),
            draws=jnp.zeros((history_rows(chains, size), chains, size), jnp.float32),
        )
        return tuner._applied(), states.position

    def after_step(self, info: Info) -> Self:
        error = info.acceptance_rate.mean(dtype=jnp.float32) - 0.4
        search, factor = self.search.update(self.factor, error)
        # No jump is shorter than 1, so a narrow target may never reach the goal.
        return self.replace(search=search, factor=jnp.clip(factor, 0.1, _LONGEST))._applied()

    def after_row(self, row: Array, target: Target, states: Point) -> Self:
        return self.replace(
            draws=lax.dynamic_update_index_in_dim(self.draws, _flat(states), row, 0)
        )

    def after_window(self, target: Target, states: Point, window: Window) -> Self:
        tuner = self if is_traced(self) else jax.tree.map(np.asarray, self)
        xp = namespace(tuner)
        used = (xp.arange(self.rows) < window.rows)[:, None, None]
        spread = xp.std(tuner.draws - tuner.draws[0], 0, where=used).mean(0)
        return tuner.replace(
            search=StepSizeSearch.start(xp.ones((), xp.float32)),
            factor=xp.full((), 2, xp.float32),
            spread=xp.maximum(spread, 0.25).astype(xp.float32),
        )._applied()

    def finish(self, given: Any) -> Any:
        return self.kernel

    def _applied(self) -> Self:
        sizes = namespace(self).minimum(self.factor * self.spread, _LONGEST)
        return self.replace(kernel=self.kernel.replace(step_size=sizes))


def _flat(states: Point) -> Array:
    leaves = jax.tree.leaves(states.position)
    return jnp.concatenate([x.reshape(len(x), -1).astype(jnp.float32) for x in leaves], axis=1)
