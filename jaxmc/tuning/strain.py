"""Signs, gathered in warm-up, that one step size does not suit the whole target."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from jaxmc.core.arrays import Array
from jaxmc.core.info import Fault, Info
from jaxmc.core.struct import Struct

# Shares of the steps: divergences, and near misses in a funnel and elsewhere.
_DIVERGENT, _NEAR_IN_FUNNEL, _NEAR = 0.004, 0.005, 0.025
# Only near misses in earlier windows raise the acceptance goal this far.
_WARY = 0.9
# A slow coordinate keeps this much of its offset over a step.
_LINGERING = 0.55
# A normal's energy has a variance of one for each dimension. A funnel's has more than this.
_WIDE_ENERGY = 2.0
# A shorter step neither gets past a wall nor makes up for a missing gradient.
_HOPELESS = Fault.ZERO_DENSITY | Fault.NAN_DENSITY | Fault.NAN_GRADIENT


class Strain(Struct):
    """Totals over steps and chains.

    Attributes:
        sums: The count of steps, of divergences and of near misses, and the sums of the energy's
            gap from `centre` and of its square.
    """

    sums: Any
    centre: Any

    @classmethod
    def none(cls, dtype: Any) -> Self:
        return cls(np.zeros(5, dtype), np.zeros((), dtype))

    def after_step(self, info: Info, failed: Array) -> Self:
        """`failed` marks the near misses."""
        energy = -info.log_density if info.energy is None else info.energy
        centre = jnp.where(self.sums[0] > 0, self.centre, energy[0]).astype(self.sums.dtype)
        counts, gap = (info.faults & int(_HOPELESS)) == 0, energy - centre
        terms = jnp.stack(
            [jnp.ones_like(gap), info.diverging & counts, failed & counts, gap, gap**2]
        )
        return self.replace(sums=self.sums + terms.sum(1, dtype=self.sums.dtype), centre=centre)

    @property
    def diverges(self) -> bool:
        steps, divergences = np.asarray(self.sums)[:2]
        return bool(divergences > _DIVERGENT * steps)

    def may_diverge(self, size: int, persistence: float, goal: float) -> bool:
        """A short step hides divergences until chains stray further, as slow ones have yet to."""
        steps, _, near_misses = np.asarray(self.sums)[:3]
        if self.is_funnel(size):
            return bool(near_misses > _NEAR_IN_FUNNEL * steps or goal > _WARY)
        return bool(near_misses > _NEAR * steps and persistence > _LINGERING)

    def is_funnel(self, size: int) -> bool:
        """Whether the energy ranges much further than a fresh momentum moves it."""
        steps, _, _, total, squares = np.asarray(self.sums)
        return bool(squares / steps - (total / steps) ** 2 > _WIDE_ENERGY * size)
