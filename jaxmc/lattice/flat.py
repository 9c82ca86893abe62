"""Choosing how the sites of a lattice model are updated under a flat-histogram bias."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from jaxmc.core.arrays import Array, is_traced
from jaxmc.core.kernel import Kernel
from jaxmc.core.program import trace
from jaxmc.core.target import Target
from jaxmc.kernels.gibbs.entrywise import Entrywise
from jaxmc.kernels.metropolis.hastings import MetropolisHastings
from jaxmc.lattice.flat_layout import Levels, layout_of
from jaxmc.lattice.flat_sweep import BiasedSweep
from jaxmc.lattice.ising import SpinModel
from jaxmc.lattice.model import LatticeModel

# The share of proposals that change nothing. Certain flips would make a sweep periodic.
_RESTS = 1 / 8


def kernel_under_bias(model: LatticeModel, by: Any) -> Kernel | None:
    """`BiasedSweep` if the bin follows from one integer sum, or else sweeps of density calls."""
    if model.log_count is None:
        return None
    kind = type(model)
    is_plain = kind.__call__ is LatticeModel.__call__ and kind.logdensity is Target.logdensity
    if is_plain and (sweep := _local(model, by)):
        return sweep
    form = jax.tree.map(lambda _: None, model)  # a proposal reads none of its numbers
    return Entrywise(MetropolisHastings(functools.partial(_propose, form)))


def _propose(model: LatticeModel, key: Array, value: Array) -> Array:
    for_value, for_rest = jax.random.uniform(key, (2,))
    return jnp.where(for_rest < _RESTS, value, model.propose(for_value, value)).astype(value.dtype)


def _local(model: LatticeModel, by: Any) -> BiasedSweep | None:
    if (layout := layout_of(model.geometry)) is None:
        return None
    example, is_spins = np.ones(model.shape, np.int32), isinstance(model, SpinModel)
    has_field = is_traced(model.tilt) or bool(np.any(model.tilt))
    if model.couplings is None or model.couplings.dtype.kind == "i":
        levels = Levels.of_bonds(layout, is_spins)
        if by is None and not has_field:
            return BiasedSweep(layout, levels, None, has_rest=False)
        if by is not None and (value := _as_function_of(model.bond_sum, by, example)):
            return BiasedSweep(layout, levels, value, has_rest=has_field)
    spin_sum = getattr(model, "spin_sum", None)
    if by is not None and spin_sum and (value := _as_function_of(spin_sum, by, example)):
        return BiasedSweep(layout, Levels.of_spins(layout), value, has_rest=True)
    return None


def _as_function_of(statistic: Any, by: Any, example: np.ndarray) -> Callable[..., Any] | None:
    """`f` with `by(x) = f(statistic(x))`, if `by` begins with that call and reads `x` no more."""
    whole, shape = jax.make_jaxpr(lambda x: by(x), return_shape=True)(example)
    program, cut = whole.jaxpr, len(jax.make_jaxpr(lambda x: statistic(x))(example).eqns)
    if not hasattr(shape, "shape") or len(program.eqns) < cut:
        return None
    value = program.eqns[cut - 1].outvars[:1]
    head = program.replace(eqns=program.eqns[:cut], outvars=value)
    tail = program.replace(eqns=program.eqns[cut:], invars=value)

    known = {*tail.constvars, *value, *(out for step in tail.eqns for out in step.outvars)}
    reads = [*tail.outvars, *(atom for step in tail.eqns for atom in step.invars)]
    if not all(isinstance(atom, Literal) or atom in known for atom in reads):
        return None
    found = trace(lambda x: jax.core.eval_jaxpr(head, whole.consts, x)[0], example)
    wanted = trace(statistic, example)
    if found.code is not wanted.code or not all(map(_same, found.constants, wanted.constants)):
        return None
    return lambda level: jax.core.eval_jaxpr(tail, whole.consts, level)[0]


def _same(first: Any, second: Any) -> bool:
    return first is second or (not is_traced(first, second) and np.array_equal(first, second))
