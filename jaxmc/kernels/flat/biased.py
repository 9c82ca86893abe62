"""The binning and the biased target that all flat-histogram methods share."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from jaxmc.core.arrays import Array, PyTree, full_precision, lookup
from jaxmc.core.lockstep import repeat
from jaxmc.core.reweighted import Reweighted
from jaxmc.core.target import as_scalar


class Binned(NamedTuple):
    """The terms of a biased density: the user's log density, and the bin."""

    log_density: Array
    bin: Array


class Biased(Reweighted):
    """The user's density times `exp(-bias[bin])`. A constraint's Jacobian is never binned.

    Attributes:
        by: The function of the position to bin by, or `None` for minus the log density.
        edges: The upper ends of all bins but the last.
        bias: One number for each bin.
    """

    by: Any = None
    edges: Any = None
    bias: Any = None

    @property
    def nowhere(self) -> int:
        """The bin number of a NaN value: one past the last."""
        return len(self.edges) + 1

    def bin_of(self, value: Array) -> Array:
        """The bin `(low, high]` of each value."""
        depth = len(self.edges).bit_length()
        edges = jnp.asarray(self.edges, value.dtype)
        edges = jnp.pad(edges, (0, 2**depth - len(edges)), constant_values=jnp.inf)

        # `jnp.searchsorted` does the same, with operations that keep a CPU's loop in pieces.
        def halve(done: Array, found: Array) -> Array:
            further = found + (2 ** (depth - 1) >> done)
            return jnp.where(lookup(edges, further - 1) < value, further, found)

        found = repeat(depth, halve, jnp.zeros(value.shape, jnp.int32))
        return jnp.where(jnp.isnan(value), self.nowhere, found)

    def bias_of(self, bins: Array) -> Array:
        """The bias of each bin. Walkers are let into `nowhere`, so that the fault is seen."""
        return lookup(jnp.append(self.bias, self.bias.min()), bins)

    def terms(self, position: PyTree) -> Binned:
        log_density = self.function(position)
        value = -log_density if self.by is None else bin_value(self.by, position)
        return Binned(log_density, self.bin_of(lax.stop_gradient(value)))

    def combine(self, terms: Binned) -> Array:
        return terms.log_density - self.bias_of(terms.bin)


def bin_value(by: Any, position: PyTree) -> Array:
    """`by(position)`, as a float. It need not be differentiable."""
    with full_precision():
        return as_scalar(by(lax.stop_gradient(position)), "by", position)
