"""Gaussian conditionals and inverse-Wishart draws."""

import itertools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from jaxmc import direct
from tests.helpers import LIMIT, ORACLES, assert_independent_mean

MEAN = np.array([1.0, -2.0, 5.0])
COVARIANCE = np.array([[2.0, 0.6, -0.9], [0.6, 1.0, 0.3], [-0.9, 0.3, 3.0]])
PATTERNS = np.array(list(itertools.product([False, True], repeat=3)))
VALUES = np.array([2.5, 0.5, 1.0])


def by_blocks(observed):
    gain = COVARIANCE[:, observed] @ np.linalg.inv(COVARIANCE[np.ix_(observed, observed)])
    return MEAN + gain @ (VALUES - MEAN)[observed], COVARIANCE - gain @ COVARIANCE[observed]


@pytest.mark.parametrize("units", [np.ones(3), np.array([1e-9, 1.0, 1e9])])
def test_every_pattern_in_any_units(units):
    arguments = MEAN * units, COVARIANCE * np.outer(units, units)
    with_gaps = np.where(PATTERNS, VALUES * units, np.nan)
    exact_means, exact_covariances = zip(*map(by_blocks, PATTERNS), strict=True)
    for means, covariances in (
        direct.conditional_normal(*arguments, with_gaps),
        direct.conditional_normal(*arguments, VALUES * units, PATTERNS),
        jax.jit(direct.conditional_normal)(*arguments, with_gaps),
    ):
        assert_allclose(means / units, exact_means, atol=1e-5)
        assert_allclose(covariances / np.outer(units, units), exact_covariances, atol=1e-5)


def test_the_trivariate_sweep_has_its_rate(x64):
    oracle = ORACLES["gibbs_trivariate"]
    for rho, rate in zip(oracle["rho"], oracle["rate"], strict=True):
        covariance = rho ** abs(np.arange(3)[:, None] - np.arange(3))
        sweep = np.eye(3)
        for others in ~np.eye(3, dtype=bool):
            sweep, _ = direct.conditional_normal(np.zeros(3), covariance, sweep, others)
        assert_allclose(abs(np.linalg.eigvals(sweep)).max(), rate, rtol=1e-11)


def test_draws_follow_the_conditional():
    with_gaps = np.broadcast_to(np.where(PATTERNS, VALUES, np.nan), (20_000, 8, 3))
    draws = np.asarray(direct.draw_conditional_normal(0, MEAN, COVARIANCE, with_gaps))
    assert (draws == VALUES)[:, PATTERNS].all()
    for i, observed in enumerate(PATTERNS[:-1]):
        mean, covariance = by_blocks(observed)
        errors = (draws[:, i] - mean)[:, ~observed]
        assert_independent_mean(errors, 0)
        products = errors[:, :, None] * errors[:, None]
        assert_independent_mean(products, covariance[np.ix_(~observed, ~observed)])
    assert_independent_mean((draws[:, 0] - MEAN) * (draws[:, 1] - by_blocks(PATTERNS[1])[0]), 0)


def test_inverse_wishart():
    df, direction = 9.5, np.array([1.0, -2.0, 0.5])
    draws = np.asarray(direct.inverse_wishart(0, df, COVARIANCE, draws=20_000), float)
    assert (draws == draws.mT).all()
    assert_independent_mean(draws, COVARIANCE / (df - 4))
    assert_independent_mean(np.linalg.inv(draws), df * np.linalg.inv(COVARIANCE))
    for a in (*np.eye(3), direction):
        ratios = (a @ COVARIANCE @ a) / (draws @ a @ a)
        assert stats.kstest(ratios, stats.chi2(df - 2).cdf).pvalue > 2 * stats.norm.sf(LIMIT)


@pytest.mark.slow
def test_traced_bad_input_gives_nan():
    def draw(df, covariance):
        filled = direct.draw_conditional_normal(0, MEAN, covariance, VALUES, PATTERNS[1])
        return direct.inverse_wishart(0, df, covariance), filled

    covariances = np.array([COVARIANCE, COVARIANCE, np.triu(COVARIANCE), COVARIANCE - np.eye(3)])
    matrices, rows = jax.jit(jax.vmap(draw))(np.array([5.0, 2.0, 5.0, 5.0]), covariances)
    assert np.isfinite(matrices[0]).all() and np.isnan(matrices[1:]).all()
    assert np.isfinite(rows[:2]).all() and np.isnan(rows[2:]).all()


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: direct.inverse_wishart(0, 2, COVARIANCE), "above 2"),
        (lambda: direct.inverse_wishart(0, 5, np.ones((3, 3))), "positive definite"),
        (lambda: direct.inverse_wishart(0, 5, np.ones(3)), "square"),
        (lambda: direct.conditional_normal(MEAN, np.tril(COVARIANCE), VALUES), "symmetric"),
        (lambda: direct.conditional_normal(MEAN, COVARIANCE, [1, 2]), "shape"),
        (lambda: direct.conditional_normal(MEAN, COVARIANCE, VALUES, [0, 1, 2]), "booleans"),
        (lambda: direct.conditional_normal(MEAN, COVARIANCE, [np.inf, 0, 0]), "finite"),
        (lambda: direct.conditional_normal(MEAN * np.nan, COVARIANCE, VALUES), "finite"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
