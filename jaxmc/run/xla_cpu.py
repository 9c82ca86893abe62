"""Settings that make XLA's CPU back end faster on small models. None of them changes a program.

The CPU runtime launches each fused operation by itself, which costs more than the arithmetic of a
small model. XLA compiles a loop as one function instead if it judges the loop small, and in JAX
0.10 it hardly ever does. There the loop is marked by hand, with the attribute XLA itself uses.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Jaxpr

from jaxmc.core.chains_last import ALONG_AXES, ELEMENTWISE
from jaxmc.core.program import Options, Program, equations, trace

# Past this much arithmetic in one operation, XLA's own kernels and threads are faster.
_MAX_ELEMENTS, _MAX_PRODUCTS = 3000, 16384
# Below this many operations on numbers, the search for starts takes far less time to run
# unoptimised than to optimise.
_TINY_WORK = 1000
# One function cannot call XLA's kernel library, nor hold the newer emitters' scatter.
_OLDER_EMITTERS = (
    ("xla_cpu_experimental_ynn_fusion_type", ""),
    ("xla_cpu_use_fusion_emitters", False),
)
_ARITHMETIC = ELEMENTWISE | {name for name in ALONG_AXES if name.startswith("reduce")}
_OTHER_SUPPORTED = ALONG_AXES | frozenset(
    """
    bitcast_convert_type broadcast_in_dim closed_call cond custom_jvp_call custom_vmap_call
    dynamic_slice dynamic_update_slice gather iota jit pad random_bits random_fold_in random_split
    random_unwrap random_wrap reshape scan scatter scatter-add slice transpose while
    """.split()  # noqa: SIM905
)


def needs_marking() -> bool:
    """Whether this is the one release on which loops are marked by hand."""
    return jax.default_backend() == "cpu" and jax.__version_info__[:2] == (0, 10)


def loop_options(program: Jaxpr) -> Options:
    """The compiler options for a program that may end in `as_one_function`."""
    is_marked = any(step.primitive.name == "xla_metadata_value" for step in program.eqns)
    return _OLDER_EMITTERS if is_marked else ()


def setup_options(density: Any) -> Options:
    """Options for code that calls this density only a few hundred times."""
    if jax.default_backend() != "cpu" or not isinstance(density, Program):
        return ()
    steps = list(equations(density.code.jaxpr))
    loops = any(step.primitive.name in ("scan", "while") for step in steps)
    if loops or sum(map(_elements, steps)) > _TINY_WORK:
        return ()
    return (("xla_backend_optimization_level", 0), *(_OLDER_EMITTERS if needs_marking() else ()))


def fits_one_function(*programs: Any) -> bool:
    """Whether these traced programs are all supported, and small enough to gain."""

    def fits(step: Any) -> bool:
        name = step.primitive.name
        if name == "dot_general":
            (summed, _), _ = step.params["dimension_numbers"]
            terms = math.prod(step.invars[0].aval.shape[axis] for axis in summed)
            return terms * step.outvars[0].aval.size <= _MAX_PRODUCTS
        return _elements(step) <= _MAX_ELEMENTS if name in _ARITHMETIC else name in _OTHER_SUPPORTED

    return all(fits(step) for program in programs for step in equations(program.jaxpr))


def as_one_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` as a call that is marked to be compiled whole."""

    def marked(*args: Any) -> Any:
        program = trace(function, *args)
        inputs, treedef = jax.tree.flatten((program, args))

        @jax.jit
        def whole(filled: dict[int, Any]) -> Any:
            leaves = [filled[i] if i in filled else jnp.zeros_like(x) for i, x in enumerate(inputs)]
            program, args = jax.tree.unflatten(treedef, leaves)
            # XLA aborts the process if it has optimised away every use of an input of such a
            # call. Returning a number from each input rules that out.
            return program(*args), [x.reshape(1, -1)[:, :1] for x in filled.values()]

        outputs, uses = whole({i: jnp.asarray(x) for i, x in enumerate(inputs) if jnp.size(x)})
        # Marking one result marks the call that made it; the barrier keeps the rest alive.
        uses[0] = set_xla_metadata(uses[0], xla_cpu_small_call="true", inlineable="false")
        return jax.lax.optimization_barrier((outputs, uses))[0]

    return marked


def _elements(step: Any) -> int:
    return max(
        (math.prod(getattr(v.aval, "shape", ())) for v in (*step.invars, *step.outvars)), default=0
    )
