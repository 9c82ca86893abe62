"""Monte Carlo maximum likelihood."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree

from jaxmc import diagnostics
from jaxmc.core import checks
from jaxmc.core.arrays import Array, PyTree, blank_unless, is_traced, namespace, take
from jaxmc.core.errors import SamplingError, SamplingWarning
from jaxmc.core.info import describe
from jaxmc.core.kernel import Kernel
from jaxmc.core.position import cast_like, size_of
from jaxmc.core.random import as_key
from jaxmc.core.struct import Struct
from jaxmc.core.target import as_target
from jaxmc.direct.checks import verify
from jaxmc.direct.simulate import run
from jaxmc.estimate.fitting import Fitting
from jaxmc.estimate.pseudo_likelihood import pseudo_peak
from jaxmc.estimate.reference_point import MonteCarloLikelihood, Status, search
from jaxmc.estimate.statistics import factored
from jaxmc.kernels.gradient.nuts import NUTS
from jaxmc.kernels.intractable import models
from jaxmc.run import inputs
from jaxmc.run.sample import sample

# Exact draws are made in groups of about this many entries.
_GROUP_ENTRIES = 2**16
_DOUBTFUL_ERROR, _DOUBTFUL_RHAT = 0.3, 1.05

_FAILURES = {
    Status.FLAT: (
        "The maximum likelihood estimate does not exist: at {at}, every simulation agrees with the "
        "data in some combination of the statistics. Either the data are as extreme there as the "
        "model allows, so the likelihood rises without end, or they do not identify a parameter. "
        "Drop that parameter, or give it a prior and sample an Intractable target. If instead the "
        "chains are frozen there, start where they mix."
    ),
    Status.NO_DRAWS: (
        "The model could not be simulated at the start, {at}: an exact draw or a chain failed, or "
        "the density has no finite gradient in the parameters. Start where it is easy to simulate."
    ),
    Status.SEARCHING: (
        "No maximum of the likelihood was found in {rounds} rounds; the search ended at {at}. It "
        "may not exist, or the simulations may not mix, as in a degenerate model. Start nearer, or "
        "raise draws, thin or max_rounds."
    ),
}


class Fit(Struct):
    """A maximum likelihood estimate. Its first three fields are pytrees like the start.

    Attributes:
        estimate: The parameters.
        standard_error: Their statistical error, from the observed information.
        mcse: Their Monte Carlo error, which more draws would reduce.
        covariance: The statistical covariance of the flattened parameters.
        ess_share: The share of the last draws that their weights at the estimate are worth.
        rounds: The number of reference points.
        valid: False if no maximum was found. The floats are then NaN.
    """

    estimate: PyTree
    standard_error: PyTree
    mcse: PyTree
    covariance: Any
    ess_share: Any
    rounds: Any
    valid: Any


class _Simulator(NamedTuple):
    """How draws are made: by `kernel`, or exactly if that is `None`."""

    kernel: Kernel | None
    chains: int
    draws: int
    thin: int

    def conformed(self, model: Any, data: PyTree) -> PyTree:
        """The observations in the dtypes of the draws."""
        first = take(data, 0)
        if self.kernel is None:
            like = jax.eval_shape(lambda: models.exact_draw(model, jax.random.key(0), first)[0])
        else:
            like = self.kernel.resolved(as_target(model), first).conform(as_target(model), first)
        return cast_like(jax.tree.map(jnp.asarray, data), like)

    def __call__(self, key: Array, model: Any, data: PyTree, record: Any) -> tuple[PyTree, Array]:
        """The records of all draws, chain after chain, and whether they are valid."""
        first, total = take(data, 0), self.chains * self.draws
        if self.kernel is None:

            def one(key: Array) -> tuple[PyTree, Array]:
                draw, succeeded = models.exact_draw(model, key, first)
                return record(draw), succeeded

            group = np.gcd(total, 2 ** (_GROUP_ENTRIES // size_of(first)).bit_length())
            records, succeeded = lax.map(one, jax.random.split(key, total), batch_size=int(group))
            return records, succeeded.all()
        starts = jax.tree.map(lambda x: x[np.arange(self.chains) % len(x)], data)
        result = sample(
            *(key, as_target(model), inputs.PerChain(starts), self.kernel),
            warmup=max(300, self.draws * self.thin // 8),
            draws=self.draws,
            thin=self.thin,
            record=record,
        )
        if result.log_weights is not None or result.evidence.members > 1:
            raise SamplingError(
                "The kernel must give one unweighted draw for each step of a chain."
            )
        return jax.tree.map(lambda x: lax.collapse(x, 0, 2), result.draws), result.valid


def maximum_likelihood(
    key: int | Array,
    model: Callable[..., Any],
    data: PyTree,
    position: PyTree,
    kernel: Kernel | None = None,
    *,
    args: tuple[Any, ...] = (),
    constraints: PyTree = None,
    stacked: bool = False,
    chains: int = 4,
    draws: int | None = None,
    thin: int = 1,
    max_rounds: int = 50,
    ess_share: float = 0.8,
) -> Fit:
    """Maximise a likelihood whose normaliser is unknown (Geyer and Thompson, 1992).

    Each round draws from the model at a reference point, and reweights the draws to estimate the
    likelihood near it. The point moves until the maximum is close. It starts at the maximum of the
    pseudo-likelihood, if the model has one. The maximum is a local one, it is only as good as the
    simulations' mixing, and the model's support must not change with the parameters. A round costs
    `chains * draws * thin` steps of the kernel and a warm-up, or `chains * draws` exact draws.

    Args:
        key, args, constraints: As for `sample`, with the parameters as the position.
        model: `model(theta, *args)` returns a target over the data, as for `Intractable`.
        data: One position of that target; with `stacked`, independent ones on a first axis.
        position: The parameters to search from.
        kernel: It simulates the model, in chains that start at the data. `None` is a lattice
            model's sweep; else the model's `draw_exact`; else `BitFlip` or `NUTS`.
        chains, draws, thin: The size of each round, as for `sample`. `None` is 2,048 draws, or 16
            for each observation up to 131,072, which keeps the Monte Carlo error the smaller one.
        max_rounds: The most reference points.
        ess_share: The search ends when the weights at the maximum are worth this share of draws.

    Raises:
        SamplingError: The estimate does not exist, or was not found.

    Warns:
        SamplingWarning: The Monte Carlo error is not small, or the chains disagree.
    """
    chains, thin = checks.count("chains", chains), checks.count("thin", thin)
    max_rounds = checks.count("max_rounds", max_rounds)
    checks.require("ess_share", ess_share, "in (0, 1)", lambda x: x.ndim == 0 and 0 < x < 1)
    if not isinstance(kernel, Kernel | None):
        raise ValueError(f"kernel must be a Kernel, which moves the data; got {kernel!r}.")
    fitting = Fitting.of(model, data, position, args, constraints, stacked)
    enough = min(max(2**11, 16 * fitting.observations), 2**17)
    draws = enough if draws is None else checks.count("draws", draws, 16)
    simulator = _Simulator(kernel or fitting.inspected(_default_kernel), chains, draws, thin)
    zero = fitting.refusal("maximum_likelihood")

    def fit(key: Array) -> tuple[Any, ...]:
        return _fit(key, fitting, simulator, max_rounds, ess_share, zero)

    return _checked(models.on_host(run(fit, as_key(key))), chains)


def _default_kernel(model: Any, x: PyTree) -> Kernel | None:
    is_exact = models.has_exact_draws(model) and not models.own_kernel(model)
    return None if is_exact else models.kernel_for(model, x, NUTS())


def _fit(
    key: Array,
    fitting: Fitting,
    simulator: _Simulator,
    max_rounds: int,
    ess_share: float,
    zero: Any,
) -> tuple[Any, ...]:
    start, total = fitting.space.unconstrain(fitting.start), simulator.chains * simulator.draws
    data = simulator.conformed(fitting.model_at(start), fitting.data)
    statistics, combine = factored(fitting.log_weight, start, take(data, 0))
    observed = jax.vmap(statistics)(data)
    inputs.require_memory(
        8 * total * (size_of(observed) // fitting.observations) * (len(start) + 2)
    )
    if fitting.inspected(models.has_pseudo_likelihood):
        peak = pseudo_peak(fitting)
        start = jnp.where(peak.is_maximum, peak.at, start)

    def draw(number: Array, reference: Array) -> tuple[MonteCarloLikelihood, Array]:
        own = jax.random.fold_in(key, number)
        simulated, is_valid = simulator(own, fitting.model_at(reference), data, statistics)
        return MonteCarloLikelihood(combine, observed, simulated, reference), is_valid

    end = search(draw, start, total, max_rounds, ess_share)
    jacobian = jax.jacfwd(lambda x: ravel_pytree(fitting.position(x))[0])(end.reference)
    covariance = jacobian @ end.covariance @ jacobian.T / fitting.observations
    estimate = jax.tree.map(lambda x: x + zero, fitting.position(end.reference))
    return estimate, covariance, end.influence @ jacobian.T, end.share, end.rounds, end.status


def _checked(found: tuple[Any, ...], chains: int) -> Fit:
    estimate, covariance, influence, share, rounds, status = found
    xp, leaves = namespace(covariance), jax.tree.leaves(estimate)
    valid = verify(
        status == int(Status.FOUND),
        lambda: _FAILURES[Status(status)].format(at=describe(estimate), rounds=rounds),
    )
    influence = influence.reshape(chains, -1, len(covariance))
    errors = xp.sqrt(xp.diag(covariance))
    mcse = xp.where(errors > 0, diagnostics.mcse(influence), 0)
    if not is_traced(covariance):
        _warn_if_doubtful(mcse[errors > 0] / errors[errors > 0], influence[..., errors > 0])

    def shaped(flat: Any) -> PyTree:
        parts = xp.split(flat, np.cumsum([x.size for x in leaves])[:-1])
        parts = [x.reshape(y.shape) for x, y in zip(parts, leaves, strict=True)]
        return jax.tree.unflatten(jax.tree.structure(estimate), parts)

    fit = Fit(estimate, shaped(errors), shaped(mcse), covariance, share, None, None)
    return blank_unless(valid, fit).replace(rounds=rounds, valid=valid)


def _warn_if_doubtful(ratios: np.ndarray, influence: np.ndarray) -> None:
    if (rhat := diagnostics.rhat(influence).max()) > _DOUBTFUL_RHAT:
        message = f"The chains that simulate the model disagree: R-hat is {rhat:.3f}."
    elif not ratios.max() <= _DOUBTFUL_ERROR:
        message = f"The Monte Carlo error is {ratios.max():.2g} times the standard error."
    else:
        return
    warnings.warn(f"{message} Raise draws or thin.", SamplingWarning, stacklevel=4)
