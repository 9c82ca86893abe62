"""Estimates from weighted draws and from coupled members."""

import jax
import numpy as np
import pytest
from scipy import stats

import jaxmc as mc
from jaxmc.diagnostics.weighted import Weighting
from tests.helpers import LIMIT, ORACLES, quietly

RNG = np.random.default_rng(0)


def test_importance_weights_give_the_known_mean_error_and_quantiles():
    x = RNG.exponential(size=(4, 50_000))
    weighting = Weighting(-x)  # from Exp(1) to Exp(2)
    error, _, rhat = weighting.errors(x**2)
    assert abs(weighting.mean(x**2) - 0.5) < LIMIT * error
    assert error**2 * x.size == pytest.approx(
        ORACLES["importance_exp"]["var_self_normalised"], 0.05
    )
    assert rhat < 1.001
    assert np.allclose(weighting.quantiles(x, [0.5, 0.95]), stats.expon.ppf([0.5, 0.95]) / 2, 0.02)


def test_identical_members_count_once_and_chains_that_differ_show():
    x = RNG.normal(size=(4, 2000))
    assert Weighting(members=5).errors(x.repeat(5, 0))[0] == pytest.approx(mc.diagnostics.mcse(x))
    assert Weighting(members=2).errors(x + np.array([[0], [0], [1], [1]]))[2] > 1.1


def test_a_draw_of_no_weight_may_be_anything_and_one_heavy_draw_is_worth_one():
    x, logs = RNG.normal(size=(2, 100)), np.zeros((2, 100))
    x[0, 0], logs[0, 0] = np.nan, -np.inf
    assert Weighting(logs).mean(x) == pytest.approx(np.nanmean(x))
    assert jax.jit(lambda x: Weighting(logs).mean(x))(x) == pytest.approx(np.nanmean(x), abs=1e-6)
    logs[1, 5] = 30
    assert Weighting(logs).errors(x)[1] < 1.1


def test_the_summary_and_the_export_apply_the_weights():
    kernel = mc.SimulatedTempering(mc.RandomWalk(2.5), betas=[0.1, 0.2, 1.0])
    result = quietly(0, lambda x: -((x - 2) ** 2), 2.0, kernel, warmup=0, draws=20_000)
    cold, row = result.draws[result.log_weights == 0], result.summary()["x"]
    assert [row["mean"], row["sd"], row["50%"]] == pytest.approx(
        [cold.mean(), cold.std(), np.median(cold)], abs=1e-3
    )
    assert row["mcse"] == pytest.approx(result.mcse())
    both = jax.tree.map(lambda x: np.stack([x, x]), result)
    assert both.mean() == pytest.approx([row["mean"]] * 2)
    assert both.summary()["x"]["mcse"] == pytest.approx([row["mcse"]] * 2)
    with pytest.warns(UserWarning, match="resampled"):
        exported = result.to_arviz().posterior["x"].values
    assert np.isin(exported, cold).all()
    assert exported.std() == pytest.approx(cold.std(), abs=0.01)
