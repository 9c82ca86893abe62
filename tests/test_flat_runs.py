"""Flat-histogram runs on real and discrete targets, against exact answers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import jaxmc as mc
from examples import flat_landscape, flat_tail
from examples import flat_three_states as three
from jaxmc.kernels.flat import stochastic
from jaxmc.kernels.flat.biased import Biased
from jaxmc.testing import check_invariance
from tests.flat_cases import CASES, first
from tests.helpers import (
    LIMIT,
    ORACLES,
    assert_independent_mean,
    assert_mean,
    assert_skewed,
    causes,
    normal,
    quietly,
    skewed,
    skewed_draws,
)

LANDSCAPE = ORACLES["samc_multimodal"]
MOVES = mc.MetropolisHastings(three.propose, three.log_q)
KERNELS = [mc.Multicanonical, mc.WangLandau, mc.GeneralizedWangLandau, mc.SAMC]
CHAINS = 32


def assert_masses(result, exact, most=0.1):
    """Empty bins are -inf, and the others are right within errors that are themselves small."""
    found, error = (result.estimates[name] for name in ("log_bin_mass", "log_bin_mass_mcse"))
    full, chains = np.asarray(exact) > 0, len(result.state.log_density)
    assert found.dtype == result.log_weights.dtype and (found[~full] == -np.inf).all()
    limit = stats.t.isf(stats.norm.sf(LIMIT), chains - 1)
    assert (error[full] < most).all()
    misses = np.abs(found[full] - np.log(np.asarray(exact)[full])) / (error[full] + 1e-6)
    assert misses.max() < limit, misses


def on_three_states(kind, edges, **settings):
    kernel = kind(MOVES, edges=edges, by=three.label, walkers=2, **settings)
    return mc.sample(0, three.logdensity, 0, kernel, chains=CHAINS, warmup=2000, thin=20)


def test_the_three_state_example(capsys):
    result, exact = three.main(draws=2000), ORACLES["three_state"]
    assert capsys.readouterr().out.count("exact") == 4
    assert_mean(result, exact["target"], lambda state: state == jnp.arange(3))
    assert_mean(
        result.replace(log_weights=None), exact["biased_state_freq"], lambda x: x == jnp.arange(3)
    )
    theta = np.mean(result.state.learning.log_constants, 0)
    # The state's own error, as that of `theta[0] - theta[1]` at these frequencies.
    error = result.mcse(lambda state: state == 2) / (0.1 * 0.9)
    assert abs(theta[0] - theta[1] - exact["theta1_minus_theta2"]) < LIMIT * error


def empty_bin_and_chosen_frequencies():
    result = on_three_states(mc.SAMC, [1, 1.5], frequencies=[0.7, 0.2, 0.1], t0=10)
    assert_masses(result, [0.9, 0, 0.1])
    return result


@pytest.mark.slow
def test_an_empty_bin_shares_out_its_frequency():
    result = empty_bin_and_chosen_frequencies()
    assert_allclose(result.estimates["wanted_frequencies"], [0.8, 0, 0.2], rtol=1e-6)
    theta = np.asarray(result.state.learning.log_constants)
    assert_independent_mean(
        theta[:, 0] - theta[:, 2], ORACLES["three_state"]["theta1_minus_theta2"]
    )


@pytest.mark.parametrize("rho", [0.0, 0.5, 1.0])
def test_generalized_wang_landau_recovers_three_states(rho):
    result = on_three_states(mc.GeneralizedWangLandau, [0, 1], rho=rho)
    assert_masses(result, three.TARGET)
    assert_mean(result, three.TARGET, lambda state: state == jnp.arange(3))
    shares = three.TARGET / [0.5, 0.4 + 0.5 * rho, 0.1 + 0.4 * rho + 0.5 * rho**2]
    visited = result.replace(log_weights=None)
    assert_mean(visited, shares / shares.sum(), lambda state: state == jnp.arange(3))


@pytest.mark.slow
def test_the_landscape_example(capsys):
    result = flat_landscape.main(thin=20, cells=500)
    assert "exact -5.1" in capsys.readouterr().out
    assert_mean(result, LANDSCAPE["mean_H"], flat_landscape.energy)
    assert_mean(result, [LANDSCAPE["mean_x1"], LANDSCAPE["mean_x2"]])
    assert_mean(result, [LANDSCAPE["mean_x1_sq"], LANDSCAPE["mean_x2_sq"]], jnp.square)
    # The mean of 1 / density is the area over the normaliser.
    assert_mean(
        result, 2.2**2 / np.exp(LANDSCAPE["log_z"]), lambda x: jnp.exp(flat_landscape.energy(x))
    )
    energies = flat_landscape.energy(result.draws.T, np)
    assert 0 <= energies.min() + 1e-5 - LANDSCAPE["min_H"] < 1e-3
    assert_allclose(
        abs(result.draws.T[:, *np.unravel_index(energies.argmin(), energies.shape)]),
        np.abs(LANDSCAPE["argmin"][0]),
        atol=2e-3,
    )

    def in_bin(x):
        return jnp.searchsorted(flat_landscape.EDGES, flat_landscape.energy(x)) // 14 == jnp.arange(
            3
        )

    found, exact = np.exp(result.estimates["log_bin_mass"]), np.array(LANDSCAPE["bin_mass"])
    misses = np.add.reduceat(found - exact, [0, 14, 28]) / result.mcse(in_bin)
    assert np.abs(misses).max() < LIMIT


@pytest.mark.slow
def test_the_tail_example(capsys):
    result = flat_tail.main(thin=20)
    assert "exact 1.077e-10" in capsys.readouterr().out
    exact, error = stats.chi2.sf(68, 10), result.mcse(lambda total: total > 68)
    assert error < 0.05 * exact
    assert_mean(result, exact, lambda total: total > 68)
    assert abs(np.exp(result.estimates["log_bin_mass"][-1]) - exact) < LIMIT * error


def test_a_nan_bin_value_during_the_run_is_an_error():
    kernel = mc.WangLandau(edges=[1.0], by=jnp.sqrt, walkers=2)
    with pytest.raises(mc.SamplingError, match="to bin by is NaN"):
        mc.sample(0, normal, 1.0, kernel, chains=1, warmup=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "name", "wrong"),
    [
        (stochastic.Additive, "log_mass", lambda self, x: x.log_constants),
        (
            stochastic.Additive,
            "log_mass",
            lambda self, x: x.log_constants + jnp.log(self.frequencies),
        ),
        (stochastic.SAMC, "gain", lambda self, x: 0.0 * x.stage + 1),
        (Biased, "combine", lambda self, x: -x.log_density - self.bias_of(x.bin)),
    ],
    ids=["no frequencies", "no share of the empty bin", "a gain that stays", "exp(+H)"],
)
@pytest.mark.filterwarnings("ignore::jaxmc.SamplingWarning")
def test_wrong_formulas_are_caught(monkeypatch, owner, name, wrong):
    monkeypatch.setattr(owner, name, wrong)
    with pytest.raises(AssertionError):
        empty_bin_and_chosen_frequencies()


@pytest.mark.slow
def test_a_bias_of_the_wrong_sign_is_caught(monkeypatch):
    monkeypatch.setattr(Biased, "combine", lambda self, x: x.log_density + self.bias_of(x.bin))
    with pytest.raises(AssertionError, match="does not leave the target invariant"):
        check_invariance(0, *CASES["SAMC"])


@pytest.mark.slow
@pytest.mark.parametrize("kind", KERNELS)
def test_every_method_on_the_landscape(kind):
    kernel = kind(mc.RandomWalk(0.25), edges=np.linspace(-8, 0, 41), walkers=16)
    result = mc.sample(1, flat_landscape.logdensity, jnp.zeros(2), kernel, chains=16, thin=100)
    assert_masses(result, [*LANDSCAPE["bin_mass"], 0])
    assert_mean(result, LANDSCAPE["mean_H"], flat_landscape.energy)
    assert result.kernel.kernel.step_size == 0.25


def skewed_masses(edges):
    bins = np.searchsorted(edges, skewed_draws(4_000_000)[:, 0])
    return np.bincount(bins) / len(bins)


@pytest.mark.slow
@pytest.mark.parametrize(
    "inner",
    [
        mc.MALA(),
        mc.NUTS(),
        mc.Slice(),
        mc.Gibbs({0: mc.RandomWalk(), 1: mc.MALA()}),
        mc.Mixture(mc.RandomWalk(), mc.MALA()),
    ],
    ids=lambda kernel: type(kernel).__name__,
)
def test_any_inner_kernel_is_tuned_and_right(inner):
    edges = np.array([-2.0, -1, 0, 1, 2])
    kernel = mc.SAMC(inner, edges=edges, by=first, walkers=4)
    result = mc.sample(2, skewed, jnp.zeros(2), kernel, chains=16, thin=2)
    assert all(atom.kernel.step_size is not None for atom in result.kernel.kernel.atoms())
    assert_skewed(result)
    assert_masses(result, skewed_masses(edges))


@pytest.mark.slow
def test_a_jacobian_is_not_binned(x64):
    def logdensity(p, rate):
        return -rate * p["x"]

    edges = np.array([0.5, 2, 5, 10, 20, 30])
    result = mc.sample(
        3,
        logdensity,
        {"x": 1.0},
        mc.WangLandau(edges=edges, walkers=8),
        args=(2.0,),
        constraints={"x": mc.constraints.positive},
        chains=16,
        thin=20,
    )
    assert result.log_weights.dtype == np.float64
    assert_masses(result, -np.diff(np.exp(-np.array([0, *edges, np.inf]))))
    assert_mean(result, 0.5, lambda p: p["x"])
    assert_allclose(result.info.log_density, -2 * result.draws["x"][7::8])


@pytest.mark.slow
def test_integers_and_booleans():
    def poisson(n):
        return jnp.where(n >= 0, n * np.log(2.0) - jax.scipy.special.gammaln(n + 1.0), -jnp.inf)

    kernel = mc.SAMC(mc.IntegerStep(), edges=np.arange(20), by=three.label, walkers=8)
    result = mc.sample(4, poisson, 0, kernel, chains=16, thin=10)
    assert_masses(result, [*stats.poisson.pmf(np.arange(20), 2), stats.poisson.sf(19, 2)])
    kernel = mc.WangLandau(edges=np.arange(30), by=jnp.sum, walkers=8)
    result = mc.sample(
        4, lambda x: 0.0, np.zeros(30, bool), kernel, chains=16, record=jnp.sum, thin=4
    )
    assert_masses(result, stats.binom.pmf(np.arange(31), 30, 0.5))


@pytest.mark.slow
def test_jit_and_vmap_over_data():
    edges, scales = np.linspace(-1, 6, 8), np.array([1.0, 1.5, np.nan])

    def run(scale):
        kernel = mc.SAMC(edges=edges, by=first, walkers=8)
        return mc.sample(
            5, lambda x, s: normal(x / s), jnp.zeros(2), kernel, args=(scale,), chains=16, thin=10
        )

    results = jax.jit(jax.vmap(run))(scales)
    assert results.valid.tolist() == [True, True, False]
    assert np.isnan(results.estimates["log_bin_mass"][2]).all()
    assert {problem.member for problem in results.problems} == {(2,)}
    for i, scale in enumerate(scales[:2]):
        exact = -np.diff(stats.norm.sf([-np.inf, *edges, np.inf], scale=scale))
        assert_masses(jax.tree.map(lambda x, i=i: np.asarray(x[i]), results), exact)


@pytest.mark.slow
def test_a_run_goes_on_from_its_weights_and_walkers():
    edges, kernel = np.array([-2.0, -1, 0, 1, 2]), mc.RandomWalk(1.5)
    theta = np.log(skewed_masses(edges))
    kernel = mc.Multicanonical(kernel, edges=edges, by=first, log_constants=theta, frozen=True)
    result = mc.sample(6, skewed, mc.Members(skewed_draws(5)), kernel, chains=16, thin=5)
    assert result.draws.shape == (80, 1000, 2)
    assert_allclose(result.state.learning.log_constants, np.tile(theta, (16, 1)), rtol=1e-6)
    assert_masses(result, special.softmax(theta))
    assert_skewed(result)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kernel",
    [
        mc.SAMC(edges=flat_tail.EDGES, by=flat_tail.total, t0=5),
        mc.WangLandau(edges=flat_tail.EDGES, by=flat_tail.total, schedule="halving", walkers=1),
        mc.Multicanonical(edges=flat_tail.EDGES, by=flat_tail.total, stage_length=10**6),
    ],
    ids=["a small t0", "halving cut short", "one stage"],
)
def test_weights_that_have_not_converged_are_reported(kernel):
    assert "weights_not_converged" in causes(quietly(7, normal, jnp.zeros(10), kernel))
