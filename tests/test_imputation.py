"""Data augmentation: Gibbs samplers on normal models, and the imputation built on them."""

import os
import pathlib
import runpy
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import jaxmc as mc
from jaxmc import direct, imputation
from jaxmc.imputation import complete, impute
from tests.helpers import LIMIT, ORACLES, assert_independent_mean, assert_mean, quietly

MISSING = ORACLES["mvn_missing"]
ROWS = [list(row) for row in zip(MISSING["y1"], MISSING["y2"], strict=True)]
TABLE = np.array(ROWS, float)
EXAMPLE = str(pathlib.Path(__file__).parents[1] / "examples" / "imputation.py")


def misses(draws, expected):
    return np.max(abs(draws.mean((0, 1)) - expected) / mc.diagnostics.mcse(draws))


def assert_chains_mean(values, expected):
    assert misses(values, expected) < LIMIT, (values.mean((0, 1)), expected)


def oracle_misfit(draws):
    return max(
        misses(draws["mean"], MISSING["mean_mu"]),
        misses(draws["covariance"], MISSING["mean_sigma"]),
    )


def entry_given_the_rest(index):
    def draw(key, x, mean, covariance):
        others = np.arange(len(x)) != index
        return direct.draw_conditional_normal(key, mean, covariance, x, others)[index]

    return mc.Conditional(draw)


def sample_normal(mean, covariance, starts, order, **options):
    kernel = mc.Gibbs({index: entry_given_the_rest(index) for index in order})
    density = jax.scipy.stats.multivariate_normal.logpdf
    return quietly(0, density, starts, kernel, args=(mean, covariance), **options)


