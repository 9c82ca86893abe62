"""Asking XLA to compile a loop of small operations as one CPU function.

XLA's CPU runtime launches each fused operation by itself, which costs more than the arithmetic
of a small model. It compiles a loop as one function only if it judges the loop small, and in
JAX 0.10 hardly any is. The attribute that marks such a loop can be set from JAX.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.xla_metadata import set_xla_metadata

from jaxmc.core.program import equations

# Operations that XLA would hand to a library cannot be part of such a function.
COMPILER_OPTIONS = (("xla_cpu_experimental_ynn_fusion_type", ""),)
import os

_MAX_ELEMENTS = int(os.environ.get("MAXEL", 20000))
_SUPPORTED = frozenset(
    """
    abs add add_any and argmax argmin atan atan2 atanh asinh bitcast_convert_type broadcast_in_dim
    ceil clamp closed_call clz concatenate cond convert_element_type copy cos cosh cumsum
    custom_jvp_call custom_vjp_call custom_vmap_call digamma div dot_general dynamic_slice
    dynamic_update_slice eq erf erf_inv erfc exp exp2 expm1 floor gather ge gt integer_pow iota
    is_finite jit le le_to lgamma log log1p logistic lt lt_to max min mul ne neg not one_minus_square
    optimization_barrier or pad pow random_bits random_fold_in random_split random_unwrap
    random_wrap reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum rem reshape rev
    round rsqrt scan select_n shift_left shift_right_arithmetic shift_right_logical sign sin sinh
    slice split sqrt square squeeze stack stop_gradient sub tan tanh transpose unstack while xor
    """.split()  # noqa: SIM905
)


def is_available() -> bool:
    return jax.default_backend() == "cpu" and not os.environ.get("NOFUSE")


def suits(*programs: Any) -> bool:
    """Whether these traced programs are all supported, and small enough to gain."""
    steps = [equation for program in programs for equation in equations(program.jaxpr)]
    if os.environ.get("DBG"):
        print(
            {e.primitive.name for e in steps} - _SUPPORTED,
            max(math.prod(v.aval.shape) for e in steps for v in e.outvars),
        )
    return all(
        step.primitive.name in _SUPPORTED
        and all(math.prod(var.aval.shape) <= _MAX_ELEMENTS for var in step.outvars)
        for step in steps
    )


def wrap(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` as a call that is marked to be compiled whole."""

    def marked(*args: Any) -> Any:
        leaves, treedef = jax.tree.flatten(jax.jit(function)(*args))
        # Marking a result marks the call that made it. The last leaf is never a mere input.
        leaves[-1] = set_xla_metadata(leaves[-1], xla_cpu_small_call="true", inlineable="false")
        return treedef.unflatten(leaves)

    return marked
