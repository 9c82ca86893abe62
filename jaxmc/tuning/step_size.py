"""The search for a step size that gives a chosen acceptance rate."""

import jax.numpy as jnp

from jaxmc.core.arrays import Array
from jaxmc.core.struct import Struct


class StepSizeSearch(Struct):
    """Robbins-Monro steps on the log step size.

    The gain falls only when the error changes sign (Kesten, 1958). So a size that is orders of
    magnitude off is corrected at full speed, and one that is right is averaged.
    """

    reversals: Array
    last_error: Array

    @classmethod
    def start(cls, reversals: Array) -> "StepSizeSearch":
        """A new search. Starting at some `reversals` says that the size is already near."""
        return cls(reversals, 0 * reversals)

    def update(self, step_size: Array, error: Array) -> tuple["StepSizeSearch", Array]:
        """The next size, after a step whose acceptance rate was `error` above the goal."""
        reversals = self.reversals + (error * self.last_error < 0)
        step_size = step_size * jnp.exp(1.5 / (1 + 0.75 * reversals) * error)
        return StepSizeSearch(reversals, error), jnp.clip(step_size, 1e-15, 1e15)
