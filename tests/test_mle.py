"""Monte Carlo maximum likelihood and pseudo-likelihood against exact maxima."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special

import jaxmc as mc
from jaxmc import lattice
from jaxmc.estimate.reference_point import MonteCarloLikelihood
from jaxmc.estimate.statistics import factored
from tests.helpers import LIMIT
from tests.intractable_cases import POSITIVE, Waits, flipped_row
from tests.lattice_cases import enumerated, plain_bond_sum

slow = pytest.mark.slow
DATA = np.random.default_rng(0).normal(1, 1, 100).astype("f")


@dataclasses.dataclass
class Normal:
    mean: jax.Array
    sd: jax.Array = 1.0

    def __call__(self, x):
        return -(((x - self.mean) / self.sd) ** 2) / 2

    def draw_exact(self, key):
        return self.mean + self.sd * jax.random.normal(key)


def assert_fit(fit, estimate, error):
    found, errors, mcse = (
        np.array(jax.tree.leaves(x)) for x in (fit.estimate, fit.standard_error, fit.mcse)
    )
    assert (abs(found - estimate) < LIMIT * mcse).all(), (found, estimate, mcse)
    np.testing.assert_allclose(errors, error, rtol=0.1)


@slow
def test_one_round_at_a_fixed_reference_finds_the_data_mean():
    fit = mc.maximum_likelihood(0, Normal, DATA, 0.0, stacked=True, ess_share=0.1, draws=8192)
    assert_fit(fit, [DATA.mean()], [0.1])
    assert fit.rounds == 1
    assert np.isclose(fit.ess_share, np.exp(-(DATA.mean() ** 2)), rtol=0.2)


@slow
def test_the_monte_carlo_error_is_that_of_repeated_fits_by_a_markov_chain():
    def autoregression(variance):
        def draw(key, x, mean):
            return (x + mean) / 2 + variance**0.5 * jax.random.normal(key)

        def fit(key):
            def model(mean):
                return mc.Target(lambda x, mean: Normal(mean)(x), (mean,))

            kernel = mc.Conditional(draw)
            return mc.maximum_likelihood(
                key, model, DATA, 0.0, kernel, stacked=True, ess_share=0.05
            )

        return jax.jit(jax.vmap(fit))(jnp.arange(200))

    fits = autoregression(3 / 4)
    misses = (fits.estimate - DATA.mean()) / fits.mcse
    assert abs(misses.mean()) < LIMIT / 200**0.5 and abs(misses.std() - 1) < LIMIT / 400**0.5
    # With 3/4 as the noise's standard deviation, the estimate is 4/3 times too large.
    assert np.isclose(np.median(autoregression(9 / 16).estimate), 4 / 3 * DATA.mean(), rtol=0.03)


@slow
def test_multiplying_by_the_number_of_draws_is_caught():
    draws = np.random.default_rng(1).normal(size=1000).astype("f")
    likelihood = MonteCarloLikelihood(lambda mean, x: mean * x - x**2 / 2, DATA, draws, 0.0)
    grid = jnp.linspace(-0.5, 2, 251)
    right = jax.vmap(likelihood.value)(grid)
    data_term = grid * DATA.mean()
    wrong = 100 * data_term - 1000 * (data_term - right)
    assert abs(grid[right.argmax()] - DATA.mean()) < LIMIT * 0.09
    assert abs(grid[wrong.argmax()] - DATA.mean() / 10) < LIMIT / 1000**0.5


@slow
@pytest.mark.parametrize("is_exact", [True, False])
def test_an_exponential_rate(is_exact):
    def model(rate):
        return Waits(rate, ()) if is_exact else mc.Target(lambda x: -rate * x, (), POSITIVE)

    waits = np.random.default_rng(0).exponential(5, 50)
    fit = mc.maximum_likelihood(0, model, waits, 1.0, stacked=True, constraints=POSITIVE)
    assert_fit(fit, [1 / waits.mean()], [1 / waits.mean() / 50**0.5])


@slow
@pytest.mark.parametrize(("mean", "sd"), [(1000, 1), (3, 0.01), (-20, 50)])
def test_the_reference_point_travels_far(mean, sd):
    data, options = mean + sd * DATA, {"stacked": True, "constraints": (None, POSITIVE)}
    fit = mc.maximum_likelihood(0, lambda p: Normal(*p), data, (0.0, 1.0), **options)
    assert_fit(fit, [data.mean(), data.std()], data.std() / np.sqrt([100, 200]))


def square(p):
    return lattice.Autologistic((4, 4), p["alpha"], p["beta"])


START = {"alpha": 0.0, "beta": 0.1}


@slow
def test_a_lattice_has_a_maximum_likelihood_where_its_pseudo_likelihood_has_none():
    model = square(START)
    states = enumerated(model)[0]

    def statistics(x):
        return np.column_stack([np.reshape(x, (-1, 16)).sum(1), plain_bond_sum(model, x)])

    table, observed = statistics(states), statistics(flipped_row(4))[0]
    best = optimize.minimize(lambda t: special.logsumexp(table @ t) - observed @ t, [0, 0]).x
    information = np.cov(table.T, aweights=special.softmax(table @ best), ddof=0)
    fit = mc.maximum_likelihood(0, square, flipped_row(4), START)
    assert_fit(fit, best, np.diag(np.linalg.inv(information)) ** 0.5)
    with pytest.raises(mc.SamplingError, match="pseudo-likelihood estimate does not exist"):
        mc.maximum_pseudo_likelihood(square, flipped_row(4), START)


@slow
@pytest.mark.parametrize(
    "data",
    [np.ones((4, 4), int), (-1) ** np.indices((4, 4)).sum(0), np.r_[-1, [1] * 15].reshape(4, 4)],
    ids=["all up", "checkerboard", "on an oblique face"],
)
def test_data_at_the_edge_of_the_model_have_no_estimate(data):
    with pytest.raises(mc.SamplingError, match="likelihood estimate does not exist"):
        mc.maximum_likelihood(0, square, data, START)


@slow
def test_under_vmap_only_the_fit_that_does_not_exist_is_invalid():
    data = np.stack([flipped_row(4), np.ones((4, 4), int)])
    fits = jax.jit(jax.vmap(lambda x: mc.maximum_likelihood(0, square, x, START)))(data)
    assert fits.valid.tolist() == [True, False]
    assert np.isnan(fits.estimate["beta"]).tolist() == [False, True]


@slow
def test_an_unidentified_parameter_and_failed_draws_are_named():
    with pytest.raises(mc.SamplingError, match="do not identify a parameter"):
        mc.maximum_likelihood(0, lambda p: Normal(p[0] + p[1]), DATA, (0.0, 0.0), stacked=True)

    class Failing(Normal):
        def draw_exact(self, key):
            return jnp.nan * self.mean

    with pytest.raises(mc.SamplingError, match="could not be simulated at the start"):
        mc.maximum_likelihood(0, Failing, DATA, 0.0, stacked=True)


@slow
def test_too_few_draws_are_reported():
    with pytest.warns(mc.SamplingWarning, match="Monte Carlo error is"):
        mc.maximum_likelihood(0, Normal, DATA, 0.0, stacked=True, chains=1, draws=128)


def coins(odds):
    return lambda x: odds * x.sum()


def test_the_pseudo_likelihood_of_independent_booleans_is_their_likelihood():
    tosses = np.arange(10) < 3
    assert np.isclose(mc.maximum_pseudo_likelihood(coins, tosses, 5.0), np.log(3 / 7), atol=1e-4)
    with pytest.raises(mc.SamplingError, match="does not exist"):
        mc.maximum_pseudo_likelihood(coins, tosses | True, 5.0)


@slow
def test_the_pseudo_likelihood_of_an_autonormal_model_is_least_squares():
    def model(p):
        return lattice.Autonormal((12, 9), *p)

    x = np.asarray(model((0.15, 2.0)).draw_exact(0))
    around = sum(np.roll(x, step, axis) for step in (-1, 1) for axis in (0, 1))
    beta = (x * around).sum() / (around**2).sum()
    found = mc.maximum_pseudo_likelihood(model, x, (0.0, 1.0), constraints=(None, POSITIVE))
    np.testing.assert_allclose(found, (beta, np.mean((x - beta * around) ** 2) ** 0.5), rtol=1e-3)


def test_only_the_sufficient_statistics_are_kept():
    def log_weight(theta, x):
        return lattice.Autologistic((4, 4), *theta)(x)

    theta, x = np.float32([0.3, -0.2]), flipped_row(4).astype(np.int32)
    statistics, combine = factored(log_weight, theta, x)
    found, value = jax.jit(lambda x: (statistics(x), combine(2 * theta, statistics(x))))(x)
    assert sorted(map(float, found)) == [1, 8, 16]
    assert np.isclose(value, 0.6 * 8 - 0.4 * 16)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": np.nan * DATA}, "not finite at the start"),
        ({"stacked": False}, "must return a scalar"),
        ({"position": -1.0, "constraints": POSITIVE}, "violates its constraint"),
        ({"position": np.zeros(600)}, "the limit is 512"),
        ({"ess_share": 1}, "ess_share must"),
        ({"kernel": "NUTS"}, "kernel must"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        mc.maximum_likelihood(
            0, Normal, **{"data": DATA, "position": 0.0, "stacked": True} | changes
        )


def test_derivatives_are_refused():
    def estimate(data):
        return mc.maximum_likelihood(0, Normal, data, 0.0, stacked=True).estimate

    with pytest.raises(mc.SamplingError, match="cannot be differentiated"):
        jax.eval_shape(jax.grad(estimate), DATA)
