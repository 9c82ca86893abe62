"""Populations through `sample` and the bare interface: answers, starts and errors."""

import pathlib
import runpy

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmc as mc
from jaxmc.kernels.population.span import affine_rank
from tests.helpers import (
    LIMIT,
    assert_independent_mean,
    assert_mean,
    assert_skewed,
    causes,
    normal,
    quietly,
    run_bare,
    skewed,
)
from tests.population_cases import log_shifted, shifted

slow = pytest.mark.slow
ANCHORED = [mc.Stretch, mc.Snooker, mc.ConjugateGradientMC]
ALL = [*ANCHORED, mc.EvolutionaryMC]
START = {"far": 0, "rate": 1.0, "weights": np.full(3, 1 / 3), "empty": np.zeros(0)}
CONSTRAINTS = {"rate": mc.constraints.positive, "weights": mc.constraints.simplex}
COUNTS = np.array([1.0, 2.0, 5.0])


def by_default(quick, kinds):
    return [kind if kind in quick else pytest.param(kind, marks=slow) for kind in kinds]


def constrained(p, shape):
    gamma = (shape - 1) * jnp.log(p["rate"]) - p["rate"]
    return gamma + (COUNTS - 1) @ jnp.log(p["weights"]) - ((p["far"] - 300) / 0.01) ** 2 / 2


def moments(p):
    return jnp.array([p["rate"], p["rate"] ** 2, *p["weights"], ((p["far"] - 300) / 0.01) ** 2])


def exact_moments(shape):
    return np.array([shape, shape * (shape + 1), *COUNTS / COUNTS.sum(), 1])


@pytest.mark.parametrize("kind", by_default([mc.Snooker], ALL))
def test_defaults_are_right_on_a_constrained_pytree_far_from_its_start(kind):
    result = mc.sample(
        0, constrained, START, kind(), args=(3.0,), constraints=CONSTRAINTS, draws=4000
    )
    assert not result.problems
    assert result.draws["weights"].shape == (4 if kind is mc.EvolutionaryMC else 4 * 40, 4000, 3)
    assert_mean(result, exact_moments(3), moments)


@slow
@pytest.mark.parametrize("kind", ALL)
def test_under_jit_and_vmap_a_bad_data_set_spoils_only_itself(kind):
    def fit(shape):
        options = {"args": (shape,), "constraints": CONSTRAINTS, "chains": 2, "draws": 3000}
        return mc.sample(0, constrained, START, kind(), **options)

    result = jax.jit(jax.vmap(fit))(np.array([3, np.nan, 6], "f"))
    assert list(result.valid) == [True, False, True]
    misses = (result.mean(moments)[::2] - [exact_moments(3), exact_moments(6)]) / result.mcse(
        moments
    )[::2]
    assert np.abs(misses).max() < LIMIT


@slow
@pytest.mark.parametrize("kind", ALL)
def test_scales_twelve_decades_apart(kind):
    scale = np.array([1e-6, 1e6], "f")
    result = mc.sample(0, lambda x: normal(x / scale), np.zeros(2), kind(), draws=3000)
    assert_mean(result, 1, lambda x: (x / scale) ** 2)


@slow
@pytest.mark.parametrize("kind", [mc.Stretch, mc.Snooker])
def test_fifty_correlated_dimensions_do_not_collapse(kind):
    def target(x):
        return -((x[0] - 20) ** 2) / 2 - jnp.sum((x[1:] - 0.9 * x[:-1] - 2) ** 2) / (2 * 0.19)

    result = mc.sample(0, target, np.zeros(50), kind(), draws=500, thin=40)
    assert_mean(result, 1, lambda x: (x - 20) ** 2)


@slow
def test_a_density_without_gradients():
    def value(x):
        return -np.sum(((np.asarray(x) - 40) / [0.1, 5]) ** 2, -1).astype("f") / 2

    def target(x):
        shape = jax.ShapeDtypeStruct((), x.dtype)
        return jax.pure_callback(value, shape, x, vmap_method="expand_dims")

    result = mc.sample(0, target, np.zeros(2), mc.Stretch())
    assert_mean(result, [0.01, 25], lambda x: (x - 40) ** 2)


