"""Targets with exact answers, and checks whose tolerances come from Monte Carlo error."""

import json
import pathlib
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special, stats

import jaxmc as mc

ORACLES = json.loads((pathlib.Path(__file__).parent / "oracles.json").read_text())
# One right estimate in 150,000 misses by this many standard errors.
LIMIT = 4.5

# A skewed, correlated target: a linear map of the logs of two gamma variables.
SHAPES = np.array([1.5, 4.0], np.float32)
MIX = np.array([[1.0, 0.5], [-0.6, 1.5]], np.float32)
UNMIX = np.linalg.inv(MIX)
SKEWED_MEAN = MIX @ special.digamma(SHAPES)
SKEWED_COVARIANCE = MIX * special.polygamma(1, SHAPES) @ MIX.T


def skewed(x):
    y = UNMIX @ x
    return jnp.sum(SHAPES * y - jnp.exp(y))


def normal(x):
    return -sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(x)) / 2


def skewed_draws(count, seed=0):
    return (np.log(np.random.default_rng(seed).gamma(SHAPES, size=(count, 2))) @ MIX.T).astype("f")


def skewed_misfit(draws):
    """The largest z-score of moments of independent draws that should follow `skewed`."""
    z = stats.norm.ppf(stats.gamma.cdf(np.exp(np.asarray(draws, float) @ UNMIX.T), SHAPES))
    z = np.clip(z, -8, 8)
    moments = np.column_stack([z, (z**2 - 1) / 2**0.5, z[:, 0] * z[:, 1]])
    return np.abs(moments.mean(0)).max() * len(z) ** 0.5


def drift(key, x):
    """An asymmetric proposal."""
    return 0.7 * x + 0.4 + 0.8 * jax.random.normal(key, x.shape)


def log_drift(to, frm):
    return -jnp.sum((to - 0.7 * frm - 0.4) ** 2) / (2 * 0.8**2)


def run_bare(kernel, target, starts, steps, seed=0):
    """The last states and `Info`s of bare steps under `vmap`."""

    def chain(key, start):
        def step(state, key):
            return kernel.step(key, target, state)

        state, infos = jax.lax.scan(step, kernel.init(target, start), jax.random.split(key, steps))
        return state, jax.tree.map(lambda x: x[-1], infos)

    count = len(jax.tree.leaves(starts)[0])
    return jax.jit(jax.vmap(chain))(jax.random.split(jax.random.key(seed), count), starts)


def quietly(*args, **options):
    """`sample`, for runs that are too short or too odd to be healthy."""
    with warnings.catch_warnings(action="ignore", category=mc.SamplingWarning):
        return mc.sample(*args, **options)


def assert_mean(result, expected, fn=None):
    misses = np.abs(result.mean(fn) - np.asarray(expected)) / result.mcse(fn)
    assert np.all(misses < LIMIT), f"{result.mean(fn)} for {expected}: {misses} MCSEs off"


def assert_independent_mean(values, expected):
    values = np.asarray(values, float)
    error = values.std(0) / len(values) ** 0.5
    assert np.all(np.abs(values.mean(0) - expected) <= LIMIT * error), (values.mean(0), expected)


def assert_skewed(result):
    assert_mean(result, SKEWED_MEAN)
    assert_mean(result, SKEWED_COVARIANCE, lambda x: jnp.outer(x - SKEWED_MEAN, x - SKEWED_MEAN))


def causes(result):
    return [problem.cause for problem in result.problems]
