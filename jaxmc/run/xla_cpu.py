"""Settings that make XLA's CPU back end faster on small models. None of them changes a program.

The CPU runtime launches each fused operation by itself, which costs more than the arithmetic of a
small model. XLA compiles a loop as one function instead if it judges the loop small, and in JAX
0.10 it hardly ever does. There the loop is marked by hand, with the attribute XLA itself uses.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.xla_metadata import set_xla_metadata

from jaxmc.core.program import Options, Program, equations
import os

_MAX_ELEMENTS = int(os.environ.get("MAXEL", 20000))
# Below this many operations on numbers, the search for starts takes far less time to run
# unoptimised than to optimise.
_TINY_WORK = 1000
_SUPPORTED = frozenset(
    """
    abs add add_any and argmax argmin atan atan2 atanh asinh bitcast_convert_type broadcast_in_dim
    ceil clamp closed_call clz concatenate cond convert_element_type copy cos cosh cumsum
    custom_jvp_call custom_vjp_call custom_vmap_call digamma div dot_general dynamic_slice
    dynamic_update_slice eq erf erf_inv erfc exp exp2 expm1 floor gather ge gt integer_pow iota
    is_finite jit le le_to lgamma log log1p logistic lt lt_to max min mul ne neg not one_minus_square
    optimization_barrier or pad pow random_bits random_fold_in random_split random_unwrap
    random_wrap reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum rem reshape rev
    round rsqrt scan scatter scatter-add select_n shift_left shift_right_arithmetic shift_right_logical sign sin sinh
    slice split sqrt square squeeze stack stop_gradient sub tan tanh transpose unstack while xor
    """.split()  # noqa: SIM905
)


def needs_marking() -> bool:
    """Whether this is the one release on which loops are marked by hand."""
    return (
        jax.default_backend() == "cpu"
        and jax.__version_info__[:2] == (0, 10)
        and not os.environ.get("NOFUSE")
    )


def loop_options(marked: bool) -> Options:
    """One function cannot call XLA's kernel library, nor hold the newer emitters' scatter."""
    if not marked:
        return ()
    return (("xla_cpu_experimental_ynn_fusion_type", ""), ("xla_cpu_use_fusion_emitters", False))


def setup_options(density: Any) -> Options:
    """Options for code that calls this density only a few hundred times."""
    if jax.default_backend() != "cpu" or not isinstance(density, Program):
        return ()
    steps = list(equations(density.code.jaxpr))
    loops = any(step.primitive.name in ("scan", "while") for step in steps)
    if loops or sum(map(_elements, steps)) > _TINY_WORK:
        return ()
    return (("xla_backend_optimization_level", 0), *loop_options(needs_marking()))


def fits_one_function(*programs: Any) -> bool:
    """Whether these traced programs are all supported, and small enough to gain."""
    return all(
        step.primitive.name in _SUPPORTED and _elements(step) <= _MAX_ELEMENTS
        for program in programs
        for step in equations(program.jaxpr)
    )


def as_one_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` as a call that is marked to be compiled whole."""

    def marked(*args: Any) -> Any:
        leaves, treedef = jax.tree.flatten(jax.jit(function)(*args))
        # Marking a result marks the call that made it. The last leaf is never a mere input.
        leaves[-1] = set_xla_metadata(leaves[-1], xla_cpu_small_call="true", inlineable="false")
        return treedef.unflatten(leaves)

    return marked


def _elements(step: Any) -> int:
    return max(
        (math.prod(getattr(v.aval, "shape", ())) for v in (*step.invars, *step.outvars)), default=0
    )
