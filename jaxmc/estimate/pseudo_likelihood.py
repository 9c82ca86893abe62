"""Maximum pseudo-likelihood."""

from collections.abc import Callable
from typing import Any

import jax

from jaxmc.core.arrays import Array, PyTree, blank_unless
from jaxmc.core.errors import SamplingError
from jaxmc.core.info import describe
from jaxmc.direct.checks import verify
from jaxmc.direct.simulate import run
from jaxmc.estimate.fitting import Fitting
from jaxmc.estimate.newton import Peak, maximise
from jaxmc.kernels.intractable import models

_MOST_STEPS = 100


def maximum_pseudo_likelihood(
    model: Callable[..., Any],
    data: PyTree,
    position: PyTree,
    *,
    args: tuple[Any, ...] = (),
    constraints: PyTree = None,
    stacked: bool = False,
) -> PyTree:
    """The parameters that best predict each entry of the data from the rest (Besag, 1975).

    It needs no simulation, and is consistent, but under strong dependence it is far less precise
    than `maximum_likelihood`, whose arguments these are. The model is a lattice model, has a method
    `log_pseudo_likelihood(x)`, or is any density of up to 4,096 booleans.

    Returns:
        A pytree like `position`. Under `jit` or `vmap` it is NaN where there is no maximum.

    Raises:
        SamplingError: There is no maximum.
    """
    fitting = Fitting.of(model, data, position, args, constraints, stacked)
    if not fitting.inspected(models.has_pseudo_likelihood):
        raise SamplingError(
            "The pseudo-likelihood needs each entry's law given the rest. Use a lattice model, "
            f"give the data as at most {models.MOST_FLIPS:,} booleans, or give what model(theta) "
            "returns a method log_pseudo_likelihood(x)."
        )
    zero = fitting.refusal("maximum_pseudo_likelihood")

    def search() -> tuple[PyTree, Array]:
        peak = pseudo_peak(fitting)
        return jax.tree.map(lambda x: x + zero, fitting.position(peak.at)), peak.is_maximum

    estimate, is_maximum = run(search)
    verify(
        is_maximum,
        lambda: (
            "The maximum pseudo-likelihood estimate does not exist: the pseudo-likelihood is flat "
            f"or still rising at {describe(estimate)}. Either the other entries predict some "
            "entries perfectly, or the data do not identify a parameter."
        ),
    )
    return blank_unless(is_maximum, estimate)


def pseudo_peak(fitting: Fitting) -> Peak:
    """Where a climb of the pseudo-likelihood from the user's start ends."""

    def objective(coordinates: Array) -> Array:
        model = fitting.model_at(coordinates)
        terms = jax.vmap(lambda x: models.log_pseudo_likelihood(model, x))(fitting.data)
        return terms.sum().astype(coordinates.dtype)

    return maximise(objective, fitting.space.unconstrain(fitting.start), _MOST_STEPS)
