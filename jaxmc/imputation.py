"""Multiple imputation of multivariate normal data, by data augmentation (Tanner and Wong, 1987)."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_solve

from jaxmc.core.arrays import Array, PyTree, is_traced
from jaxmc.core.checks import count, require_choice
from jaxmc.core.errors import SamplingError
from jaxmc.direct import draw_conditional_normal, inverse_wishart
from jaxmc.kernels.gibbs.gibbs import Conditional, Gibbs
from jaxmc.run.inputs import PerChain
from jaxmc.run.result import Result
from jaxmc.run.sample import sample

__all__ = ["complete", "impute"]

_METHODS = ("two_step", "three_step")
# A variance under this many roundings of the columns' own cannot be drawn to within 1%.
_LEAST_VARIANCE = 200
_USE_RIDGE = "pass ridge=1, a weak proper prior"


def impute(
    key: int | Array,
    data: Any,
    *,
    method: str = "two_step",
    ridge: float = 0.0,
    chains: int = 4,
    warmup: int = 500,
    draws: int = 1000,
    thin: int = 1,
    progress: bool | None = None,
) -> Result:
    """The posterior of a normal mean, a covariance and the gaps, which must be missing at random.

    The prior is flat in the mean, and `det(covariance) ** (-(p + 1) / 2)` for `p` columns. A step
    costs one factorisation for each pattern of gaps, and nothing for a complete row. It mixes
    slowly if most of the information on a parameter is missing. It is the data augmentation of
    Tanner and Wong (1987), whose steps leave the posterior invariant.

    Args:
        key: An integer seed, a typed key or a legacy key.
        data: A row for each case: an array with NaN for gaps, a masked array, lists with `None`,
            or a pandas `DataFrame`. It cannot be traced, because the gaps set the draws' shape.
        method: "two_step" draws the mean and the covariance together. "three_step" draws each given
            the other, which has the same posterior and mixes a little more slowly.
        ridge: Adds this many imaginary rows to the prior of the covariance, with the observed
            variances and no correlation. It lets the data have few complete rows, or none.
        chains, warmup, draws, thin, progress: As for `sample`.

    Returns:
        A `Result` whose draws, in the data's units and in float64, are "mean", "covariance" and
        "missing": the gaps in row-major order. Its `state` is in standardised units.

    Raises:
        SamplingError: A column is empty, constant, infinite or not numeric, columns are collinear,
            or there are too few rows for a proper posterior.
    """
    require_choice("method", method, _METHODS)
    if not 0 <= ridge < np.inf:
        raise ValueError(f"ridge must be a non-negative number; got {ridge!r}.")
    table, names = _read(data)
    _check_columns(table, names, ridge)
    # In standard units float32 is enough, whatever the columns' offsets and scales.
    centre, spread = np.nanmean(table, 0), np.nanstd(table, 0)
    model = _Model.of((table - centre) / spread, names, ridge)
    result = sample(
        key,
        model.logdensity,
        PerChain(model.starts(count("chains", chains, 1))),
        model.kernel(method),
        warmup=warmup,
        draws=draws,
        thin=thin,
        progress=progress,
    )
    columns = np.nonzero(np.isnan(table))[1]
    return result.replace(
        draws={
            "covariance": result.draws["covariance"] * np.outer(spread, spread),
            "mean": result.draws["mean"] * spread + centre,
            "missing": result.draws["missing"] * spread[columns] + centre[columns],
        }
    )


def complete(data: Any, result: Result, sets: int = 5) -> Any:
    """Copies of `data` with the gaps filled, from draws spread evenly over the chains.

    Args:
        data: What was given to `impute`.
        result: What it returned.
        sets: The number of copies.

    Returns:
        A list of `DataFrame`s for a `DataFrame`, or else an array `[sets, rows, columns]`.
    """
    table, _ = _read(data)
    gaps, missing = np.isnan(table), np.asarray(result.draws["missing"])
    if (gaps.sum(), table.shape[1]) != (missing.shape[-1], result.draws["mean"].shape[-1]):
        raise ValueError("The result is not that of these data: their gaps or columns differ.")
    total = missing.shape[0] * missing.shape[1]
    if count("sets", sets, 1) > total:
        raise ValueError(f"sets must be at most the {total:,} draws of the result; got {sets}.")
    picks = np.unravel_index(np.arange(1, sets + 1) * total // sets - 1, missing.shape[:2])
    tables = np.repeat(table[None], sets, 0)
    tables[:, gaps] = missing[picks]
    if _is_frame(data):
        return [type(data)(filled, index=data.index, columns=data.columns) for filled in tables]
    return tables


@dataclasses.dataclass(frozen=True, eq=False)
class _Model:
    """Standardised data, with their joint density and its conditionals.

    Attributes:
        rows: The rows that have gaps, which are NaN.
        full_count, full_mean, full_scatter: All that is needed of the complete rows.
        guess: A rough covariance.
    """

    rows: np.ndarray
    full_count: int
    full_mean: np.ndarray
    full_scatter: np.ndarray
    guess: np.ndarray
    ridge: float

    @classmethod
    def of(cls, table: np.ndarray, names: list[str], ridge: float) -> Self:
        has_gaps, size = np.isnan(table).any(1), table.shape[1]
        full = table[~has_gaps]
        if len(full) <= size and not ridge:
            raise SamplingError(
                f"The posterior is improper: {size} columns need at least {size + 1} complete "
                f"rows, and there are {len(full)}. Drop sparse columns, or {_USE_RIDGE}."
            )
        mean = full.sum(0) / max(len(full), 1)
        scatter = (full - mean).T @ (full - mean)
        guess = (scatter + ridge * np.eye(size)) / (len(full) + ridge)
        _check_rank(guess, names, ridge)
        return cls(table[has_gaps], len(full), mean, scatter, guess, float(ridge))

    def starts(self, chains: int) -> PyTree:
        """Chains start with their gaps up to a standard deviation apart, so that R-hat can tell."""
        offsets = np.linspace(-1, 1, chains)[:, None]
        return {
            "covariance": np.tile(self.guess, (chains, 1, 1)),
            "mean": offsets * np.ones(len(self.guess)),
            "missing": offsets * np.ones(np.isnan(self.rows).sum()),
        }

    def kernel(self, method: str) -> Gibbs:
        """The sweep. The gaps come last, so that empty rows agree with the recorded parameters."""
        parameters: dict[Any, Conditional] = (
            {("mean", "covariance"): Conditional(self.draw_both)}
            if method == "two_step"
            else {
                "mean": Conditional(self.draw_mean),
                "covariance": Conditional(self.draw_covariance),
            }
        )
        gaps = {"missing": Conditional(self.draw_missing)} if len(self.rows) else {}
        return Gibbs(parameters | gaps)

    def logdensity(self, position: PyTree) -> Array:
        size, rows = len(self.guess), self.full_count + len(self.rows)
        root = jnp.linalg.cholesky(position["covariance"])
        scatter = self._scatter(self._filled(position), position["mean"])
        # Both terms are taken from their typical values, or many rows would read as rounding.
        log_det = 2 * jnp.log(jnp.diag(root) / np.diag(np.linalg.cholesky(self.guess))).sum()
        misfit = jnp.trace(cho_solve((root, True), scatter)) - rows * size
        return -((rows + self.ridge + size + 1) * log_det + misfit) / 2

    def draw_missing(self, key: Array, position: PyTree) -> Array:
        rows = draw_conditional_normal(key, position["mean"], position["covariance"], self.rows)
        return rows[np.nonzero(np.isnan(self.rows))]

    def draw_both(self, key: Array, position: PyTree) -> PyTree:
        covariance_key, mean_key = jax.random.split(key)
        rows, total, average = self._evidence(position)
        scatter = self._scatter(rows, average)
        covariance = inverse_wishart(covariance_key, total - 1 + self.ridge, scatter)
        mean = jax.random.multivariate_normal(mean_key, average, covariance / total)
        return {"mean": mean, "covariance": covariance}

    def draw_mean(self, key: Array, position: PyTree) -> Array:
        _, total, average = self._evidence(position)
        return jax.random.multivariate_normal(key, average, position["covariance"] / total)

    def draw_covariance(self, key: Array, position: PyTree) -> Array:
        rows, total, _ = self._evidence(position)
        return inverse_wishart(key, total + self.ridge, self._scatter(rows, position["mean"]))

    def _filled(self, position: PyTree) -> Array:
        return jnp.asarray(self.rows).at[np.nonzero(np.isnan(self.rows))].set(position["missing"])

    def _evidence(self, position: PyTree) -> tuple[Array, int, Array]:
        """The filled rows, and the count and mean of those and the complete ones.

        Empty rows are integrated out: they say nothing, and would only tie each draw to the last.
        """
        rows = self._filled(position)[np.flatnonzero(~np.isnan(self.rows).all(1))]
        total = self.full_count + len(rows)
        return rows, total, (self.full_count * self.full_mean + rows.sum(0)) / total

    def _scatter(self, rows: Array, about: Array) -> Array:
        """The sums of squares and products of `rows`, the complete rows and the prior's."""
        shift, deviations = self.full_mean - about, rows - about
        fixed = self.full_scatter + self.ridge * np.eye(len(about))
        return fixed + self.full_count * jnp.outer(shift, shift) + deviations.T @ deviations


