"""Slice samplers, hit-and-run, multiple tries and the coordinate walk, against exact answers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmc as mc
from tests.helpers import (
    ORACLES,
    assert_independent_mean,
    assert_mean,
    assert_skewed,
    causes,
    drift,
    log_drift,
    normal,
    quietly,
    run_bare,
    skewed,
    skewed_draws,
)

TUNED = {
    "Slice": (mc.Slice(), 0.5),
    "Slice along directions": (mc.Slice(along="directions"), 0.5),
    "HitAndRun": (mc.HitAndRun(), 0.44),
    "MultipleTry": (mc.MultipleTry(), 0.44),
    "CoordinateWalk": (mc.CoordinateWalk(), 0.44),
}


def exponential(x):
    return jnp.where(x > 0, -2 * x, -jnp.inf)


@pytest.mark.parametrize("name", TUNED)
@pytest.mark.slow
def test_each_tunes_itself_on_a_badly_scaled_target(name):
    (kernel, goal), scale = TUNED[name], np.array([1e-4, 1e4])
    result = mc.sample(0, lambda x: skewed(x / scale), np.zeros(2), kernel, draws=10_000)
    assert_skewed(result.replace(draws=result.draws / scale))
    assert mc.diagnostics.ess(result.draws).min() > 2500
    assert abs(result.info.acceptance_rate.mean() - goal) < 0.06


@pytest.mark.parametrize(
    "kernel",
    [mc.Slice(), mc.MultipleTry(), mc.EllipticalSlice(0.5)],
    ids=lambda k: type(k).__name__,
)
@pytest.mark.slow
def test_a_boundary_is_respected(kernel):
    starts = np.random.default_rng(0).exponential(0.5, 16_384)
    ends = run_bare(kernel, exponential, starts, 20)[0].position
    assert_independent_mean(np.column_stack([ends, (ends - 0.5) ** 2]), [0.5, 0.25])


def test_the_exact_slice_on_an_exponential():
    oracle, starts = ORACLES["slice_exponential"], np.random.default_rng(0).exponential(0.5, 65_536)
    kernel = mc.ExactSlice(lambda key, log_height, x: -log_height / 2 * jax.random.uniform(key))
    for one in (kernel, mc.Slice(0.3)):  # on one interval, stepping out finds the exact slice
        gaps = run_bare(one, exponential, starts, 1)[0].position - oracle["mean"]
        moments = np.column_stack([gaps, gaps**2, gaps * (starts - 0.5) / oracle["variance"]])
        assert_independent_mean(moments, [0, oracle["variance"], oracle["lag1"]])


def test_a_wrong_exact_slice_invalidates_the_run():
    kernel = mc.ExactSlice(lambda key, log_height, x: -log_height * jax.random.uniform(key))
    with pytest.raises(mc.SamplingError, match="outside the target's support or slice"):
        mc.sample(0, exponential, 1, kernel)


def test_elliptical_slice_on_a_gaussian_process():
    grid = np.linspace(0, 1, 12)
    prior = np.exp(-np.abs(grid[:, None] - grid) / 0.5)
    data, posterior = np.sin(5 * grid), np.linalg.inv(np.linalg.inv(prior) + np.eye(12) / 2)

    def target(f):
        return -(f - 1) @ np.linalg.inv(prior) @ (f - 1) / 2 - jnp.sum((f - data) ** 2) / 4

    result = mc.sample(0, target, np.zeros(12), mc.EllipticalSlice(1.0, prior), draws=10_000)
    mean = 1 + posterior @ (data - 1) / 2
    assert_mean(result, mean)
    assert_mean(result, np.diag(posterior), lambda f: (f - mean) ** 2)


def test_hit_and_run_in_a_ball():
    def chord(x, e):
        root = jnp.sqrt((x @ e) ** 2 + (e @ e) * (1 - x @ x))
        return (-x @ e - root) / (e @ e), (-x @ e + root) / (e @ e)

    def ball(x):
        return jnp.where(x @ x <= 1, 0.0, -jnp.inf)

    result = mc.sample(0, ball, np.zeros(5), mc.HitAndRun(chord=chord), draws=10_000)
    assert_mean(result, 5 / 7, lambda x: x @ x)
    assert result.info.accepted.mean() > 0.999


def test_hit_and_run_rounds_a_thin_polytope():
    sides = np.array([1e3, 1, 1e-2, 1])
    turn = np.linalg.qr(np.random.default_rng(0).normal(size=(4, 4)))[0]
    to_simplex = turn.T / sides[:, None] * 10
    body = mc.Polytope(np.vstack([-to_simplex, to_simplex.sum(0)]), [0, 0, 0, 0, 1])
    start = np.linalg.solve(to_simplex, np.full(4, 0.05))
    with jax.enable_x64():
        result = mc.sample(0, body, start, mc.HitAndRun(chord=body.chord), draws=20_000)
        assert_mean(result, 0.2, lambda x: to_simplex @ x)
        assert_mean(result, 1 / 15, lambda x: (to_simplex @ x) ** 2)


def test_an_unbounded_chord_invalidates_the_run():
    quadrant = mc.Polytope(-np.eye(2), [0, 0])
    kernel = mc.HitAndRun(chord=quadrant.chord)
    with pytest.raises(mc.SamplingError, match="chord that is infinite"):
        mc.sample(0, lambda x: quadrant(x) - x.sum(), np.ones(2), kernel, warmup=0)


def test_one_try_accepts_as_metropolis_hastings_does():
    starts = skewed_draws(65_536)
    kernels = (
        mc.MultipleTryHastings(drift, log_drift, tries=1),
        mc.MetropolisHastings(drift, log_drift),
    )
    one, plain = (run_bare(k, skewed, starts, 1)[1].acceptance_rate for k in kernels)
    assert_independent_mean(one - plain, 0)


def test_slice_on_a_flat_density_ends_and_says_so():
    with pytest.raises(mc.SamplingError, match="improper"):
        mc.sample(0, lambda x: 0.0, np.zeros(2), mc.Slice())
    assert "max_depth" in causes(quietly(0, lambda x: 0.0, 0.0, mc.Slice(), warmup=0, draws=50))


def test_a_shrinkage_that_reaches_its_cap_stays_put_and_is_reported():
    result = quietly(0, lambda x: -jnp.abs(x), 0.0, mc.Slice(1e35), warmup=0, draws=20)
    assert "loop_cap" in causes(result)
    assert np.abs(result.draws).max() < 20


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: mc.Slice(along="axes"), "along"),
        (lambda: mc.Slice(max_steps=10), "power of two"),
        (lambda: mc.Slice(-1.0), "step_size"),
        (lambda: mc.MultipleTry(tries=0), "tries"),
        (lambda: mc.EllipticalSlice(covariance=[[1, 2], [2, 1]]), "positive definite"),
        (lambda: mc.EllipticalSlice(covariance=[[1, 0], [0.5, 1]]), "symmetric"),
        (lambda: mc.EllipticalSlice(covariance=[1, -1]), "positive"),
        (lambda: mc.sample(0, normal, np.zeros(3), mc.EllipticalSlice([0, 0])), "3 dimensions"),
        (lambda: mc.Polytope([[1, 0]], [1, 2]), "shapes"),
        (lambda: mc.HitAndRun(chord=mc.Polytope([[1]], [1])), "polytope.chord"),
        (lambda: mc.sample(0, normal, 0.0, mc.AuxiliaryHastings(drift, None)), "a pair"),
    ],
)
def test_bad_settings_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()
