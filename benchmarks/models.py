"""Targets for the benchmarks and the reference tests.

Eight come from posteriordb (Magnusson, Bürkner, Vehtari and contributors; BSD 3-Clause), whose
files are read from `$JAXMC_DATA/posteriordb`.
"""

import json
import os
import pathlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import beta, cauchy, expon, gamma, norm

from jaxmc import diagnostics
from jaxmc.constraints import interval, ordered, positive, simplex


class Model(NamedTuple):
    """`start` is uninformed: the origin of the unconstrained space."""

    logdensity: Callable
    start: Any
    constraints: Any = None
    data: Any = None
    reported: Callable = lambda p, data: p
    reference: Any = None


def eight_schools(data):
    def theta(p):
        return p["mu"] + p["tau"] * p["z"]

    def logdensity(p, data):
        prior = norm.logpdf(p["mu"], 0, 5) + cauchy.logpdf(p["tau"], 0, 5)
        return prior + jnp.sum(
            norm.logpdf(p["z"]) + norm.logpdf(data["y"], theta(p), data["sigma"])
        )

    start = {"mu": 0.0, "tau": 1.0, "z": np.zeros(8)}
    return Model(logdensity, start, {"tau": positive}, data, lambda p, _: p | {"theta": theta(p)})


def low_dim_gauss_mix(data):
    def logdensity(p, data):
        mu, sigma, theta = p["mu"], p["sigma"], p["theta"]
        first = jnp.log(theta) + norm.logpdf(data["y"], mu[0], sigma[0])
        second = jnp.log1p(-theta) + norm.logpdf(data["y"], mu[1], sigma[1])
        prior = jnp.sum(norm.logpdf(mu, 0, 2) + norm.logpdf(sigma, 0, 2)) + beta.logpdf(theta, 5, 5)
        return prior + jnp.logaddexp(first, second).sum()

    start = {"mu": np.array([0.0, 1.0]), "sigma": np.ones(2), "theta": 0.5}
    constraints = {"mu": ordered, "sigma": positive, "theta": interval(0, 1)}
    return Model(logdensity, start, constraints, data)


def garch11(data):
    def logdensity(p, data):
        def step(variance, error):
            following = p["alpha0"] + p["shares"][0] * error**2 + p["shares"][1] * variance
            return following, variance

        errors = data["y"] - p["mu"]
        variances = jax.lax.scan(step, data["sigma1"] ** 2, errors)[1]
        return norm.logpdf(errors, 0, jnp.sqrt(variances)).sum()

    def reported(p, data):
        return p | {"alpha1": p["shares"][0], "beta1": p["shares"][1]}

    start = {"mu": 0.0, "alpha0": 1.0, "shares": np.full(3, 1 / 3)}
    return Model(logdensity, start, {"alpha0": positive, "shares": simplex}, data, reported)


def _regression(design, response, log_prior):
    def logdensity(p, data):
        return log_prior(p) + norm.logpdf(data["y"], data["x"] @ p["beta"], p["sigma"]).sum()

    start = {"beta": np.zeros(design.shape[1]), "sigma": 1.0}
    return Model(logdensity, start, {"sigma": positive}, {"x": design, "y": response})


def _with_intercept(*columns):
    return np.column_stack([np.ones(len(columns[0])), *columns])


def arK(data):
    y, order = data["y"], int(data["K"])
    model = _regression(
        _with_intercept(*(y[order - lag : -lag] for lag in range(1, order + 1))),
        y[order:],
        lambda p: norm.logpdf(p["beta"], 0, 10).sum() + cauchy.logpdf(p["sigma"], 0, 2.5),
    )
    return model._replace(reported=lambda p, _: p | {"alpha": p["beta"][0], "beta": p["beta"][1:]})


def kidscore_momiq(data):
    design = _with_intercept(data["mom_iq"])
    return _regression(design, data["kid_score"], lambda p: cauchy.logpdf(p["sigma"], 0, 2.5))


def sblrc(data):
    def log_prior(p):
        return norm.logpdf(p["beta"], 0, 10).sum() + norm.logpdf(p["sigma"], 0, 10)

    return _regression(data["X"], data["y"], log_prior)


def earn_height(data):
    return _regression(_with_intercept(data["height"]), data["earn"], lambda p: 0.0)


def gp_pois_regr(data):
    def log_rate(p, data):
        squares = (data["x"][:, None] - data["x"]) ** 2
        covariance = p["alpha"] ** 2 * jnp.exp(-squares / (2 * p["rho"] ** 2))
        return jnp.linalg.cholesky(covariance + 1e-10 * jnp.eye(len(squares))) @ p["z"]

    def logdensity(p, data):
        prior = gamma.logpdf(p["rho"], 25, scale=1 / 4) + norm.logpdf(p["alpha"], 0, 2)
        f = log_rate(p, data)
        return prior + jnp.sum(norm.logpdf(p["z"]) + data["k"] * f - jnp.exp(f))

    start = {"rho": 1.0, "alpha": 1.0, "z": np.zeros(11)}
    constraints = {"rho": positive, "alpha": positive}
    return Model(logdensity, start, constraints, data, lambda p, data: p | {"f": log_rate(p, data)})