def _is_frame(data: Any) -> bool:
    return hasattr(data, "iloc") and hasattr(data, "columns")


def _read(data: Any) -> tuple[np.ndarray, list[str]]:
    """The data in float64 with NaN for gaps, and a name for each column."""
    if _is_frame(data):
        names, columns = map(repr, data.columns), [column for _, column in data.items()]
    else:
        if not isinstance(data, dict) and is_traced(data):
            raise TypeError("The data are traced; call impute outside jit and vmap.")
        array: Any = np.ma.asarray(data, None if hasattr(data, "dtype") else object)
        if array.ndim != 2:
            raise ValueError(
                f"data must be a table, with rows of one length; got shape {array.shape}."
            )
        names, columns = map(str, range(array.shape[1])), list(array.T)
    if not columns or not len(columns[0]):
        raise SamplingError("The data are empty.")
    labels = list(names)
    return np.column_stack(list(map(_as_numbers, columns, labels))), labels


def _as_numbers(column: Any, name: str) -> np.ndarray:
    try:
        if column.dtype.kind in "cmM":
            raise TypeError(f"it holds {column.dtype}")
        if hasattr(column, "isna"):  # pandas has several marks for a gap
            return np.where(column.isna(), np.nan, column.to_numpy(object)).astype(np.float64)
        return column.astype(np.float64).filled(np.nan)
    except (TypeError, ValueError) as error:
        raise SamplingError(
            f"Column {name} is not numeric ({error}). Drop or convert it, and mark gaps with NaN."
        ) from None


