"""Right derivatives of a run's averages, with no differentiation through its loop.

The draws are held fixed in unconstrained coordinates, and weighted by the density at the traced
parameters over the density at their values. Those weights are all one, but they have the
derivatives of every order: the first gives `d E[f] = E[df] + Cov(f, d log p)`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxmc.core.arrays import Array, PyTree, is_traced
from jaxmc.core.program import call, equations, trace
from jaxmc.core.target import Target
from jaxmc.diagnostics.weighted import Weighting

# Draws are differentiated in groups whose intermediate values have about this many entries.
_GROUP_ENTRIES = 2**24


class Sensitivity(NamedTuple):
    """Zeros that carry derivatives. They cost nothing unless they are differentiated.

    Attributes:
        tilts: `[chain, draw]`, the change in each draw's log weight.
        shifts: The change in each leaf of the draws, or `None` where no traced bound moves it.
    """

    tilts: Array
    shifts: list[Any]

    @classmethod
    def of(cls, target: Target, draws: PyTree, log_weights: Any) -> Any:
        """That of these positions. `None` outside a trace."""
        if not is_traced(draws):
            return None
        one = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[2:], x.dtype), draws)
        moves = [is_traced(c) or None for c in target.space(one).constraints]
        draws, log_weights = lax.stop_gradient((draws, log_weights))
        return call(_sensitivity, target, draws, log_weights, moves)

    def moved(self, draws: PyTree) -> PyTree:
        """The draws with the derivatives that they have at fixed coordinates."""
        leaves, treedef = jax.tree.flatten(lax.stop_gradient(draws))
        pairs = zip(leaves, self.shifts, strict=True)
        return jax.tree.unflatten(
            treedef, [x if shift is None else x + shift for x, shift in pairs]
        )

    def mean(self, weighting: Weighting, values: Array) -> Array:
        """The weighted mean of `[chain, draw, ...]`, with its derivatives."""
        centre, ratios = lax.stop_gradient(weighting.mean(values)), jnp.exp(self.tilts)
        gaps = (values - centre) * jnp.expand_dims(ratios, range(2, values.ndim))
        return centre + derivatives_of(weighting.mean(gaps) / weighting.mean(ratios))

    def with_evidence(self, estimates: dict[str, Any], log_weights: Any) -> dict[str, Any]:
        """The estimates, where "log_evidence" has its derivatives."""
        if "log_evidence" not in estimates:
            return estimates
        change = jnp.log(Weighting(lax.stop_gradient(log_weights)).mean(jnp.exp(self.tilts)))
        value = lax.stop_gradient(estimates["log_evidence"]) + derivatives_of(change)
        return estimates | {"log_evidence": value}


@jax.custom_jvp
def derivatives_of(x: Array) -> Array:
    """Zero, with the derivatives of `x`."""
    # XLA drops `x`, but `vmap` must see that the result is batched whenever its tangent is.
    return jnp.where(False, x, 0)


derivatives_of.defjvp(lambda primals, tangents: (derivatives_of(*primals), tangents[0]))


def over_draws(function: Callable[[PyTree], PyTree], draws: PyTree) -> PyTree:
    """`function` of each of `[chain, draw, ...]`, in memory that is bounded under `grad` too."""
    shape = jax.tree.leaves(draws)[0].shape[:2]
    flat = jax.tree.map(lambda x: x.reshape(shape[0] * shape[1], *x.shape[2:]), draws)
    steps = equations(trace(function, jax.tree.map(lambda x: x[0], flat)).code.jaxpr)
    entries = sum(getattr(v.aval, "size", 0) for step in steps for v in step.outvars)
    group = max(1, _GROUP_ENTRIES // max(entries, 1))
    if group >= shape[0] * shape[1]:
        values = jax.vmap(function)(flat)
    else:
        values = lax.map(jax.checkpoint(function), flat, batch_size=group)
    return jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), values)


def _sensitivity(target: Target, draws: PyTree, log_weights: Any, moves: list[Any]) -> Sensitivity:
    def change(position: PyTree) -> Sensitivity:
        leaves, treedef = jax.tree.flatten(position)
        shifts, log_jacobian = list(moves), jnp.asarray(0.0)
        for i, constraint in enumerate(target.space(position).constraints):
            if constraint and moves[i] is not None:
                value, term = constraint.constrain(
                    lax.stop_gradient(constraint.unconstrain(leaves[i]))
                )
                shifts[i] = derivatives_of(value.astype(leaves[i].dtype))
                leaves[i], log_jacobian = leaves[i] + shifts[i], log_jacobian + term
        value = target(jax.tree.unflatten(treedef, leaves)) + log_jacobian
        return Sensitivity(derivatives_of(value), shifts)

    return over_draws(change, jax.tree.map(Weighting(log_weights).masked, draws))
