"""Compositions and mixtures of kernels."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np

from jaxmc.core.arrays import is_traced
from jaxmc.core.checks import require
from jaxmc.core.kernel import Kernel
from jaxmc.kernels.gibbs.composite import Composite


class Compose(Composite):
    """Each kernel in turn, the first one first (Tierney, 1994).

    It leaves invariant what all its parts do, but need not be reversible or irreducible even if
    they are. A step costs one step of each, and a gradient more for a kernel that needs one after
    a kernel that keeps none.

    Attributes:
        kernels: The parts. Warm-up tunes each by itself.
    """

    kernels: tuple[Kernel, ...]

    def __init__(self, *kernels: Kernel) -> None:
        vars(self).update(kernels=kernels)
        self.validate()

    @property
    def parts(self) -> Sequence[Kernel]:
        return self.kernels

    def with_parts(self, parts: Sequence[Kernel]) -> Self:
        return self.replace(kernels=tuple(parts))


class Mixture(Composite):
    """One of the kernels, chosen at random for each step (Tierney, 1994).

    It leaves invariant what all its parts do, is reversible if they are, and is irreducible if one
    of them is. A step costs one step of the chosen part. In a batch, each part that any chain chose
    runs for all of them, so with many chains `Compose` does more for the same cost.

    Attributes:
        kernels: The parts. Warm-up tunes each by itself.
        weights: Their probabilities, which sum to one. `None` makes them equal.
    """

    kernels: tuple[Kernel, ...]
    weights: Any

    array_fields: ClassVar[tuple[str, ...]] = ("weights",)

    def __init__(self, *kernels: Kernel, weights: Any = None) -> None:
        vars(self).update(kernels=kernels, weights=weights)
        self.__post_init__()

    def validate(self) -> None:
        super().validate()
        if self.weights is None:
            return
        if jnp.shape(self.weights) != (len(self.kernels),):
            raise ValueError(
                f"weights must have one entry for each of the {len(self.kernels)} kernels; got "
                f"shape {jnp.shape(self.weights)}."
            )
        require("weights", self.weights, "zero or more", lambda x: x >= 0)
        if not is_traced(self.weights) and abs((total := np.sum(self.weights)) - 1) > 1e-5:
            raise ValueError(f"weights must sum to 1; {self.weights} sum to {total:.6g}.")

    @property
    def parts(self) -> Sequence[Kernel]:
        return self.kernels

    def with_parts(self, parts: Sequence[Kernel]) -> Self:
        return self.replace(kernels=tuple(parts))

    @property
    def _probabilities(self) -> Any:
        count = len(self.kernels)
        return np.full(count, 1 / count) if self.weights is None else self.weights
