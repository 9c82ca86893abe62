"""What a step reports."""

import dataclasses
import enum
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.core.arrays import Array, PyTree
from jaxmc.core.errors import Problem
from jaxmc.core.space import leaf_names
from jaxmc.core.struct import Struct, static
from jaxmc.core.target import Point


class Fault(enum.IntFlag):
    """The bits of `Info.faults`: what was wrong at a point that a step tried."""

    ZERO_DENSITY = 1
    NAN_DENSITY = 2
    INFINITE_DENSITY = 4
    NAN_GRADIENT = 8
    BAD_DRAW = 16  # a user's exact draw fell where it cannot
    LOOP_CAP = 32  # a loop gave up, and the state stayed
    NAN_BIN = 64  # the value that a flat-histogram kernel bins by was NaN
    FAILED_DRAW = 128  # a draw from a model could not be made, and the chain has stopped


def faults_at(point: Point) -> Array:
    """The `Fault` bits of one point."""
    value = point.log_density
    bad_gradient = False if point.gradient is None else ~jnp.isfinite(point.gradient).all()
    faults = jnp.where(bad_gradient, int(Fault.NAN_GRADIENT), 0)
    faults = jnp.where(value == -jnp.inf, int(Fault.ZERO_DENSITY), faults)
    faults = jnp.where(value == jnp.inf, int(Fault.INFINITE_DENSITY), faults)
    return jnp.where(jnp.isnan(value), int(Fault.NAN_DENSITY), faults).astype(jnp.int32)


class Info(Struct):
    """The statistics of one step. A kernel leaves at `None` those that it does not have.

    Attributes:
        acceptance_rate: The probability of accepting; for `NUTS`, its mean over the trajectory.
        accepted: Whether a proposal was taken.
        log_density: The user's log density at the new state.
        faults: The `Fault` bits of the points tried.
        num_gradients: Gradient evaluations.
        energy: The Hamiltonian at the new state.
        energy_error: Its largest rise along the trajectory.
        diverging: Whether the energy error was huge or not finite.
        tree_depth: How many times the trajectory doubled.
        truncated: Whether the trajectory was cut off by its limit.
        parts: For a composite, the `Info` of each part. Where a part was not chosen, its floats
            are NaN and the rest is zero.
        extras: By name, the statistics that only one method has.
    """

    acceptance_rate: Any = None
    accepted: Any = None
    log_density: Any = None
    faults: Any = None
    num_gradients: Any = None
    energy: Any = None
    energy_error: Any = None
    diverging: Any = None
    tree_depth: Any = None
    truncated: Any = None
    parts: Any = None
    extras: Any = None


class Breakdown(Struct):
    """The chains in which a method could not go on. One is enough to make a run invalid.

    Attributes:
        chains: `[chain]`, true for those.
        detail: A few numbers of each chain, `[chain, ...]`.
        problem: The finding. Its message has the places `{chain}` and `{detail}`.
    """

    chains: Any
    detail: PyTree
    problem: Problem = static()

    def problems(self) -> list[Problem]:
        """The finding for the first such chain, if there is one."""
        for chain in np.flatnonzero(self.chains).tolist():
            detail = describe(jax.tree.map(lambda x, i=chain: np.asarray(x)[i], self.detail))
            message = self.problem.message.format(chain=chain, detail=detail)
            return [dataclasses.replace(self.problem, message=message, chain=chain)]
        return []


def describe(position: PyTree) -> str:
    """A short text of a concrete position, for a message."""
    options: Any = {"formatter": {"float": "{:.4g}".format}, "threshold": 8, "separator": ", "}
    texts = [np.array2string(np.asarray(x), **options) for x in jax.tree.leaves(position)]
    pairs = zip(leaf_names(position), texts, strict=True)
    return texts[0] if hasattr(position, "shape") else ", ".join(map(" = ".join, pairs))


def totals(*infos: Info) -> dict[str, Any]:
    """The fields of an `Info` that add up over several moves."""
    rules = {
        "faults": jnp.bitwise_or,
        "num_gradients": jnp.add,
        "diverging": jnp.logical_or,
        "truncated": jnp.logical_or,
    }
    found = {name: [x for i in infos if (x := getattr(i, name)) is not None] for name in rules}
    return {name: functools.reduce(rules[name], xs) for name, xs in found.items() if xs}


def summed(info: Info) -> dict[str, Any]:
    """`totals` of the moves of several members, whose `Info`s are stacked on a first axis."""
    rules: dict[str, Any] = {
        "faults": jnp.bitwise_or.reduce,
        "num_gradients": functools.partial(jnp.sum, dtype=jnp.int32),
        "diverging": jnp.any,
        "truncated": jnp.any,
    }
    return {name: f(x) for name, f in rules.items() if (x := getattr(info, name)) is not None}


def not_run(shapes: PyTree) -> PyTree:
    """What stands for the `Info` of a move that was not made: NaN for floats, and else zero."""
    return jax.tree.map(
        lambda x: jnp.full(x.shape, jnp.nan if x.dtype.kind == "f" else 0, x.dtype), shapes
    )
