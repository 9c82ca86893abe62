"""The warm-up of a flat-histogram kernel: its inner kernel's, for as long as the weights need."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.core.arrays import Array, PyTree, is_traced, namespace
from jaxmc.core.info import Info
from jaxmc.core.layered import Members
from jaxmc.core.target import Target
from jaxmc.core.tuner import Stage, Tuner, Window

_VISITS_PER_BIN = 2000


class FlatTuner(Tuner):
    """Shows the inner kernel's tuner every walker as a chain, and the target without its bias.

    The bias is constant within a bin, so the gradients are the same.

    Attributes:
        inner: That tuner. Its kernel is left out, because `kernel` holds it.
        overtime: The window that would double the warm-up, with no steps if none is needed.
    """

    inner: Any = None
    overtime: Any = None

    @classmethod
    def of(cls, kernel: Any) -> Tuner:
        """The tuner for this flat-histogram kernel."""
        inner = Tuner(None) if kernel.kernel is None else kernel.kernel.tuner()
        return cls(kernel, inner.replace(kernel=None), _no_window(np))

    @property
    def rows(self) -> int:
        return self.inner.rows

    @property
    def num_gradients(self) -> Any:
        return self.inner.num_gradients

    @property
    def extra_window(self) -> Window | None:
        steps, stage = int(self.overtime.stop), Stage(int(self.overtime.stage))
        own = Window(0, steps, -(-steps // self.rows), stage) if steps else None
        return self._inner.extra_window or own

    def default_length(self, states: Any) -> int:
        per_step = states.size * getattr(self.kernel.kernel, "visits_each", 1)
        inner = self._inner.default_length(_as_chains(states))
        return max(inner, _VISITS_PER_BIN * self.kernel.bins // per_step)

    def begin(self, seed: Array, target: Target, states: Any, exact: bool) -> tuple[Self, PyTree]:
        inner, positions = self._inner.begin(seed, target, _as_chains(states), exact)
        shape = states.members.log_density.shape
        return self._with(inner), Members(
            jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), positions)
        )

    def entering(self, window: Window) -> Self:
        return self._with(self._inner.entering(window)).replace(overtime=_no_window(jnp))

    def after_step(self, info: Info) -> Self:
        return self._with(self._inner.after_step(info.parts[0])) if info.parts else self

    def after_row(self, row: Array, target: Target, states: Any) -> Self:
        return self._with(self._inner.after_row(row, target, _as_chains(states)))

    def after_window(self, target: Target, states: Any, window: Window) -> Self:
        if is_traced(states):
            return self._with(self._inner.after_window(target, _as_chains(states), window))
        kernel, states = jax.device_get((self.kernel, states))
        with np.errstate(all="ignore"):
            is_ready = kernel.frozen or kernel.is_settled(states.learning).all()
        overtime = Window(*map(np.int32, (0, 0 if is_ready else 2 * window.stop, 1, window.stage)))
        inner = self._inner.after_window(target, _as_chains(states), window)
        return self._with(inner).replace(overtime=overtime)

    def finish(self, given: Any) -> Any:
        return given.replace(kernel=self._inner.finish(given.kernel))

    @property
    def _inner(self) -> Tuner:
        return self.inner.replace(kernel=self.kernel.kernel)

    def _with(self, inner: Tuner) -> Self:
        kernel = self.kernel.replace(kernel=inner.kernel)
        return self.replace(kernel=kernel, inner=inner.replace(kernel=None))


def _no_window(xp: Any) -> Window:
    return Window(*(xp.zeros((), xp.int32) for _ in Window._fields))


def _as_chains(states: Any) -> Any:
    return jax.tree.map(
        lambda x: namespace(x).reshape(x, (x.shape[0] * x.shape[1], *x.shape[2:])), states.members
    )
