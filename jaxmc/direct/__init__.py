"""Direct simulation: independent draws, and estimates made from them.

Everything works under `jit` and `vmap`. Untraced, a result that cannot be right raises
`SamplingError`. Traced, it is NaN and its `valid` is false, for that batch member alone.
"""

from jaxmc.direct.estimate import Estimate, average
from jaxmc.direct.gaussian import conditional_normal, draw_conditional_normal, inverse_wishart
from jaxmc.direct.generator import minimal_standard, minimal_standard_uniform
from jaxmc.direct.integration import integrate
from jaxmc.direct.inversion import Sample, categorical, inverse_cdf, quantile_function
from jaxmc.direct.rejection import Accepted, accept_reject
from jaxmc.direct.tail import pareto_k
from jaxmc.direct.weighting import Weighted, importance, weigh

__all__ = [
    "Accepted",
    "Estimate",
    "Sample",
    "Weighted",
    "accept_reject",
    "average",
    "categorical",
    "conditional_normal",
    "draw_conditional_normal",
    "importance",
    "integrate",
    "inverse_cdf",
    "inverse_wishart",
    "minimal_standard",
    "minimal_standard_uniform",
    "pareto_k",
    "quantile_function",
    "weigh",
]
