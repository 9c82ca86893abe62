import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import jaxmc as mc
from jaxmc.core.path import Path
from jaxmc.estimate import stages
from jaxmc.estimate.particles import next_beta, systematic
from tests.cases import OTHER_GAMMAS
from tests.helpers import MIX, ORACLES, SHAPES, assert_mean, assert_skewed, normal, skewed
from tests.test_tempering import assert_evidence, is_high, two_modes

LOG_MASS = special.gammaln(SHAPES).sum() + np.log(np.linalg.det(MIX))


def from_a_prior(**options):
    return mc.smc(0, skewed, np.zeros(2), mc.MALA(), reference=OTHER_GAMMAS, chains=16, **options)


def test_from_a_prior_it_finds_a_skewed_target_and_its_mass():
    result = from_a_prior()
    assert result.draws.shape == (16, 1024, 2)
    assert result.estimates["stages"] > 1
    assert_skewed(result)
    assert_evidence(result, LOG_MASS)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxmc.SamplingWarning")
@pytest.mark.parametrize(
    ("owner", "name", "wrong"),
    [
        (stages, "logsumexp", lambda logs, axis: logs.mean(axis) + np.log(logs.shape[axis])),
        (Path, "slope", Path.untempered),
    ],
    ids=["the mean of the log weights", "weights that leave out the reference"],
)
def test_a_wrong_stage_misses_the_mass(mistake, owner, name, wrong):
    mistake(owner, name, wrong)
    result = from_a_prior()
    with pytest.raises(AssertionError, match="log_evidence"):
        assert_evidence(result, LOG_MASS)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxmc.SamplingWarning")
def test_without_resampling_the_draws_lag_behind_the_target(mistake):
    assert_skewed(from_a_prior(steps=1))  # more steps would repair the mistake
    jax.clear_caches()
    mistake(stages, "systematic", lambda uniform, logs: jnp.arange(len(logs)))
    result = from_a_prior(steps=1)
    with pytest.raises(AssertionError, match="MCSEs off"):
        assert_skewed(result)


@pytest.mark.slow
def test_entries_that_a_record_calls_constant_are_not_stuck():
    def record(x):
        return jnp.append(x, 1.0)

    record.fixed = ((2,),)
    assert not from_a_prior(record=record).problems


@pytest.mark.slow
def test_with_nothing_set_it_weighs_separate_modes():
    result = mc.smc(0, two_modes, np.zeros(10), chains=16)
    assert_mean(result, 0.8, is_high)
    assert_evidence(result, 0)


@pytest.mark.slow
def test_on_spins_it_gives_kaufmans_normaliser():
    model, exact = mc.lattice.Ising((8, 8), 0.5), ORACLES["ising_kaufman"]["L8"]
    result = mc.smc(0, model, np.ones((8, 8)), chains=16, record=model.energy)
    assert_mean(result, exact["energy_per_site"][3])
    assert_evidence(result, exact["log_z"][3])


@pytest.mark.slow
def test_batches_of_data():
    def fit(shift):
        options = {"args": (shift,), "reference": OTHER_GAMMAS, "chains": 16}
        return mc.smc(0, lambda x, c: skewed(x) + c, np.zeros(2), mc.RandomWalk(), **options)

    results = jax.vmap(fit)(np.array([5.0, np.nan]))
    assert results.valid.tolist() == [True, False]
    assert_evidence(jax.tree.map(lambda x: x[0], results), LOG_MASS + 5)


def test_resampling_gives_each_particle_its_due():
    rng = np.random.default_rng(0)
    logs = np.where(rng.random((50, 300)) < 0.3, -np.inf, 3 * rng.normal(size=(50, 300)))
    parents = jax.jit(jax.vmap(systematic))(rng.random(50), logs)
    children = np.stack([np.bincount(row, minlength=300) for row in np.asarray(parents)])
    assert (abs(children - 300 * special.softmax(logs, 1)) < 1.001).all()
    assert not children[np.isinf(logs)].any()


def test_a_stage_keeps_the_effective_size_at_any_scale():
    slopes, scales = np.random.default_rng(0).normal(size=1000), np.array([0.1, 10, 1e12])
    betas = np.asarray(
        jax.jit(jax.vmap(lambda c: next_beta(jnp.zeros(()), c * slopes, 0.7)))(scales)
    )
    sizes = 1 / (special.softmax(np.outer(betas * scales, slopes), 1) ** 2).sum(1)
    assert betas[0] == 1
    assert np.allclose(sizes[1:], 700, rtol=0.01)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"particles": 2}, "particles must be"),
        ({"ess_share": 1.0}, "ess_share must be"),
        ({"kernel": mc.MetropolisHastings(lambda key, x: x)}, "Pass reference="),
        ({"kernel": mc.Conditional(lambda key, x: x)}, "Conditional would"),
        ({"particles": 2**30, "chains": 64}, "GiB"),
    ],
)
def test_bad_input(options, words):
    with pytest.raises(ValueError, match=words):
        mc.smc(0, normal, np.zeros(2), **options)
