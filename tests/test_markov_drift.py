"""Drift conditions, exact and simulated."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmc as mc
from jaxmc import markov
from tests.helpers import LIMIT, ORACLES, assert_independent_mean, run_bare

WALK = mc.MetropolisHastings(lambda key, x: x + jax.random.uniform(key, minval=-1, maxval=1))


def exponential(x):
    return jnp.where(x > 0, -x, -jnp.inf)


def walk(key, x):
    return WALK.step(key, exponential, WALK.init(exponential, x))[0].position


def shrink(key, x):
    oracle = ORACLES["gibbs_bivariate_normal"]
    return oracle["coefficient"] * x + oracle["innovation_variance"] ** 0.5 * jax.random.normal(key)


def test_metropolis_on_an_exponential():
    oracle = ORACLES["rw_exponential_drift"]
    points = np.array([0.213, 1e-6, 0.5, 1, 2, 30])  # the offset is largest at the first
    found = markov.estimate_drift(
        0, walk, lambda x: jnp.exp(x / 2), points, points < 1, draws=10**5
    )
    assert found.holds
    assert (abs(found.ratio - oracle["lam"]) < LIMIT * found.mcse)[points >= 1].all()
    assert abs(found.offset - oracle["b"]) < LIMIT * np.hypot(found.mcse[0], found.mcse[-1])
    starts = np.random.default_rng(0).exponential(size=20_000).astype("f")
    assert_independent_mean(
        run_bare(WALK, exponential, starts, 1)[1].accepted, oracle["acceptance"]
    )


def test_gibbs_on_a_bivariate_normal():
    decay, points = 0.9**4, np.linspace(-6, 6, 13)
    found = markov.estimate_drift(1, shrink, lambda x: 1 + x**2, list(points), abs(points) < 2)
    assert found.holds
    assert (abs(found.ratio - decay - 2 * (1 - decay) / (1 + points**2)) < LIMIT * found.mcse).all()
    assert not markov.estimate_drift(1, shrink, lambda x: 1 + x**2, points, points == 0).holds


def test_noise_is_not_taken_for_drift():
    def wander(key, x):
        return {"a": x["a"] + jax.random.rademacher(key, ())}

    found = markov.estimate_drift(2, wander, lambda x: x["a"], {"a": np.array([9])}, [False])
    assert not found.holds


def test_exact_drift():
    P = np.diag(np.full(9, 0.2), 1) + np.diag(np.full(9, 0.8), -1) + np.diag([0.8, *[0] * 8, 0.2])
    V, origin = 2.0 ** np.arange(10), np.arange(10) == 0
    assert markov.drift(P, V, origin)[:3] == (True, pytest.approx(0.8), pytest.approx(0.4))
    assert not markov.drift(P, np.full(10, 3.0), origin).holds


@pytest.mark.parametrize(
    "V, small_set, message",
    [
        (jnp.square, [True, False], "at least 1"),
        (lambda x: jnp.exp(x**4), [True, False], "overflows at point 1"),
        (lambda x: jnp.ones(2), [True, False], "scalar"),
        (jnp.cosh, [True, True], "no drift to check"),
        (jnp.cosh, [0, 1], "booleans"),
    ],
)
def test_bad_input(V, small_set, message):
    with pytest.raises(ValueError, match=message):
        markov.estimate_drift(0, shrink, V, [0.0, 5.0], small_set, draws=10)
