"""Independent draws, and estimates made from them."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.special import ndtr
from jax.scipy.stats import binom, norm
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxmc as mc
from jaxmc import direct
from tests.helpers import LIMIT, ORACLES, assert_independent_mean

BINOMIAL, IMPORTANCE = ORACLES["accept_reject_binomial"], ORACLES["importance_exp"]
LEAST_P_VALUE = 2 * stats.norm.sf(LIMIT)


def misses(estimate, expected):
    return np.max(abs(estimate.value - np.asarray(expected)) / estimate.mcse)


def frequency_misfit(draws, pmf):
    pmf = np.asarray(pmf)
    seen = np.bincount(draws, minlength=len(pmf)) / len(draws)
    return np.max(abs(seen - pmf) / np.sqrt(pmf * (1 - pmf) / len(draws)))


def test_minimal_standard():
    oracle = ORACLES["lcg_minstd"]
    states = direct.minimal_standard(1, 10_000)
    assert states[:5].tolist() == oracle["first_five"] and states[-1] == oracle["x_10000"]
    seeds = [*np.random.default_rng(0).integers(1, 2**31 - 1, 500).tolist(), 2**31 - 2, 127773]
    exact = [[seed * 16807**k % (2**31 - 1) for k in (1, 2)] for seed in seeds]
    assert direct.minimal_standard(seeds, 2).tolist() == exact


def test_minimal_standard_uniforms_avoid_the_ends():
    before_highest = (2**31 - 2) * pow(16807, -1, 2**31 - 1) % (2**31 - 1)
    draw = jax.vmap(lambda seed: direct.minimal_standard_uniform(seed, 1)[0])
    highest, first, absorbed = draw(np.array([before_highest, 1, 0]))
    assert 0.999 < highest < 1 and first == pytest.approx(16807 / 2**31) and np.isnan(absorbed)


def test_pi_and_its_standard_error():
    draws = 100_000
    estimate = direct.integrate(0, lambda x: x @ x < 1, [-1, -1], [1, 1], draws=draws)
    assert misses(estimate, np.pi) < LIMIT
    exact = (np.pi * (4 - np.pi) / draws) ** 0.5
    slope = (2 * np.pi - 4) / (2 * np.pi * (4 - np.pi))  # of the log error in the estimate
    assert abs(estimate.mcse / exact - 1) < LIMIT * exact * slope


def test_every_kind_of_range_in_one_batch():
    lower, upper = np.array([[-1, 2], [0.5, np.inf], [-np.inf, -1], [-np.inf, np.inf], [2, 1]]).T
    integrate = jax.vmap(
        lambda a, b: direct.integrate(1, lambda x: norm.pdf(x, 1, 2), a, b, scale=3)
    )
    estimates = jax.jit(integrate)(lower, upper)
    exact = stats.norm.cdf(upper, 1, 2) - stats.norm.cdf(lower, 1, 2)
    assert (abs(estimates.value - exact) < LIMIT * estimates.mcse)[:4].all()
    assert estimates.valid.tolist() == [True] * 4 + [False] and np.isnan(estimates.value[4])


def test_the_half_line_needs_its_jacobian():
    assert misses(direct.integrate(2, lambda x: jnp.exp(-x), 0, np.inf), 1) < LIMIT
    without = direct.integrate(2, lambda u: jnp.exp(1 - 1 / u), 0, 1)
    assert misses(without, 0.40365) < LIMIT < misses(without, 1)


@pytest.mark.slow
def test_errors_are_calibrated():
    def estimate(seed):
        return direct.integrate(seed, lambda x: jnp.exp(-x), 0, np.inf, draws=1000)

    estimates = jax.jit(jax.vmap(estimate))(np.arange(1000))
    assert_independent_mean(((estimates.value - 1) / estimates.mcse) ** 2, 1)


@pytest.mark.slow
def test_pytrees_and_extreme_sizes():
    def moments(x):
        return {"tiny": 1e-30 * x, "powers": 1e30 * x ** jnp.arange(1, 3)}

    estimate = jax.jit(lambda key: direct.integrate(key, moments, 0, 1))(3)
    for name, exact in (("tiny", 5e-31), ("powers", np.array([1e30 / 2, 1e30 / 3]))):
        assert np.all(abs(estimate.value[name] - exact) < LIMIT * estimate.mcse[name])
        assert np.all(estimate.mcse[name] < 0.01 * exact)


def test_no_point_falls_on_a_bound():
    estimate = direct.integrate(0, lambda x: jnp.log(x - 4096), 4096, 4097, draws=20_000)
    assert misses(estimate, -1) < LIMIT


@pytest.mark.slow
def test_derivatives_of_an_integral():
    def integral(key, rate, lower):
        return direct.integrate(key, lambda x: jnp.exp(-rate * x), lower, np.inf, draws=100).value

    slopes = jax.jit(jax.vmap(jax.grad(integral, (1, 2)), (0, None, None)))(
        np.arange(500), 2.0, 0.0
    )
    assert_independent_mean(np.transpose(slopes), [-0.25, -1])


@pytest.mark.parametrize(
    "fn, message", [(lambda x: 1 / (1 + x), "heavy tail"), (lambda x: norm.pdf(x, 1e6), "all zero")]
)
def test_a_divergent_or_missed_integral_warns(fn, message):
    with pytest.warns(mc.SamplingWarning, match=message) as caught:
        direct.integrate(0, fn, 0, np.inf)
    assert caught[0].filename == __file__


def test_a_marginal_density_is_an_average():
    x, y = np.random.default_rng(0).normal(size=10_000), np.array([-1.0, 0.0, 2.0])
    assert misses(direct.average(x, lambda x: norm.pdf(y, x)), stats.norm.pdf(y, 0, 2**0.5)) < LIMIT
    assert_allclose(direct.average(x.tolist()).mcse, stats.sem(x))


def test_keys_agree_and_new_data_compile_nothing(compilations):
    def estimate(key, rate):
        return direct.integrate(key, lambda x: jnp.exp(-x * rate).sum(), 0, 1, draws=100).value

    keys = (5, np.int64(5), jax.random.key(5), jax.random.PRNGKey(5))
    (first,) = {estimate(key, np.ones(1)) for key in keys}
    compilations.clear()
    assert estimate(5, np.full(1, 2.0)) < first != estimate(6, np.ones(1))
    assert not compilations


def test_inverse_cdf_of_an_exponential():
    draws = direct.inverse_cdf(0, lambda u: -jnp.log1p(-u) / 2, draws=50_000).draws
    assert stats.kstest(draws, stats.expon(scale=0.5).cdf).pvalue > LEAST_P_VALUE


@pytest.mark.parametrize(
    "cdf, bounds, law",
    [
        (ndtr, (), stats.norm()),
        (lambda x: ndtr((x + 3e20) / 1e19), (), stats.norm(-3e20, 1e19)),
        (lambda x: -jnp.expm1(-x * 1e20), (0,), stats.expon(scale=1e-20)),
        (lambda x: x**4 / (1 + x**4), (0,), stats.fisk(4)),
        (lambda x: (1 + jnp.sin(2 * x)) / 2, (-np.pi / 4, np.pi / 4), stats.anglit()),
        (lambda x: jnp.clip(1 - 0.7 * 0.7 ** jnp.floor(x), 0), (), stats.geom(0.3, loc=-1)),
    ],
)
def test_numerical_quantiles(cdf, bounds, law):
    u = np.random.default_rng(0).uniform(0.01, 0.99, (10, 20)).astype("f")
    found = direct.quantile_function(cdf, *bounds)(u)
    low, high = law.ppf(u - 1e-6), law.ppf(u + 1e-6)
    assert ((low <= found) & (found <= high)).all()


@pytest.mark.slow
def test_numerical_quantiles_in_float64(x64):
    u = np.array([1e-200, 0.3, 0.999])
    assert_allclose(direct.quantile_function(ndtr)(u), stats.norm.ppf(u), rtol=1e-12)
    assert direct.inverse_cdf(0, direct.quantile_function(ndtr), draws=3).draws.dtype == np.float64


@pytest.mark.slow
def test_quantiles_have_derivatives():
    def quantile(u, rate):
        return direct.quantile_function(lambda x: -jnp.expm1(-rate * x), 0)(u)

    assert_allclose(jax.jit(jax.grad(quantile, (0, 1)))(0.5, 2.0), [1, -math.log(2) / 4], rtol=1e-5)


def test_what_is_not_a_cdf_gives_no_draws():
    def draw(height, floor, power):
        quantile = direct.quantile_function(lambda x: floor + height * ndtr(x) ** power)
        return direct.inverse_cdf(0, quantile, draws=20)

    cases = np.array([[1, 0, 1], [2, 0, 1], [0.9, 0, 1], [0.5, 0.5, 1], [-1, 1, 1], [1, 0, np.nan]])
    sample = jax.jit(jax.vmap(draw))(*cases.T)
    assert sample.valid.tolist() == [True] + [False] * 5
    assert np.isnan(sample.draws[1:]).all()


def test_categorical():
    assert (
        frequency_misfit(direct.categorical(0, BINOMIAL["pmf"], draws=10**5).draws, BINOMIAL["pmf"])
        < LIMIT
    )
    rng = np.random.default_rng(0)
    tables = rng.random((8, 100_000)) * (rng.random((8, 100_000)) < 0.5)
    tables[:, [0, -1]] = 0
    tables *= (1 - 9e-6) / tables.sum(1, keepdims=True)
    tables[-1] *= 2
    sample = jax.jit(jax.vmap(lambda key, p: direct.categorical(key, p, draws=50_000)))(
        np.arange(8), tables
    )
    assert (np.take_along_axis(tables[:-1], np.asarray(sample.draws[:-1]), 1) > 0).all()
    assert sample.valid.tolist() == [True] * 7 + [False] and (sample.draws[-1] < 0).all()


def binomial(key, c, chance=0.5, **options):
    return direct.accept_reject(
        key,
        lambda k: binom.logpmf(k, 3, 0.2),
        lambda key: jax.random.bernoulli(key, chance, (3,)).sum(),
        lambda k: binom.logpmf(k, 3, 0.5),
        jnp.log(c),
        **options,
    )


def test_accept_reject():
    c = BINOMIAL["c"]
    sample = binomial(0, c, draws=50_000)
    assert sample.valid and frequency_misfit(sample.draws, BINOMIAL["pmf"]) < LIMIT
    assert_independent_mean(sample.tries, c)
    assert_independent_mean((sample.tries - c) ** 2, c * (c - 1))
    assert sample.least_log_c == pytest.approx(math.log(c), abs=1e-5)
    from_the_target = binomial(0, c, chance=0.2, draws=50_000)
    assert frequency_misfit(from_the_target.draws, BINOMIAL["pmf"]) > LIMIT


def test_accept_reject_flags_each_member_alone():
    constants = np.array([4.096, 4.09, 1e9, np.nan, 50])
    sample = jax.jit(jax.vmap(lambda c: binomial(0, c, draws=20, max_tries=1000)))(constants)
    assert sample.valid.tolist() == [True, False, False, False, True]
    assert (sample.draws[1:4] < 0).all() and (sample.draws[np.array([0, 4])] >= 0).all()


@pytest.mark.slow
def test_accept_reject_pays_for_the_mean_number_of_tries():
    calls = []

    def in_corner(point):
        jax.debug.callback(lambda: calls.append(1))  # once for each batch
        return jnp.where(point["x"].max() < 0.25, 0, -jnp.inf)

    sample = direct.accept_reject(
        0, in_corner, lambda key: {"x": jax.random.uniform(key, (2,))}, lambda _: 0, 0, draws=4000
    )
    assert_independent_mean(sample.draws["x"], 0.125)
    assert len(calls) == math.ceil(sample.tries.sum() / 1000)


def test_accept_reject_refuses_derivatives():
    with pytest.raises(TypeError, match="no derivatives"):
        jax.grad(lambda rate: uniform_candidates(lambda x: -rate * x).draws.mean())(1.0)


def exponentials(key, log_scale=0.0, rate=2.0, *, draws):
    return direct.importance(
        key,
        lambda x: log_scale + jnp.log(rate) - rate * x,
        jax.random.exponential,
        jnp.negative,
        draws=draws,
    )


def test_importance_sampling_variances():
    draws = 4000

    def summary(key):
        weighted = exponentials(key, draws=draws)
        unweighted = direct.average(weighted.draws / 2, jnp.square)
        estimates = unweighted, weighted.integral(jnp.square), weighted.expectation(jnp.square)
        return estimates, weighted.ess / draws, weighted.log_evidence

    estimates, ess, evidence = jax.jit(jax.vmap(summary))(np.arange(100))
    for estimate, name in zip(estimates, ("plain", "is", "self_normalised"), strict=True):
        assert_independent_mean(estimate.value, IMPORTANCE["value"])
        assert_independent_mean(draws * estimate.mcse**2, IMPORTANCE[f"var_{name}"])
    with pytest.raises(AssertionError):
        assert_independent_mean(draws * estimates[2].mcse ** 2, IMPORTANCE["var_is"])
    assert_independent_mean(ess, IMPORTANCE["ess_fraction"])
    assert_independent_mean(evidence.value, 0)
    assert_independent_mean(draws * evidence.mcse**2, 1 / IMPORTANCE["ess_fraction"] - 1)


@pytest.mark.parametrize("log_scale", [-500.0, 500.0])
def test_an_unnormalised_target(log_scale):
    weighted = exponentials(1, log_scale, draws=20_000)
    assert misses(weighted.expectation(), 0.5) < LIMIT
    assert misses(weighted.log_evidence, log_scale) < LIMIT
    assert misses(weighted.integral(), 0.5 * math.exp(log_scale)) < LIMIT


@pytest.mark.slow
def test_a_batch_keeps_its_axes_after_vmap():
    rates = np.array([2.0, np.nan, 4.0])
    batch = jax.vmap(lambda rate: exponentials(2, rate=rate, draws=20_000))(rates)
    estimate = batch.expectation(lambda x: jnp.array([x, x**2]))
    assert estimate.valid.tolist() == [True, False, True]
    exact = np.column_stack([1 / rates, 2 / rates**2])
    assert (abs(estimate.value - exact) < LIMIT * estimate.mcse)[::2].all()
    for values in (estimate.value, batch.ess, batch.log_evidence.value, batch.integral().value):
        assert np.isnan(values[1]).all() and np.isfinite(values[::2]).all()


def test_fn_may_be_undefined_where_the_target_has_no_mass():
    x = np.random.default_rng(0).normal(size=20_000)
    half_normal = direct.weigh(x, np.where(x > 0, 0, -np.inf))
    assert misses(half_normal.expectation(jnp.log), -(np.euler_gamma + math.log(2)) / 2) < LIMIT
    assert half_normal.ess == (x > 0).sum()


def test_light_tailed_proposals_warn():
    with pytest.warns(mc.SamplingWarning, match="heavy tail") as caught:
        weighted = exponentials(0, rate=0.05, draws=20_000)
        weighted.expectation()
    assert [warning.filename for warning in caught] == [__file__] * 2
    assert abs(weighted.pareto_k - 0.95) < LIMIT * 1.95 / (3 * 20_000**0.5) ** 0.5


@pytest.mark.slow
def test_pareto_k_equals_that_of_arviz():
    arviz = pytest.importorskip("arviz")
    psislw = (
        getattr(arviz, "psislw", None) or pytest.importorskip("arviz_stats.base").array_stats.psislw
    )
    rng = np.random.default_rng(0)
    for draws in (100, 3600):  # ArviZ's versions round other tail lengths differently
        logs = np.array([0.1, 0.5, 1.2, -1])[:, None] * rng.exponential(size=(4, draws))
        # ArviZ 1 takes log likelihoods, which are minus the log weights.
        sign = 1 if arviz.__version__.startswith("0.") else -1
        expected = psislw(sign * logs)[1]
        assert_allclose(direct.pareto_k(logs), expected, atol=1e-9)
    assert_allclose(jax.jit(direct.pareto_k)(logs), expected, atol=1e-3)


def test_pareto_k_of_degenerate_weights():
    logs = np.zeros((5, 1000))
    logs[1] = 1e-7 * np.random.default_rng(0).poisson(0.1, 1000)
    logs[0, :3] = 1
    logs[2, 0], logs[3, 0], logs[4] = 800, np.nan, -np.inf
    assert_array_equal(direct.pareto_k(logs), [-np.inf, -np.inf, np.inf, np.nan, np.nan])


def uniform_candidates(logdensity, log_c=0.0):
    return direct.accept_reject(0, logdensity, jax.random.uniform, lambda _: 0.0, log_c, draws=10)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: direct.minimal_standard(0, 5), "seed"),
        (lambda: direct.minimal_standard(2**32 + 1, 5), "seed"),
        (lambda: direct.minimal_standard(1.5, 5), "seed"),
        (lambda: direct.integrate(0, jnp.log, -1, 1), "NaN or infinite"),
        (lambda: direct.integrate(0, jnp.exp, 0, np.inf), "NaN or infinite"),
        (lambda: direct.integrate(0, lambda x: 1j * x, 0, 1), "must be real"),
        (lambda: direct.integrate(0, jnp.exp, 1, 0), "below upper"),
        (lambda: direct.integrate(0, jnp.exp, np.nan, 0), "below upper"),
        (lambda: direct.integrate(0, jnp.exp, 0, 1, scale=0), "scale"),
        (lambda: direct.integrate(0, jnp.exp, 0, 1, draws=1), "draws"),
        (lambda: direct.integrate(0.5, jnp.exp, 0, 1), "key"),
        (lambda: direct.average([1.0, np.nan, 2.0]), "NaN or infinite"),
        (lambda: direct.average([1.0]), "at least 2"),
        (lambda: direct.average(1.0), "first axis"),
        (lambda: direct.inverse_cdf(0, lambda u: jnp.log(u - 0.5), draws=50), "NaN"),
        (lambda: direct.categorical(0, [0.5, 0.6], draws=1), "sum is 1.1"),
        (lambda: direct.categorical(0, [1.5, -0.5], draws=1), "least is -0.5"),
        (lambda: direct.categorical(0, [np.nan, 1], draws=1), "sum is nan"),
        (lambda: direct.categorical(0, [[0.5, 0.5]], draws=1), "vector"),
        (lambda: uniform_candidates(lambda x: jnp.log(2 * x)), "envelope is too small"),
        (lambda: uniform_candidates(lambda x: jnp.log(2 * x), 50.0), "in a row were rejected"),
        (lambda: uniform_candidates(lambda x: jnp.log(x - 0.5)), "NaN at a candidate"),
        (lambda: uniform_candidates(jnp.log, np.inf), "log_c must be finite"),
        (lambda: uniform_candidates(lambda x: jnp.zeros(2)), "scalar"),
        (lambda: direct.weigh([1.0, 2.0], [0.0, np.nan]), "NaN or infinite"),
        (lambda: direct.weigh([1.0, 2.0], [0.0, np.inf]), "NaN or infinite"),
        (lambda: direct.weigh([1.0, 2.0], [-np.inf, -np.inf]), "All weights are zero"),
        (lambda: direct.weigh([1.0, 2.0], [0.0]), "shape"),
        (lambda: direct.weigh([1.0, np.nan], [0.0, 0.0]).expectation(), "NaN or infinite"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