@pytest.mark.parametrize("case", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_trivariate_normal(case):
    rho, rate = (ORACLES["gibbs_trivariate"][name][case] for name in ("rho", "rate"))
    covariance = rho ** abs(np.arange(3)[:, None] - np.arange(3))
    result = sample_normal(
        np.full(3, 10.0),
        covariance,
        np.ones(3),
        range(3),
        warmup=2000,
        draws=20_000 * (1 + 9 * case),
    )
    z = result.draws.astype(float) - 10
    assert_chains_mean(z, 0)
    assert_chains_mean(z[..., None] * z[..., None, :], covariance)
    # The middle entry is autoregressive, at the rate of the sweep.
    assert_chains_mean((z[:, 1:, 1] - rate * z[:, :-1, 1]) * z[:, :-1, 1], 0)


def test_bivariate_normal_from_a_far_start():
    oracle = ORACLES["gibbs_bivariate_normal"]
    covariance = np.array([[1, oracle["rho"]], [oracle["rho"], 1]])
    starts = mc.PerChain(np.full((8192, 2), 3.0))
    first = sample_normal(np.zeros(2), covariance, starts, (1, 0), warmup=0, draws=20).draws[..., 0]
    innovations = (first[:, 1:] - oracle["coefficient"] * first[:, :-1]).ravel()
    assert_independent_mean(innovations, 0)
    assert_independent_mean(innovations**2, oracle["innovation_variance"])
    for steps, distance in zip(oracle["steps"], oracle["tv"], strict=True):
        decay, x = oracle["coefficient"] ** steps, first[:, steps - 1]
        ahead = stats.norm.pdf(x, 3 * decay, (1 - decay**2) ** 0.5)
        assert_independent_mean(np.maximum(1 - stats.norm.pdf(x) / ahead, 0), distance)


def random_effects(centred, sign=1.0, power=0.5):
    """`sign` and `power` give the wrong forms: flipped means, and variances as deviations."""
    y, v = 3.0, 4.0

    def logdensity(p, centred, *_):
        effect, level = p["z"] - centred * p["theta"], p["z"] + (1 - centred) * p["theta"]
        return -(effect**2) / (2 * v) - (y - level) ** 2 / 2

    def draw_z(key, p, centred, sign, power):
        total = jnp.where(centred, v * y + p["theta"], sign * v * (y - p["theta"]))
        return total / (1 + v) + (v / (1 + v)) ** power * jax.random.normal(key)

    def draw_theta(key, p, centred, sign, power):
        noise = jax.random.normal(key)
        return jnp.where(centred, p["z"] + v**power * noise, y - sign * p["z"] + noise)

    kernel = mc.Gibbs({"z": mc.Conditional(draw_z), "theta": mc.Conditional(draw_theta)})
    start, args = {"z": 0.0, "theta": 0.0}, (float(centred), sign, power)
    draws = mc.sample(0, logdensity, start, kernel, args=args, draws=50_000).draws
    oracle, form = ORACLES["random_effects"], "centred" if centred else "noncentred"
    theta = draws["theta"].astype(float) - oracle["theta_mean"]
    return max(
        misses(theta, 0),
        misses(theta**2, oracle["theta_var"]),
        misses((theta[:, 1:] - oracle[f"lag1_{form}"] * theta[:, :-1]) * theta[:, :-1], 0),
        misses(theta * draws["z"], oracle[f"cov_theta_z_{form}"]),
    )


def test_random_effects():
    assert random_effects(centred=False) < LIMIT
    assert random_effects(centred=True) < LIMIT


@pytest.mark.slow
@pytest.mark.parametrize("wrong", [(False, -1.0, 0.5), (False, 1.0, 1.0), (True, 1.0, 1.0)])
def test_wrong_random_effects_are_caught(wrong):
    assert random_effects(*wrong) > LIMIT


@pytest.mark.slow
def test_two_steps_on_badly_scaled_columns_with_empty_rows():
    scale, offset = np.array([1e-15, 1e3]), np.array([0, 1e12])
    data = np.vstack([TABLE, np.full((30, 2), np.nan)]) * scale + offset
    result = impute(0, data, draws=10_000)
    assert result.problems == [] and result.state.position["mean"].dtype == np.float32
    mean = (result.draws["mean"] - offset) / scale
    covariance = result.draws["covariance"] / np.outer(scale, scale)
    assert oracle_misfit({"mean": mean, "covariance": covariance}) < LIMIT
    last_row = (result.draws["missing"][..., -2:] - offset) / scale - mean
    assert_chains_mean(np.linalg.solve(np.linalg.cholesky(covariance), last_row[..., None]) ** 2, 1)

    tables, gaps = complete(data, result, sets=8), np.isnan(data)
    assert tables.shape == (8, 44, 2) and (tables == data)[:, ~gaps].all()
    assert_array_equal(tables[:, gaps], result.draws["missing"][:, [4999, 9999]].reshape(8, -1))
    with pytest.raises(ValueError, match="not that of these data"):
        complete(TABLE, result)
    with pytest.raises(ValueError, match="at most"):
        complete(data, result, sets=40_001)


@pytest.mark.slow
def test_three_steps():
    result = impute(0, ROWS, method="three_step", draws=10_000)
    assert result.problems == []
    assert_mean(result, MISSING["mean_mu"], lambda draw: draw["mean"])
    assert_mean(result, MISSING["mean_sigma"], lambda draw: draw["covariance"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "form, name, wrong",
    [
        ("three_step", "inverse_wishart", lambda k, df, s: direct.inverse_wishart(k, df - 1, s)),
        ("two_step", "inverse_wishart", lambda k, df, s: direct.inverse_wishart(k, 2 * df, s)),
        (
            "two_step",
            "draw_conditional_normal",
            lambda k, mean, *rest: direct.draw_conditional_normal(k, mean[1] * np.ones(2), *rest),
        ),
    ],
    ids=["reused_df", "doubled_df", "residual_from_the_wrong_mean"],
)
def test_wrong_forms_are_caught(monkeypatch, form, name, wrong):
    monkeypatch.setattr(imputation, name, wrong)
    assert oracle_misfit(impute(0, ROWS, method=form, draws=10_000).draws) > LIMIT


@pytest.mark.slow
@pytest.mark.parametrize("form, ridge", [("two_step", 0), ("two_step", 3), ("three_step", 3)])
def test_complete_data_have_a_closed_form(form, ridge):
    data = np.random.default_rng(0).normal(size=(15, 3)) @ np.tri(3)
    result = impute(0, data, method=form, ridge=ridge, draws=5000)
    assert result.problems == [] and (complete(data, result) == data).all()
    scatter = 14 * np.cov(data.T) + ridge * np.diag(data.var(0))
    assert_chains_mean(result.draws["mean"], data.mean(0))
    assert_chains_mean(result.draws["covariance"], scatter / (15 + ridge - 5))


@pytest.mark.slow
def test_the_density_is_the_joint_posterior(x64):
    table = np.vstack([TABLE, [[np.nan, np.nan]]])
    model, rng = imputation._Model.of(table, ["a", "b"], 2.0), np.random.default_rng(0)
    differences = []
    for covariance in stats.wishart(5, np.eye(2)).rvs(3, rng):
        mean, missing, filled = rng.normal(size=2), rng.normal(size=6), table.copy()
        filled[np.isnan(table)] = missing
        exact = stats.multivariate_normal(mean, covariance).logpdf(filled).sum()
        exact += stats.invwishart(2, 2 * np.eye(2)).logpdf(covariance)
        position = {"mean": mean, "covariance": covariance, "missing": missing}
        differences.append(model.logdensity(position) - exact)
    assert_allclose(differences, differences[0], atol=1e-9)


@pytest.mark.slow
def test_a_ridge_needs_no_complete_row():
    data = np.random.default_rng(0).normal(size=(300, 3)) @ np.tri(3)
    data[np.arange(300), np.arange(300) % 3] = np.nan
    with pytest.raises(mc.SamplingError, match="complete rows"):
        impute(0, data)
    summary = impute(0, data, ridge=1, draws=4000).summary()
    assert summary.problems == []
    entry = summary["covariance[0, 1]"]
    assert abs(entry["mean"] - 2) < LIMIT * entry["sd"]


@pytest.mark.slow
def test_many_rows_and_a_high_correlation_in_float32():
    rng = np.random.default_rng(0)
    data = rng.normal(size=(10**6, 1)) + 0.01 * rng.normal(size=(10**6, 2))
    data[:50, 1] = np.nan
    result = impute(0, data)
    assert result.problems == []
    residuals = result.draws["missing"] - data[:50, 0]
    assert abs(residuals.std() / (0.01 * 2**0.5) - 1) < 0.01


@pytest.mark.slow
def test_air_quality():
    pandas = pytest.importorskip("pandas")
    path = pathlib.Path(os.environ.get("JAXMC_DATA", ""), "airquality.csv")
    if not path.exists():
        pytest.skip("airquality.csv is not in $JAXMC_DATA")
    frame = pandas.read_csv(path).iloc[:, :4].convert_dtypes()
    two, three = (impute(1, frame, method=form, draws=2000) for form in ("two_step", "three_step"))
    assert two.problems == three.problems == []
    for name in ("mean", "covariance"):
        error = np.hypot(two.mcse()[name], three.mcse()[name])
        assert (abs(two.mean()[name] - three.mean()[name]) < LIMIT * error).all()

    # Given a covariance, the mean's posterior is centred on a weighted least-squares fit.
    table = frame.to_numpy(float, na_value=np.nan)
    patterns, which = np.unique(~np.isnan(table), axis=0, return_inverse=True)
    precision, pull = 0, 0
    for i, seen in enumerate(patterns):
        rows, both = np.nan_to_num(table[which == i]), np.outer(seen, seen)
        inverse = both * np.linalg.inv(np.where(both, two.draws["covariance"], np.eye(4)))
        precision, pull = precision + len(rows) * inverse, pull + inverse @ rows.sum(0)
    assert_chains_mean(two.draws["mean"] - np.linalg.solve(precision, pull[..., None])[..., 0], 0)

    for filled in complete(frame, two):
        assert filled.columns.equals(frame.columns) and filled.index.equals(frame.index)
        assert_array_equal(filled.where(frame.notna()), table)
        assert filled.notna().all(axis=None)


def test_every_way_to_mark_a_gap():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame(ROWS, index=range(5, 19), columns=["a", "b"])
    result = mc.Result(
        {"mean": np.zeros((1, 1, 2)), "missing": np.full((1, 1, 4), 7.0)}, *[None] * 6
    )
    masked = np.ma.array(np.nan_to_num(TABLE), mask=np.isnan(TABLE))
    nullable = frame.convert_dtypes()
    for data in (ROWS, jnp.asarray(TABLE), masked, frame, nullable, nullable.astype(object)):
        (filled,) = complete(data, result, sets=1)
        assert_allclose(filled, np.nan_to_num(TABLE, nan=7), rtol=1e-7)
    assert filled.index.equals(frame.index) and filled.columns.equals(frame.columns)
    for column in ("word", pandas.Timestamp(0)):
        with pytest.raises(mc.SamplingError, match="Column 'c' is not numeric"):
            impute(0, frame.assign(c=column))


@pytest.mark.parametrize(
    "data, options, message",
    [
        (np.c_[TABLE, np.full(14, np.nan)], {}, "Column 2 has no observed value"),
        (np.c_[TABLE, 0.1 + 0 * TABLE[:, 1]], {}, "Column 2 is constant"),
        (np.r_[TABLE, [[1, -np.inf]]], {}, "Column 1 is infinite in row 14"),
        (np.c_[TABLE, 1.8 * TABLE[:, 0] + 32], {}, "columns 0, 2 are collinear.*ridge"),
        (np.c_[TABLE, TABLE[:, 0] + 1e-4 * np.cos(range(14))], {}, "collinear.*enable float64"),
        (TABLE[8:], {}, "improper.*too few rows"),
        ([[1, 2], [2, 1], [None, 3], [4, None]], {}, "at least 3 complete rows"),
        ([[1, 2], [3, "n/a"]], {}, "Column 1 is not numeric"),
        (TABLE * 1j, {}, "not numeric"),
        ([[1, 2], [3]], {}, "rows of one length"),
        (TABLE[:, 0], {}, "table"),
        (np.zeros((0, 2)), {}, "empty"),
        (TABLE, {"method": "two"}, "method"),
        (TABLE, {"ridge": -1}, "ridge"),
        (TABLE, {"chains": 0}, "chains"),
    ],
)
def test_bad_input(data, options, message):
    with pytest.raises(ValueError, match=message):
        impute(0, data, **options)


def test_traced_data_are_refused():
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda data: impute(0, data))(TABLE)


@pytest.mark.slow
def test_the_example_corrects_the_observed_means(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", [EXAMPLE])
    runpy.run_path(EXAMPLE)
    rows = {
        line.split()[0]: line.split()[1:] for line in capsys.readouterr().out.splitlines() if line
    }
    _, observed, mean, sd = map(float, rows["weight"])
    assert abs(mean - 70) < LIMIT * sd < abs(observed - 70)
