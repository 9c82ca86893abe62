"""What `sample` returns."""

import dataclasses
import functools
import math
import os
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc import diagnostics
from jaxmc.core.arrays import AnyArray, PyTree, blank_unless, is_traced, namespace
from jaxmc.core.errors import Problem, SamplingError, SamplingWarning
from jaxmc.core.info import Info
from jaxmc.core.struct import Struct, static
from jaxmc.core.target import Point, Target
from jaxmc.diagnostics.weighted import Weighting
from jaxmc.run import export
from jaxmc.run.evidence import Evidence
from jaxmc.run.problems import find_problems
from jaxmc.run.sensitivity import Sensitivity
from jaxmc.run.summary import Summary

_MOST_SHOWN = 1000


class Result(Struct):
    """Draws, with what is needed to judge them and to go on from them.

    It is a pytree. After `vmap` every array has the batch axes in front, and the methods keep them.

    Attributes:
        draws: The position's (or `record`'s) pytree, with leaves `[chain, draw, ...]`. An untraced
            run gives NumPy arrays in host memory. A population has a row for each member of each
            chain.
        valid: False for a run that cannot be right. Its float draws and means are then NaN.
        kernel: The kernel with its tuned settings.
        state: The last state, with leaves `[chain, ...]`.
        info: The `Info` of each step that was kept, with leaves `[chain, draw]`.
        log_weights: `[chain, draw]`, or `None` for unweighted draws. The methods apply them.
        estimates: What the method learned besides its draws, by name.
        backend: What ran the steps, as its `name`, with the `reason`.
        remarks: Problems that do not follow from the arrays: an interruption, or those of a
            result that was loaded.
    """

    draws: PyTree
    valid: Any
    kernel: Any
    state: Point
    info: Info
    evidence: Evidence
    gradient_counts: tuple[Any, Any]  # of each chain, and of the tuner
    log_weights: Any = None
    estimates: dict[str, Any] = dataclasses.field(default_factory=dict)
    sensitivity: Sensitivity | None = None
    backend: Any = None
    remarks: tuple[Problem, ...] = static(default=())

    @property
    def num_gradients(self) -> AnyArray:
        """Gradient evaluations of all chains, start-up and warm-up included."""
        per_chain, shared = self.gradient_counts
        if is_traced(per_chain):  # a 32-bit integer could overflow
            return per_chain.sum(-1, dtype=jnp.result_type(float)) + shared
        return np.asarray(per_chain).sum(-1, dtype=np.int64) + np.asarray(shared)

    @functools.cached_property
    def problems(self) -> list[Problem]:
        """The findings, gravest first. It is empty for a healthy run."""
        if self.evidence.start is None:  # it was judged before it was saved
            return list(self.remarks)
        judged = self._judged if self.evidence.digest is None else self.evidence.digest
        parts = (self.evidence, judged, self.log_weights, self.estimates)
        parts = self._on_host(parts, "problems")

        def of_member(member: tuple[int, ...]) -> list[Problem]:
            evidence, draws, log_weights, estimates = jax.tree.map(lambda x: x[member], parts)
            own = functools.partial(self._findings, estimates)
            found = self._problems_of(evidence, draws, log_weights, own)
            return [dataclasses.replace(problem, member=member) for problem in found]

        members = np.ndindex(np.shape(self.valid))
        return [*(p for member in members for p in of_member(member)), *self.remarks]

    @property
    def notes(self) -> list[str]:
        """What the method did that a reader should know of, such as jumping between modes."""
        return self.kernel.notes(self._on_host(self.estimates, "notes"))

    def mean(self, fn: Callable[[PyTree], PyTree] | None = None) -> PyTree:
        """The estimate of `E fn(draw)`; without `fn`, of the draw itself.

        Its derivatives are right, as for `expectation`, unless the run had a `record`: then NaN.
        """
        if is_traced(self.sensitivity):
            return self._differentiable_mean(fn)

        def average(x: AnyArray) -> AnyArray:
            with np.errstate(all="ignore"):
                return x.mean((0, 1), dtype=None if is_traced(x) else np.float64)

        return self._estimate(average if self.log_weights is None else None, Weighting.mean, fn)

    def mcse(self, fn: Callable[[PyTree], PyTree] | None = None) -> PyTree:
        """The Monte Carlo standard error of `mean(fn)`."""
        plain = diagnostics.mcse if self._weighting(self.log_weights).is_plain else None
        return self._estimate(plain, lambda weighting, x: weighting.errors(x)[0], fn)

    def variance(self, fn: Callable[[PyTree], PyTree] | None = None) -> PyTree:
        """The estimate of the variance of `fn(draw)` under the target."""
        return self._estimate(None, lambda weighting, x: weighting.sd(x) ** 2, fn)

    def rhat(self, fn: Callable[[PyTree], PyTree] | None = None) -> PyTree:
        """The split R-hat of `fn(draw)`, which is near 1 when the chains agree."""
        plain = diagnostics.rhat if self._weighting(self.log_weights).is_plain else None
        return self._estimate(plain, lambda weighting, x: weighting.errors(x)[2], fn)

    def summary(self) -> Summary:
        """Means, quantiles and diagnostics of every scalar, and the problems. Print it."""
        draws, log_weights = self._on_host((self.draws, self.log_weights), "summary()")
        draws = blank_if_invalid(jax.tree.map(np.float64, draws), self.valid)
        weighting = self._weighting(log_weights)
        return Summary.of(draws, np.ndim(self.valid), weighting, self.problems, self.notes)

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Write it where `jaxmc.load` reads it. It needs the `checkpoint` extra.

        Raises:
            SamplingError: The directory already holds a run, or cannot be written to.
        """
        from jaxmc.run.checkpoint.results import save  # that module builds on this one

        save(self, directory)

    def to_arviz(self, **options: Any) -> Any:
        """An `InferenceData` for ArviZ 0.23, a `DataTree` for 1.x.

        ArviZ has no weights, so weighted draws are resampled within each chain, with a warning.

        Args:
            **options: For `arviz.from_dict`, such as `coords` and `dims`, and further groups,
                such as `log_likelihood={"y": values}` with values `[chain, draw, ...]`.
        """
        parts = (self.draws, self.log_weights, self.info, getattr(self.kernel, "step_size", None))
        draws, log_weights, info, step_size = self._on_host(parts, "to_arviz()")
        weighting = self._weighting(log_weights)
        if log_weights is not None:
            draws = export.resampled(draws, weighting)
        info = info if weighting.is_plain else Info()  # its steps no longer match the draws
        return export.to_arviz(draws, info, step_size, np.ndim(self.valid), **options)

    def __repr__(self) -> str:
        """It computes nothing, so the problems are counted only once they have been read."""
        known = {
            "kernel": type(self.kernel).__name__,
            "backend": getattr(self.backend, "name", None),
            "weighted": self.log_weights is not None or None,
            "estimates": list(self.estimates) or None,
            "valid": self.valid,
            "problems": len(self.problems) if "problems" in vars(self) else None,
        }
        lines = [f"{name}={x}" for name, x in (self._contents | known).items() if x is not None]
        return "Result(\n" + "".join(f"  {line},\n" for line in lines) + ")"

    def _repr_html_(self) -> str | None:
        """In a notebook, the summary, unless that is long."""
        if is_traced(self) or self._entries > _MOST_SHOWN:
            return None
        return self.summary()._repr_html_()

    @property
    def _contents(self) -> dict[str, Any]:
        return {"draws": jax.tree.map(lambda x: getattr(x, "shape", x), self.draws)}

    @property
    def _entries(self) -> int:
        axes = np.ndim(self.valid)
        sizes = (math.prod(x.shape[axes + 2 :]) for x in jax.tree.leaves(self.draws))
        return sum(sizes) * np.size(self.valid)

    def _differentiable_mean(self, fn: Any) -> PyTree:
        def of_run(draws: PyTree, log_weights: Any, sensitivity: Sensitivity) -> PyTree:
            weighting = self._weighting(jax.lax.stop_gradient(log_weights))
            values = sensitivity.values(fn, draws, weighting)
            return jax.tree.map(lambda x: _like(x, sensitivity.mean(weighting, x)), values)

        for _ in range(np.ndim(self.valid)):
            of_run = jax.vmap(of_run)
        means = of_run(self.draws, self.log_weights, self.sensitivity)  # type: ignore[arg-type]
        return blank_if_invalid(means, self.valid)

    @property
    def _judged(self) -> PyTree:
        return self.draws

    def _problems_of(self, evidence: Any, judged: Any, log_weights: Any, own: Any) -> list[Problem]:
        return find_problems(evidence, judged, self._weighting(log_weights), own)

    def _findings(self, estimates: dict[str, Any]) -> list[Problem]:
        return self.kernel.findings(estimates)

    def _weighting(self, log_weights: Any) -> Weighting:
        return Weighting(log_weights, self.evidence.members, self.kernel.weights_for)

    def _estimate(self, plain: Any, weighted: Any, fn: Any) -> PyTree:
        """`plain(values)` for all batch members at once, or else `weighted(weighting, values)`."""
        values, batch_axes = self.draws, np.ndim(self.valid)
        if fn is not None:
            for _ in range(batch_axes + 2):
                fn = jax.vmap(fn)
            values = fn(values)

        def of_leaf(x: AnyArray) -> AnyArray:
            xp = namespace(x)
            if plain:
                value = plain(xp.moveaxis(xp.asarray(x), (batch_axes, batch_axes + 1), (0, 1)))
            else:
                value = self._weighting(self.log_weights).over_batch(weighted, x, batch_axes)
            return _like(x, value)

        return blank_if_invalid(jax.tree.map(of_leaf, values), self.valid)

    def _on_host(self, tree: PyTree, what: str) -> PyTree:
        if is_traced(tree):
            raise TypeError(
                f"{what} needs concrete values. Return the result from jit or vmap first."
            )
        return jax.tree.map(np.asarray, tree)


def differentiable(result: Result, target: Target) -> Result:
    """A result whose draws are positions, with the derivatives of its averages in this target."""
    sensitivity = Sensitivity.of(target, result.draws, result.log_weights)
    if sensitivity is None:
        return result
    estimates = sensitivity.with_evidence(result.estimates, result.log_weights)
    return result.replace(
        sensitivity=sensitivity, estimates=blank_if_invalid(estimates, result.valid)
    )


def _like(values: AnyArray, statistic: AnyArray) -> AnyArray:
    return statistic.astype(values.dtype if values.dtype.kind == "f" else jnp.result_type(float))


def checked(result: Result) -> Result:
    """The result, after raising or warning about its problems, unless `jit` or `vmap` hides it."""
    plain = jax.lax.stop_gradient(result) if is_traced(result) else result
    if not is_traced(plain) and plain.problems:
        message = "\n".join(map(str, plain.problems))
        if not plain.valid:
            raise SamplingError(message, plain)
        warnings.warn(message, SamplingWarning, stacklevel=3)
    return result


def blank_if_invalid(tree: PyTree, valid: AnyArray) -> PyTree:
    """NaN in place of the float values of runs that are not valid."""
    return blank_unless(valid, tree, floats_only=True)