@slow
@pytest.mark.parametrize("kind", ALL)
def test_long_steps_in_one_dimension_do_not_overflow_an_ordinary_density(kind):
    def target(sd):
        return jax.scipy.stats.norm.logpdf(np.array([3.0, 4, 0, 0, 0, 0, 0]), 0, sd).sum()

    result = mc.sample(0, target, 1.0, kind(), constraints=mc.constraints.positive, draws=5000)
    assert not result.problems
    assert_mean(result, 6 / 25, lambda sd: sd**-2)


def two_modes(x):
    return jnp.logaddexp(np.log(0.8) + normal(x - 3), np.log(0.2) + normal(x + 3))


@slow
@pytest.mark.parametrize(
    ("kind", "size"), [(mc.Snooker, 2), (mc.ConjugateGradientMC, 2), (mc.EvolutionaryMC, 10)]
)
def test_separate_modes_get_their_weights(kind, size):
    result = mc.sample(0, two_modes, np.zeros(size), kind(), draws=10_000)
    assert result.mcse(lambda x: x.sum() > 0) < 0.01
    assert_mean(result, 0.8, lambda x: x.sum() > 0)


@slow
def test_members_that_cannot_cross_between_modes_are_reported():
    assert "rhat" in causes(quietly(0, two_modes, np.zeros(10), mc.Stretch()))


@slow
def test_sample_mh_from_one_start():
    result = mc.sample(0, skewed, np.zeros(2), mc.SampleMH(shifted, log_shifted, members=8))
    assert result.draws.shape == (32, 1000, 2)
    assert_skewed(result)


@slow
def test_settings_are_kept_or_filled_in_and_a_run_can_go_on():
    first = mc.sample(0, skewed, np.zeros(2), mc.Snooker(mc.RandomWalk(), members=2, scale=3.0))
    assert first.kernel.scale == 3.0 and first.kernel.kernel.step_size > 0
    second = mc.sample(
        1, skewed, mc.PerChain(first.state.start), first.kernel, warmup=0, draws=5000
    )
    assert_skewed(second)
    tuned = mc.sample(0, skewed, np.zeros(2), mc.Stretch()).kernel
    assert tuned.kernel is None and tuned.members == 36 and 3 < tuned.scale <= 5


@slow
@pytest.mark.parametrize("warmup", [0, 1, 19])
def test_the_members_span_the_space_after_any_warm_up(warmup):
    result = quietly(0, normal, np.zeros(40), mc.Stretch(), warmup=warmup, draws=1, chains=1)
    assert affine_rank(result.draws[:, 0]) == 40


@slow
def test_the_dtype_of_the_start_is_kept(x64):
    for kind in ALL:
        for dtype in (np.float32, np.float64):
            result = quietly(0, normal, dtype(0.5), kind(), warmup=19, draws=5)
            assert result.draws.dtype == dtype


@pytest.mark.slow
def test_variable_selection_agrees_with_enumeration(capsys):
    found = runpy.run_path(
        str(pathlib.Path(__file__).parents[1] / "examples/variable_selection.py")
    )
    result = found["result"]
    assert not result.problems and "exact" in capsys.readouterr().out
    assert_mean(result, found["inclusion"])
    miss = result.estimates["log_evidence"] - found["log_evidence"]
    assert abs(miss) < LIMIT * result.estimates["log_evidence_mcse"]


# ---- Starts


def test_one_position_is_spread_inside_a_corner_and_to_each_scale():
    def target(x):
        return jnp.where((x[:2] * np.array([1, -1]) >= 0).all(), -((x[2] / 1e-6) ** 2), -jnp.inf)

    state = jax.jit(lambda x: mc.Stretch().init(target, x))(np.zeros(3))
    members = np.asarray(state.members.position)
    assert (state.position == 0).all() and (state.members.log_density > -1).all()
    assert members.shape == (38, 3) and affine_rank(members) == 3


