"""Checking and preparing the arguments of `sample`."""

import contextlib
import os
import pathlib
from typing import Any

import jax
import numpy as np
from jax.errors import ConcretizationTypeError, TracerArrayConversionError

from jaxmc.core.arrays import PyTree, namespace, take
from jaxmc.core.cache import Cache
from jaxmc.core.errors import SamplingError
from jaxmc.core.kernel import Kernel, require_start
from jaxmc.core.layered import plain
from jaxmc.core.position import as_stack
from jaxmc.core.program import detach, has_users_code, trace
from jaxmc.core.struct import Struct, is_plain_function
from jaxmc.core.target import Target, TargetLike, as_target

_FEW_ENTRIES = 64


class PerChain(Struct):
    """An exact start for each chain.

    Attributes:
        positions: A position whose leaves have one more axis in front, one entry for each chain.
    """

    positions: PyTree


def first_and_count(position: PyTree, chains: int) -> tuple[PyTree, int]:
    """The first chain's start, and the number of chains."""
    if not isinstance(position, PerChain):
        return position, chains
    given = as_stack(position.positions, "PerChain", "chain")
    return take(given, 0), len(jax.tree.leaves(given)[0])


def starts(kernel: Kernel, target: Target, position: PyTree, chains: int) -> tuple[PyTree, PyTree]:
    """One position in the kernel's dtypes, and the positions of all chains."""
    first, chains = first_and_count(position, chains)
    require_start(kernel, first)
    given = one = kernel.conform(target, first)
    if isinstance(position, PerChain):
        given = as_stack(position.positions, "PerChain", "chain")

    def for_all(x: Any, like: Any) -> Any:
        return namespace(x).broadcast_to(x.astype(like.dtype, copy=False), (chains, *like.shape))

    return one, jax.tree.map(for_all, given, one)


def require_suitable(kernel: Kernel, target: Target) -> None:
    """Refuse to move through real numbers on a model whose states can be counted."""
    for atom in kernel.atoms() if target.is_discrete else ():
        if atom.kernel.cache >= Cache.COORDINATES:
            raise SamplingError(
                f"{type(atom.kernel).__name__} moves real numbers, and the states of "
                f"{type(target).__name__} are discrete. Leave kernel=None for the model's own."
            )


def gather_target(target: TargetLike, args: Any, constraints: PyTree) -> Target:
    """One `Target` from the arguments that describe it."""
    if not isinstance(args, tuple | list):
        raise ValueError(f"args must be a tuple, such as (data,); got a {type(args).__name__}.")
    target = as_target(target)
    for name, value in (("args", args or None), ("constraints", constraints)):
        if value is not None and getattr(target, name):
            raise ValueError(f"{name} is given twice: to sample, and in the Target.")
    args = jax.tree.map(_as_data, tuple(args) or target.args)
    constraints = target.constraints if constraints is None else constraints
    if is_plain_function(constraints):
        constraints = constraints(*args)
    return target.replace(args=args, constraints=constraints)


def bind_target(target: Target, position: PyTree) -> Target:
    """The target with its data on the device, and the user's function traced afresh."""
    if (function := target.function) is not None:  # else the model is its own density
        try:
            checked = detach(lambda x, *args: Target(function, args)(x), position, *target.args)
        except (TracerArrayConversionError, ConcretizationTypeError) as error:
            error.add_note(
                "Write the log density with jax.numpy and jax.scipy, not NumPy or SciPy, and "
                "with jnp.where in place of if."
            )
            raise
        target = target.replace(function=checked)
    target.space(position)  # names a faulty constraint before JAX trips over it
    return jax.device_put(target)


def bind_record(record: Any, target: Target, position: PyTree) -> tuple[Any, bool]:
    """The function whose values are stored, traced afresh, and whether it adds a digest.

    A target with many entries may define `digest(position)`, a few numbers to judge the run by.
    Unless the user's record is small itself, the function then returns the draw and its digest.
    """
    record = None if record is None else detach(record, position)
    if (digest := getattr(target, "digest", None)) is None:
        return record, False
    if record is not None:
        entries = sum(x.size for x in jax.tree.leaves(jax.eval_shape(record, position)))
        if entries <= _FEW_ENTRIES:
            return record, False
    return detach(lambda x: (x if record is None else record(x), digest(x)), position), True


def closed_over(kernel: Kernel, target: Target, record: Any, position: PyTree) -> list[Any]:
    """The arrays that the user's code reads besides its arguments. Some may be tracers."""
    if not has_users_code((kernel, target, record)):
        return []

    def use_everything(position: PyTree) -> PyTree:
        state = kernel.step(jax.random.key(0), target, kernel.init(target, position))
        return state, record and record(plain(position))

    return trace(use_everything, position).constants


def _as_data(leaf: Any) -> Any:
    if not isinstance(leaf, jax.Array) and hasattr(leaf, "__array__"):
        leaf = np.asarray(leaf)  # a pandas column, say
    try:
        jax.typeof(leaf)
    except TypeError:
        raise ValueError(
            f"args must hold numbers and numeric arrays; got {leaf!r:.80}. "
            "Bind anything else to the density with functools.partial."
        ) from None
    return leaf


def require_memory(needed: int) -> None:
    """Refuse a run whose draws could not be held."""
    available = _host_memory()
    if needed > 0.8 * available:
        raise SamplingError(
            f"The draws would take {needed / 2**30:,.1f} GiB, and this machine has "
            f"{available / 2**30:,.1f} GiB of memory. Keep fewer draws with thin=, store only "
            "what you need with record=, or keep only means and variances with stream=True."
        )


def _host_memory() -> float:
    limits = [float("inf")]
    with contextlib.suppress(AttributeError, ValueError):  # Windows has no sysconf
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with contextlib.suppress(OSError, ValueError):  # a container's limit, if it has one
        limits.append(int(pathlib.Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)
