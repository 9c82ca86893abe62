"""Thermodynamic estimates from a run, with their errors."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxmc import diagnostics
from jaxmc.core.arrays import AnyArray, namespace

# An autocorrelation is summed over about this many of its own times.
_WINDOW = 6


class Measurement(NamedTuple):
    """A value and its standard error. Both have the batch axes of the run."""

    value: Any
    mcse: Any

    def __repr__(self) -> str:
        if isinstance(self.value, np.floating):
            return f"{self.value:.6g} ± {self.mcse:.2g}"
        return f"Measurement(value={self.value!r}, mcse={self.mcse!r})"


class Observables(NamedTuple):
    """Estimates for a lattice of `N` sites, with energy `e` for each site and magnetisation `m`.

    Attributes:
        energy: `<e>`.
        abs_magnetization: `<|m|>`.
        specific_heat: `N * beta**2 * (<e**2> - <e>**2)`.
        susceptibility: `N * beta * (<m**2> - <|m|>**2)`.
        binder_cumulant: `1 - <m**4> / (3 * <m**2>**2)`.
        energy_time: The integrated autocorrelation time of `e`, in draws; 1/2 if independent.
        magnetization_time: The same for `|m|`.
    """

    energy: Measurement
    abs_magnetization: Measurement
    specific_heat: Measurement
    susceptibility: Measurement
    binder_cumulant: Measurement
    energy_time: Measurement
    magnetization_time: Measurement


def observables(model: Any, result: Any) -> Observables:
    """The `Observables` of an `Ising` or `Potts` model.

    An estimate is linearised about the means that it is made of, and its error is the Monte Carlo
    standard error of that series. So errors count autocorrelation and disagreement between chains,
    and are too small only where `Result.problems` says that the run is too short. Those of the
    times follow Madras and Sokal (1988). It works under `jit` and `vmap`.

    Args:
        model: The run's target. After `vmap`, its `beta` has the batch axes.
        result: A `Result` of `sample`, with `record=model.measure` or with whole lattices.
    """
    if not hasattr(model, "energy"):
        raise ValueError(f"model must be an Ising or a Potts; got a {type(model).__name__}.")
    series, batch_axes = _measured(result), np.ndim(result.valid)
    xp = namespace(series, model.beta, result.valid)
    dtype = np.float64 if xp is np else jnp.result_type(float)
    e, m = (xp.moveaxis(xp.asarray(x, dtype), (-2, -1), (0, 1)) for x in series)
    if e.ndim != batch_axes + 2 or np.shape(model.beta) not in ((), e.shape[2:]):
        raise ValueError(
            f"The run has the batch axes {np.shape(result.valid)}, but its energies have shape "
            f"{series[0].shape} and the model's beta has shape {np.shape(model.beta)}."
        )
    beta, count = xp.asarray(model.beta, dtype), e.shape[0] * e.shape[1]
    if xp is np:
        _require_same_beta(model, result, series[0])

    def blanked(value: AnyArray, error: AnyArray) -> Measurement:
        return Measurement(*(xp.where(result.valid, x, xp.nan)[()] for x in (value, error)))

    def mean(x: AnyArray) -> Measurement:
        return blanked(x.mean((0, 1)), diagnostics.mcse(x))

    def variance(x: AnyArray, scale: AnyArray) -> Measurement:
        value, error = mean((x - x.mean((0, 1))) ** 2)
        # Deviations from the run's own mean fall short by the variance of that mean.
        value += xp.nan_to_num(diagnostics.mcse(x)) ** 2
        return Measurement(scale * value, abs(scale) * error)

    def time(x: AnyArray) -> Measurement:
        value = count / (2 * diagnostics.ess(x, "mean"))
        return blanked(value, value * xp.sqrt(2 * (2 * _WINDOW * value + 1) / count))

    with np.errstate(all="ignore"):
        second, fourth = (m**2).mean((0, 1)), (m**4).mean((0, 1))
        linearised = (2 * fourth * m**2 / second - m**4) / (3 * second**2)
        return Observables(
            mean(e),
            mean(m),
            variance(e, model.size * beta**2),
            variance(m, model.size * beta),
            blanked(1 - fourth / (3 * second**2), diagnostics.mcse(linearised)),
            time(e),
            time(m),
        )


def _require_same_beta(model: Any, result: Any, energies: AnyArray) -> None:
    """Another `beta` would scale the specific heat and the susceptibility."""
    seen = result.info.log_density
    if np.shape(seen) != energies.shape:
        return
    expected = -np.asarray(model.beta)[..., None] * model.size * np.asarray(energies)[..., -1]
    agrees = np.isclose(np.asarray(seen)[..., -1], expected, rtol=1e-3, atol=1e-3).all(-1)
    if (np.asarray(result.valid) & ~agrees).any():
        raise ValueError(
            "The run was made at another beta than this model's. For runs from a vmap over "
            "temperatures, call observables inside the vmap, with each run's own model."
        )


def _measured(result: Any) -> list[AnyArray]:
    if result.log_weights is not None:
        raise ValueError("observables needs unweighted draws; use Result.mean for weighted ones.")
    for source in (result.draws, result.evidence.digest):
        if isinstance(source, dict) and source.keys() >= {"energy", "abs_magnetization"}:
            return [source["energy"], source["abs_magnetization"]]
    raise ValueError(
        "The draws must be whole lattices, or hold 'energy' and 'abs_magnetization': "
        "sample with record=model.measure."
    )