POSTERIORS = {
    build.__name__: build
    for build in (
        eight_schools,
        low_dim_gauss_mix,
        garch11,
        arK,
        kidscore_momiq,
        sblrc,
        earn_height,
        gp_pois_regr,
    )
}
NO_DATA = "JAXMC_DATA does not name a folder with posteriordb/ in it"


def posterior(name):
    """A posteriordb model with its reference answers, or `None` without the data."""
    path = pathlib.Path(os.environ.get("JAXMC_DATA", ""), "posteriordb", f"{name}.json")
    if not path.is_file():
        return None
    entry = json.loads(path.read_text(encoding="utf-8"))
    data = {key: np.asarray(value, float) for key, value in entry["data"].items()}
    return POSTERIORS[name](data)._replace(reference=entry["reference"])


def reference_draws(model, draws):
    """The draws of each quantity that the reference covers, by its name there."""
    values = jax.vmap(jax.vmap(lambda p: model.reported(p, model.data)))(draws)
    found = {}
    for name in model.reference:
        leaf, _, index = name.rstrip("]").partition("[")
        found[name] = np.asarray(values[leaf])[(..., int(index) - 1) if index else ...]
    return found


def errors(model, draws):
    """The worst error of a mean in combined MCSEs, the worst relative error of an sd, and R-hat."""
    rows = []
    for name, x in reference_draws(model, draws).items():
        truth = model.reference[name]
        miss = abs(x.mean() - truth["mean"]) / np.hypot(diagnostics.mcse(x), truth["mcse_mean"])
        rows.append((miss, abs(x.std() / truth["sd"] - 1), diagnostics.rhat(x)))
    return np.max(rows, axis=0)


def _gaussian(size, rotate):
    """Variances spread evenly in the logarithm over four decades."""
    precision = np.logspace(-2, 2, size)
    if not rotate:
        return Model(
            lambda x, precision: -jnp.sum(precision * x**2) / 2, np.zeros(size), data=precision
        )
    axes = np.linalg.qr(np.random.default_rng(0).normal(size=(size, size)))[0]
    return Model(
        lambda x, matrix: -x @ (x @ matrix) / 2, np.zeros(size), data=axes * precision @ axes.T
    )


def _volatility(length=2500):
    """Stochastic volatility with AR(1) log variances, non-centred, on simulated returns."""
    from scipy.signal import lfilter

    rng = np.random.default_rng(0)
    log_variance = -1 + lfilter([0.2], [1, -0.97], rng.normal(size=length))
    returns = np.exp(log_variance / 2) * rng.normal(size=length)

    def logdensity(p, returns):
        shocks = p["sigma"] * p["z"].at[0].divide(jnp.sqrt(1 - p["phi"] ** 2))
        h = p["mu"] + jax.lax.scan(lambda h, shock: (p["phi"] * h + shock,) * 2, 0.0, shocks)[1]
        prior = norm.logpdf(p["mu"], 0, 5) + cauchy.logpdf(p["sigma"], 0, 2)
        prior += beta.logpdf((p["phi"] + 1) / 2, 20, 1.5)
        return prior - jnp.sum(p["z"] ** 2 + h + returns**2 * jnp.exp(-h)) / 2

    start = {"mu": 0.0, "phi": 0.0, "sigma": 1.0, "z": np.zeros(length)}
    return Model(logdensity, start, {"phi": interval(-1, 1), "sigma": positive}, returns)


def _volatility_walk(length=2500):
    """The centred model of Hoffman and Gelman (2014): a random walk, and Student-t returns."""
    rng = np.random.default_rng(1)
    returns = np.exp(-4.5 + np.cumsum(0.05 * rng.normal(size=length))) * rng.standard_t(10, length)

    def logdensity(p, returns):
        prior = expon.logpdf(p["sigma"], scale=1 / 50) + expon.logpdf(p["nu"], scale=10)
        walk = norm.logpdf(jnp.diff(p["s"]), 0, p["sigma"]).sum() + norm.logpdf(p["s"][0], 0, 10)
        return prior + walk + jax.scipy.stats.t.logpdf(returns, p["nu"], 0, jnp.exp(p["s"])).sum()

    start = {"nu": 1.0, "sigma": 1.0, "s": np.zeros(length)}
    return Model(logdensity, start, {"nu": positive, "sigma": positive}, returns)


LARGE = {
    "gaussian_1000": lambda: _gaussian(1000, rotate=False),
    "rotated_gaussian_1000": lambda: _gaussian(1000, rotate=True),
    "volatility_2503": _volatility,
    "volatility_walk_2502": _volatility_walk,
}