@pytest.mark.parametrize("kind", by_default([mc.Stretch], ALL))
def test_bare_steps_from_one_position_reach_the_target(kind):
    ends = run_bare(kind(members=8), normal, {"x": np.ones((2000, 2))}, 400)[0].position["x"]
    assert_independent_mean(np.column_stack([ends, ends**2 - 1]), 0)


@pytest.mark.parametrize("seed", range(5))
def test_the_rank_ignores_units_and_rounding(seed):
    rng = np.random.default_rng(seed)
    for rank in range(7):
        flat = rng.normal(size=(15, rank)) @ rng.normal(size=(rank, 6)) + 10 * rng.normal(size=6)
        assert affine_rank((flat * 10.0 ** rng.integers(-8, 8, 6)).astype("f")) == rank


ON_A_LINE = np.linspace(0, 1, 8)[:, None] * [0.3, 0.7, -1.1] + [1, 2, 3]


@pytest.mark.parametrize("kind", ANCHORED)
@pytest.mark.parametrize(
    ("members", "start", "message"),
    [
        (3, np.zeros(3), "too few members: 3 cannot span 3 dimensions"),
        (None, mc.Members(np.eye(3)), "too few members"),
        (None, mc.Members(np.ones((8, 3))), "members are identical"),
        (None, mc.Members(ON_A_LINE), "span only 1 of 3 dimensions"),
        (9, mc.Members(ON_A_LINE), "has 9 members, but Members has 8"),
        (None, np.zeros(100_000), "past the limit"),
    ],
)
def test_bad_populations_are_refused(kind, members, start, message):
    with pytest.raises(mc.SamplingError, match=message):
        mc.sample(0, normal, start, kind(members=members))
    with pytest.raises(mc.SamplingError, match=message):
        kind(members=members).init(normal, start)


def test_identical_members_are_found_in_any_chain_and_under_a_trace():
    starts = mc.Members(np.stack([np.random.default_rng(0).normal(size=(8, 3)), np.ones((8, 3))]))
    with pytest.raises(mc.SamplingError, match=r"Chain 1: .* identical"):
        mc.sample(0, normal, mc.PerChain(starts), mc.Stretch())
    densities = jax.jit(jax.vmap(lambda x: mc.Stretch().init(normal, x).log_density))(starts)
    assert list(np.isnan(densities)) == [False, True]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: mc.Snooker(members=1), "members"),
        (lambda: mc.Snooker(members=4.0), "members"),
        (lambda: mc.Snooker(tries=0), "tries"),
        (lambda: mc.Stretch(scale=1.0), "scale"),
        (lambda: mc.Stretch(2.0), "first argument"),
        (lambda: mc.ConjugateGradientMC(ascents=0), "ascents"),
        (lambda: mc.SampleMH(1, None), "propose"),
        (lambda: mc.SampleMH(shifted, None, tries=0), "tries"),
        (lambda: mc.Mutation(0), "bits"),
        (lambda: mc.Mutation(rate=1.0), "rate"),
        (lambda: mc.Mutation(1, rate=0.1), "not both"),
        (lambda: mc.Mutation(4).init(normal, np.zeros(3, bool)), "4 bits of 3"),
        (lambda: mc.Mutation().init(normal, np.array([0, 2])), "from 0 to 1"),
        (lambda: mc.EvolutionaryMC(members=1), "members"),
        (lambda: mc.EvolutionaryMC(members=4, rungs=5), "give one"),
        (lambda: mc.EvolutionaryMC(betas=[0.5, 0.2, 1]), "in order"),
        (lambda: mc.EvolutionaryMC(crossover="one"), "crossover"),
        (lambda: mc.EvolutionaryMC(crossover=0), "crossover"),
        (lambda: mc.EvolutionaryMC(pairs=0), "pairs"),
        (lambda: mc.EvolutionaryMC(selection_temperature=0), "selection_temperature"),
        (lambda: mc.EvolutionaryMC(crossover=3).init(normal, np.zeros(3)), "3 cuts in 3"),
        (lambda: mc.EvolutionaryMC(crossover="snooker").init(normal, np.zeros(3, bool)), "real"),
        (lambda: mc.Compose(mc.Stretch(), mc.MALA()), "cannot be a part of Compose"),
    ],
)
def test_bad_settings_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()