def _check_columns(table: np.ndarray, names: list[str], ridge: float) -> None:
    for name, column in zip(names, table.T, strict=True):
        seen = column[~np.isnan(column)]
        if not len(seen):
            raise SamplingError(f"Column {name} has no observed value. Drop it.")
        if np.isinf(seen).any():
            row = np.isinf(column).argmax()
            raise SamplingError(f"Column {name} is infinite in row {row}. Mark gaps with NaN.")
        if seen.min() == seen.max():
            raise SamplingError(
                f"Column {name} is constant: it is {seen[0]:g} wherever observed. Drop it."
            )
        if len(seen) + ridge <= len(names):
            raise SamplingError(
                f"The posterior is improper: there are too few rows. With {len(names)} columns, "
                f"each needs over {len(names) - ridge:g} values, and column {name} has "
                f"{len(seen)}. Drop columns, or pass a ridge over {len(names) - len(seen)}."
            )


def _check_rank(covariance: np.ndarray, names: list[str], ridge: float) -> None:
    variances, directions = np.linalg.eigh(covariance)
    dtype = jnp.result_type(float)
    if variances[0] > _LEAST_VARIANCE * jnp.finfo(dtype).eps:
        return
    loadings = abs(directions[:, 0])
    culprits = ", ".join(names[i] for i in np.flatnonzero(loadings > 0.01 * loadings.max()))
    is_resolvable = variances[0] > _LEAST_VARIANCE * np.finfo(np.float64).eps
    remedy = "enable float64" if is_resolvable else "raise ridge" if ridge else _USE_RIDGE
    raise SamplingError(
        f"The columns {culprits} are collinear in the complete rows, to within {dtype} rounding. "
        f"Drop one, or {remedy}."
    )
