"""Separate modes: the scouts, `ModeJumps`, and what the default does with them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmc as mc
from benchmarks.hard_geometry import FUNNELS, MIXTURES, SCATTERED, mixture, sample, two_normals
from jaxmc.core.position import as_arrays
from jaxmc.core.random import seed_words
from jaxmc.kernels import jumps
from jaxmc.testing import check_invariance
from jaxmc.tuning.starts import find_starts
from tests.helpers import assert_mean, causes, normal, quietly, skewed, skewed_draws
from tests.jump_cases import MODES

slow = pytest.mark.slow
SHIFTED = MIXTURES["scattered_mixture"]


@functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
def sighting(seed, target, position):
    view = target.unconstrained(position, gradient=True)
    given = jnp.stack([view.space.unconstrain(position)] * 4)
    return find_starts(seed, view, given, exact=False, scout=True).sighting


def rivals(model, seeds):
    target = mc.Target(model.logdensity, (model.data,), model.constraints)
    return [bool(sighting(seed_words(s), target, as_arrays(model.start)).has_rival) for s in seeds]


def assert_weight(result, case):
    assert_mean(result, case.level, lambda x: case.scalar(x) < case.quantile)


def test_the_default_weighs_modes_and_says_so():
    result = mc.sample(0, mixture, SHIFTED.model.start, args=(SHIFTED.model.data,))
    assert_weight(result, SHIFTED)
    np.testing.assert_allclose(result.estimates["fitted_mode_weights"], [0.7, 0.3], atol=0.01)
    is_second = SHIFTED.scalar(result.draws) < 0.5
    assert (result.info.extras["mode"] == is_second).all()
    assert not result.problems and "2 separate modes" in str(result.summary())

    # The same programs serve a target whose nearest mode has no mass to speak of.
    case = two_normals(np.zeros(10), (8, 1), weight=1 - 1e-6)
    result = sample(case.model, 0)
    assert type(result.kernel) is mc.NUTS and not result.problems and not result.notes
    assert_mean(result, 8)


@slow
def test_scouts_find_a_mode_at_any_place_and_distance():
    rng = np.random.default_rng(1)
    for seed in range(30):
        means = rng.normal(0, 20, 10) + rng.normal(0, 10 ** rng.uniform(0.3, 2), (2, 10))
        width, weight = 10 ** rng.uniform(-0.5, 0), rng.uniform(0.05, 0.95)
        assert rivals(two_normals(np.zeros(10), means, (width, width), weight).model, [seed])[0]
    assert not any(rivals(two_normals(np.zeros(10), (2, 2.5)).model, range(10)))


@slow
@pytest.mark.parametrize("name", FUNNELS)
def test_a_neck_is_no_mode(name):
    assert not any(rivals(FUNNELS[name].model, range(20)))


def test_a_jump_without_its_hastings_term_is_caught(monkeypatch):
    monkeypatch.setattr(jumps, "_log_hastings", lambda terms, proposed: 0)
    kernel = mc.ModeJumps(mc.RandomWalk(0.1), modes=MODES)
    with pytest.raises(AssertionError, match="does not leave the target invariant"):
        check_invariance(0, kernel, skewed, skewed_draws(4096), steps=4)


def test_findings_name_modes_that_the_chains_seldom_enter():
    kernel, fitted = mc.ModeJumps(modes=MODES), np.array([0.6, 0.4])

    def found(weights, entries):
        estimates = {
            "mode_weights": weights,
            "fitted_mode_weights": fitted,
            "mode_entries": entries,
        }
        return [problem.cause for problem in kernel.findings(estimates)]

    assert found(np.array([1.0, 0.0]), np.array([0, 0])) == ["modes"]
    assert found(fitted, np.array([300, 300])) == []


def test_a_kernel_without_a_metric_is_refused():
    with pytest.raises(ValueError, match="kernel must have a step size"):
        mc.ModeJumps(mc.BitFlip())


@slow
def test_the_kernel_can_be_passed_back_and_a_named_one_is_kept():
    first = sample(SHIFTED.model, 0)
    again = sample(SHIFTED.model._replace(start=SCATTERED[0]), 1, kernel=first.kernel, warmup=0)
    assert_weight(again, SHIFTED)
    assert type(sample(SHIFTED.model, 0, kernel=mc.NUTS()).kernel) is mc.NUTS
    with pytest.raises(ValueError, match="3 dimensions"):
        mc.sample(0, normal, np.zeros(3), first.kernel, warmup=0)


@slow
def test_a_traced_default_reports_modes_and_named_jumps_weigh_them():
    cases = [SHIFTED, two_normals(np.zeros(10), (2, 2.5))]
    data = jax.tree.map(lambda *x: np.stack(x), *(case.model.data for case in cases))

    def run(kernel):
        return jax.vmap(lambda parts: mc.sample(0, mixture, np.zeros(10), kernel, args=(parts,)))(
            data
        )

    problems = run(None).problems
    assert (problems[0].cause, {problem.member for problem in problems}) == ("modes", {(0,)})
    result = run(mc.ModeJumps())
    assert not result.problems and result.notes
    assert_weight(jax.tree.map(lambda x: x[0], result), SHIFTED)
    np.testing.assert_allclose(result.estimates["mode_weights"][1, 0], 1)


def thin_modes(x, means, root):
    return jax.nn.logsumexp(jnp.log(np.array([0.3, 0.7])) - (((x - means) @ root) ** 2).sum(1) / 2)


@slow
def test_long_thin_modes_are_found_late_in_warmup():
    axes = np.linalg.qr(np.random.default_rng(0).normal(size=(10, 10)))[0]
    args = (2 * SCATTERED, axes * np.logspace(-1, 1, 10))
    for seed in range(3):
        result = mc.sample(seed, thin_modes, np.zeros(10), args=args)
        assert_mean(result, np.array([0.3, 0.7]) @ args[0])
    assert "modes" in causes(
        jax.jit(lambda s: mc.sample(s, thin_modes, np.zeros(10), args=args))(0)
    )


@slow
def test_label_switching_under_constraints(x64):
    y = np.random.default_rng(0).normal(np.repeat([2.0, 7, 13], 40))

    def logdensity(p):
        fits = jax.scipy.stats.norm.logpdf(y[:, None], p["mu"], p["sigma"])
        return jax.nn.logsumexp(fits, 1).sum() + normal(p["mu"] / 10) - p["sigma"].sum()

    start, positive = {"mu": np.zeros(3), "sigma": np.ones(3)}, mc.constraints.positive
    result = mc.sample(0, logdensity, start, constraints={"sigma": positive})
    assert "6 separate modes" in result.notes[0]
    assert_mean(result, 1 / 3, lambda p: jnp.argmax(p["mu"]) == jnp.arange(3))


@slow
def test_jumps_carry_skewed_modes_in_many_dimensions():
    def logdensity(x):
        y = x - jnp.array([[0.0], [4.0]])
        return jax.nn.logsumexp(jnp.log(np.array([0.25, 0.75])) + (8 * y - jnp.exp(y)).sum(1))

    result = quietly(0, logdensity, np.zeros(150))
    assert_mean(result, 0.75, lambda x: x.mean() > 4)
    assert result.estimates["mode_entries"].min() > 50


def test_an_inner_kernels_own_step_is_used():
    class Still(mc.RandomWalk):
        def step(self, key, target, state):
            return state, mc.Info(extras={"own": 1})

    kernel, target = mc.ModeJumps(Still()), lambda x: -(x**2)
    assert (
        "own" in jax.eval_shape(lambda: kernel.step(0, target, kernel.init(target, 0.0)))[1].extras
    )
