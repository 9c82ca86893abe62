"""Every estimator as a function of a seed and a parameter `t = 1`, beside a peer of the same form.

Each returns one number, so that the answers can be checked alike.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import arviz
import jax
import jax.numpy as jnp
import numpy as np
from numpy.random import default_rng
from scipy import linalg, optimize, sparse, special, stats
from scipy.optimize.elementwise import find_root

import jaxmc as mc
from benchmarks import survey_baselines as plain
from benchmarks.survey_models import RHO, Responses, correlated, log_pairs
from jaxmc import diagnostics, direct, markov


class Case(NamedTuple):
    """`theirs` is host code, unless it is under `jit`. `exact=None` is the peer's answer."""

    ours: Callable[..., Any]
    peer: str
    theirs: Callable[..., Any]
    exact: float | None
    tolerance: float
    interfaces: str = "vmap"
    slope: float = 0.0


def cases(size):
    is_large = size == "large"
    parts = (_on_chains, _fits, _direct, _markov, _diagnostics)
    return {name: case for part in parts for name, case in part(is_large).items()}


def _on_chains(is_large):
    d, chains, steps, particles = (60, 32, 1000, 512) if is_large else (6, 4, 20_000, 256)
    starts, size = correlated(default_rng(0).standard_normal((chains, d), "f")), 0.9 / d ** (1 / 6)
    kernel, options = mc.MALA(size), {"warmup": 0, "draws": steps}
    log_z = d / 2 * np.log(2 * np.pi) + d / 4 * np.log(1 - RHO**2)
    wide = mc.Reference(
        lambda x: jax.scipy.stats.norm.logpdf(x, 0, 2).sum(),
        lambda key: 2 * jax.random.normal(key, (d,)),
    )

    def at(t):
        return lambda x: log_pairs(x, t)

    def expectation(key, t):
        return mc.expectation(key, jnp.mean, at(t), mc.PerChain(starts + 1), kernel, **options)

    def streamed(key, t):
        run = mc.sample(key, at(t), mc.PerChain(starts + 1), kernel, stream=True, **options)
        return run.mean().mean()

    def in_their_form(key, t):
        return plain.mala_run(key, mc.interop.to_blackjax(kernel, at(t)), starts + 1, steps).mean()

    def persistent(key, t):
        def advance(key, kept, centre):
            kept = kept.advance(key, at(centre), steps=10)
            return kept, jax.grad(lambda c: kept.log_normalizer(at(c)))(centre)

        kept = mc.PersistentChains.start(key, at(t), mc.PerChain(starts), kernel, warmup=0)
        return plain.train(key, advance, kept, t, d, steps // 10)

    def smc(key, t):
        settings = {"reference": wide, "particles": particles, "steps": 20}
        run = mc.smc(key, at(t), np.zeros(d), kernel, **settings)
        return run.estimates["log_evidence"]

    def peaks(x, t):
        return -((x - t) ** 4 - 16 * (x - t) ** 2 + 5 * (x - t)).mean() / 2

    def anneal(key, t):
        return mc.anneal(key, peaks, np.zeros(d // 8 + 4), args=(t,)).log_density

    def scipy_anneal(key, t):
        box = [(-5, 6)] * (d // 8 + 4)
        return -optimize.dual_annealing(lambda x: -peaks(x, t), box, rng=key).fun

    grid = np.indices((12, 16) if is_large else (6, 8)).reshape(2, -1).T
    cities = default_rng(0).permutation(grid).astype("f")

    def tour(key, t):
        return mc.tours.solve(key, t * cities, method="anneal", effort=0.05).length / len(cities)

    def theirs(function, **options):
        return jax.jit(lambda key, t: function(key, at, t, **options))

    walk = {"size": size, "starts": starts + 1, "steps": steps}
    swarm = {"reference": wide, "size": size, "particles": particles}
    train = functools.partial(plain.persistent, size=size, starts=starts, steps=steps // 10)
    return {
        "expectation": Case(
            expectation, "mala", theirs(plain.expectation, **walk), 1, 0.04, "vmap grad", 1
        ),
        "stream=True": Case(streamed, "mala", theirs(plain.streamed, **walk), 1, 0.02),
        "to_blackjax": Case(jax.jit(in_their_form), "mala", theirs(plain.mean, **walk), 1, 0.02),
        "PersistentChains": Case(jax.jit(persistent), "mala", theirs(train), 1, 0.1),
        "smc": Case(smc, "adaptive_tempered_smc", theirs(plain.smc, **swarm), log_z, 0.4),
        "anneal": Case(anneal, "dual_annealing", scipy_anneal, 39.16617, 1e-3),
        "tours.solve": Case(tour, "Numba", lambda key, t: plain.tour(key, cities), 1, 0.035, ""),
    }


def _fits(is_large):
    rows, columns, side, draws = (400, 12, 256, 1000) if is_large else (30, 3, 16, 1000)
    rng = default_rng(0)
    features, seen = rng.normal(size=(rows, columns)).astype("f"), rng.standard_normal(rows, "f")
    spins = np.where(rng.random((side, side)) < 0.4, 1, -1).astype(np.int8)
    table = correlated(rng.normal(size=(rows + 120, columns // 2 * 2 + 2)))
    table[rng.random(table.shape) < 0.05] = np.nan
    table[:, 0] = np.nan_to_num(table[:, 0])

    def likelihood(key, t):
        start = np.zeros(columns)
        fit = mc.maximum_likelihood(key, lambda x: Responses(features, x), t * seen, start)
        return fit.estimate[0]

    def pseudo(key, t):
        def model(x):
            return mc.lattice.Autologistic(spins.shape, t * x[0], x[1])

        return mc.maximum_pseudo_likelihood(model, plain.keyed(key, spins), np.zeros(2))[0]

    def abc(key, t):
        def simulate(key, rate):
            return jax.random.exponential(key, (rows,)) / rate

        data, epsilon = t * np.ones(rows, "f"), 0.3 / rows**0.5
        prior = jax.random.exponential
        run = mc.abc_rejection(key, prior, simulate, data, epsilon, summary=jnp.mean, draws=draws)
        return run.draws.mean()

    def impute(key, t):
        return mc.imputation.impute(key, table, warmup=100, draws=400).draws["mean"][..., 1].mean()

    least_squares = linalg.lstsq(features, seen)[0][0]
    return {
        "maximum_likelihood": Case(
            *(likelihood, "NumPy", lambda key, t: plain.likelihood(key, features, seen)),
            *(least_squares, 0.1 / rows**0.5),
        ),
        "maximum_pseudo_likelihood": Case(
            pseudo, "NumPy", lambda key, t: plain.pseudo_likelihood(spins), None, 1e-3
        ),
        "abc_rejection": Case(
            abc, "NumPy", lambda key, t: plain.abc(key, rows, draws), 1, 5 / (rows * draws) ** 0.5
        ),
        "imputation.impute": Case(
            impute, "NumPy", lambda key, t: plain.impute(key, table), None, 0.1 / rows**0.5, ""
        ),
    }


def _direct(is_large):
    n, p = (2_000_000, 20) if is_large else (10_000, 4)
    error, matrices, scale = 5 / n**0.5, n // p**2, np.eye(p, dtype="f") + 0.5
    chances, logs = default_rng(0).dirichlet(np.ones(50 * p)), default_rng(0).normal(size=n)
    values = np.where(np.arange(p) % 2, np.nan, np.zeros((n // p, p))).astype("f")
    index, df = chances @ np.arange(50 * p) / (50 * p), 3 * p + 10

    def uniforms(key, count=n):
        return default_rng(key).random(count, "f")

    def cdf(x, t, xp):
        return 1 - (1 + x / t) * xp.exp(-x / t)

    def inverted(key, t):
        quantile = direct.quantile_function(lambda x: cdf(x, t, jnp), 0)
        return direct.inverse_cdf(key, quantile, draws=n // 10).draws.mean()

    def roots(key, t):
        return find_root(lambda x, u: cdf(x, t, np) - u, (0, 40), args=(uniforms(key, n // 10),))

    envelope = (jax.random.exponential, jnp.negative)

    def rejection(key, t):
        run = direct.accept_reject(key, lambda x: -t * x**2 / 2, *envelope, 0.5, draws=n)
        return run.draws.mean()

    def importance(key, t):
        return direct.importance(key, lambda x: -2 * x / t, *envelope, draws=n).expectation().value

    def moments(terms):
        return terms.mean() + 0 * terms.std()

    both = "vmap grad"
    return {
        "inverse_cdf": Case(
            lambda key, t: direct.inverse_cdf(key, lambda u: -t * jnp.log(u), draws=n).draws.mean(),
            *("NumPy", lambda key, t: (-t * np.log1p(-uniforms(key))).mean(), 1, error, both, 1),
        ),
        "quantile_function": Case(
            inverted, "find_root", lambda *a: roots(*a).x.mean(), 2, 5 * error, both, 2
        ),
        "categorical": Case(
            lambda key, t: direct.categorical(key, chances, draws=n).draws.mean() / (50 * p),
            "NumPy",
            lambda key, t: default_rng(key).choice(50 * p, n, p=chances).mean() / (50 * p),
            *(index, error),
        ),
        "accept_reject": Case(
            rejection, "NumPy", lambda key, t: plain.rejection(key, n), (2 / np.pi) ** 0.5, error
        ),
        "importance": Case(
            importance, "NumPy, psislw", lambda k, t: plain.importance(k, n), 0.5, error, both, 0.5
        ),
        "integrate": Case(
            lambda key, t: direct.integrate(key, lambda x: jnp.exp(t * x), 0, 1, draws=n).value,
            *("NumPy", lambda k, t: moments(np.exp(t * uniforms(k))), np.e - 1, error, both, 1),
        ),
        "average": Case(
            lambda key, t: direct.average(plain.keyed(key, logs) * t).value,
            *("NumPy", lambda key, t: moments(logs * t), 0, error, both),
        ),
        "pareto_k": Case(
            lambda key, t: direct.pareto_k(plain.keyed(key, logs) * t),
            *("psislw", lambda key, t: arviz.psislw(logs * t)[1], None, 0.02),
        ),
        "inverse_wishart": Case(
            lambda key, t: direct.inverse_wishart(key, df, t * scale, draws=matrices).mean(),
            "SciPy",
            lambda key, t: stats.invwishart.rvs(df, t * scale, matrices, key).mean(),
            *(scale.mean() / (df - p - 1), error, both, scale.mean() / (df - p - 1)),
        ),
        "draw_conditional_normal": Case(
            lambda key, t: direct.draw_conditional_normal(key, t * scale[0], scale, values).mean(),
            *(
                "NumPy",
                lambda key, t: plain.filled(default_rng(key), scale[0], scale, values).mean(),
            ),
            *(None, 2 * error),
        ),
        "minimal_standard": Case(
            lambda key, t: direct.minimal_standard(key + 1, n)[-1] % 1000,
            *("NumPy", lambda key, t: plain.minimal_standard(key + 1, n)[-1] % 1000, None, 0, ""),
        ),
    }


def _markov(is_large):
    n = 800 if is_large else 40
    rng = default_rng(0)
    law, proposal = rng.dirichlet(np.ones(n) * 5), rng.dirichlet(np.ones(n), n)
    matrix, values = plain.metropolis(law, proposal), rng.normal(size=n)

    def variance():
        law = plain.stationary(matrix)
        centred = values - law @ values
        return law @ (centred * (2 * linalg.solve(np.eye(n) - matrix + law, centred) - centred))

    pairs = {
        "metropolis_hastings": (
            lambda: markov.metropolis_hastings(law, proposal)[0, 0],
            lambda: plain.metropolis(law, proposal)[0, 0],
        ),
        "stationary": (lambda: markov.stationary(matrix)[0], lambda: plain.stationary(matrix)[0]),
        "asymptotic_variance": (lambda: markov.asymptotic_variance(matrix, values), variance),
        "spectral_gap": (
            lambda: markov.spectral_gap(matrix),
            lambda: 1 - np.sort(abs(linalg.eigvals(matrix)))[-2],
        ),
        "mixing_time": (lambda: markov.mixing_time(matrix), lambda: plain.mixing_time(matrix)),
        "communicating_classes": (
            lambda: len(markov.communicating_classes(matrix)),
            lambda: sparse.csgraph.connected_components(matrix, connection="strong")[0],
        ),
    }
    return {
        name: Case(lambda *_, f=ours: f(), "SciPy", lambda *_, f=theirs: f(), None, 1e-9, "")
        for name, (ours, theirs) in pairs.items()
    }


def _diagnostics(is_large):
    draws = default_rng(0).standard_normal((8, 2001, 100) if is_large else (4, 501, 6), "f")
    draws = draws[:, 1:] + draws[:, :-1]
    dataset, energies = arviz.convert_to_dataset(draws), np.linspace(-1, 1, draws.shape[1])
    betas = np.linspace(0, 50, 5 * draws.shape[2])

    def of(name, tolerance):
        return Case(
            lambda key, t: getattr(diagnostics, name)(plain.keyed(key, draws) * t).mean(),
            *("ArviZ", lambda *_: getattr(arviz, name)(dataset).x.values.mean(), None, tolerance),
        )

    def energy(key, t):
        log_g = plain.keyed(key, -20 * energies**2)
        return diagnostics.thermodynamics(log_g, energies, t * betas).energy.mean()

    def scipy_energy(key, t):
        logs = -20 * energies**2 - t * betas[:, None] * energies
        chances = np.exp(logs - special.logsumexp(logs, 1, keepdims=True))
        return (chances @ energies + 0 * (chances @ energies**2)).mean()

    return {
        "rhat": of("rhat", 1e-4),
        "ess": of("ess", 1e-3 * draws[..., 0].size),
        "mcse": of("mcse", 1e-4),
        "autocorrelation": Case(
            lambda key, t: diagnostics.autocorrelation(plain.keyed(key, draws) * t)[:, 1].mean(),
            *("ArviZ", lambda *_: arviz.autocorr(draws, axis=1)[:, 1].mean(), None, 1e-3),
        ),
        "thermodynamics": Case(energy, "SciPy", scipy_energy, None, 1e-4),
    }
