"""Parallel and simulated tempering against exact answers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from scipy import special

import jaxmc as mc
from examples import label_switching, spin_glass
from jaxmc.core.path import Path
from jaxmc.kernels.tempering import swaps
from jaxmc.testing import check_invariance
from jaxmc.tuning import spacing
from tests.cases import CASES
from tests.helpers import LIMIT, ORACLES, assert_mean, causes, normal, quietly, run_bare

PRIOR = mc.Reference(lambda x: norm.logpdf(x, 0, 4).sum(), lambda k: 4 * jax.random.normal(k, (2,)))
WIDTHS = [(1, 1), (1, 1 / 3), (1 / 3, 1), (1, 3), (3, 1)]


def two_modes(x, widths=(1.0, 0.5)):
    high, low = (norm.logpdf(x, mean, w).sum() for mean, w in zip((3, -3), widths, strict=True))
    return jnp.logaddexp(np.log(0.8) + high, np.log(0.2) + low)


def is_high(x):
    return x.mean() > 0


def assert_evidence(result, expected):
    found = result.estimates
    assert abs(found["log_evidence"] - expected) < LIMIT * found["log_evidence_mcse"], found


def by_default(seed, widths, draws):
    kernel, widths = mc.ParallelTempering(), np.array(widths, "f")
    return mc.sample(seed, two_modes, -np.ones(10), kernel, args=(widths,), draws=draws)


@pytest.mark.parametrize("widths", WIDTHS[:2])
def test_with_nothing_set_it_weighs_separate_modes(widths):
    result = by_default(0, widths, 1000)
    assert_mean(result, 0.8, is_high)
    assert_mean(result, 9 + 0.8 * widths[0] ** 2 + 0.2 * widths[1] ** 2, jnp.square)
    assert_evidence(result, 0)
    assert result.draws.shape == (4, 1000, 10)
    assert result.estimates["round_trips"] > 1000


@pytest.mark.slow
@pytest.mark.parametrize("widths", WIDTHS)
def test_its_errors_over_ten_seeds(widths):
    results = [by_default(seed, widths, 10_000) for seed in range(10)]
    errors = [[r.mean(is_high) - 0.8, r.estimates["log_evidence"]] for r in results]
    assert (np.sqrt(np.mean(np.square(errors), 0)) < [0.03, 0.1]).all()


@pytest.mark.slow
def test_the_reference_is_not_lost_in_the_neck_of_a_funnel():
    def funnel(x):
        return -(x[0] ** 2) / 18 - 4.5 * x[0] - jnp.sum(x[1:] ** 2) * jnp.exp(-x[0]) / 2

    result = quietly(0, funnel, np.zeros(10), mc.ParallelTempering(), draws=3000)
    assert_evidence(result, 5 * np.log(2 * np.pi) + np.log(3))
    assert result.estimates["log_evidence_mcse"] < 0.2


def test_from_the_prior_the_ladder_is_evened_and_each_rung_is_tuned():
    kernel = mc.ParallelTempering(mc.RandomWalk(), rungs=8, reference=PRIOR)
    result = mc.sample(0, two_modes, np.zeros(2), kernel, draws=8000)
    assert_mean(result, 0.8, is_high)
    assert_evidence(result, 0)
    assert np.ptp(result.estimates["swap_rates"]) < 0.1
    tuned = result.kernel.rung_kernels
    reaches = tuned.step_size * np.linalg.norm(tuned.metric.factor, axis=(1, 2))
    assert reaches[0] > 2 * reaches[-1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "kernel",
    [
        mc.ParallelTempering(mc.RandomWalk()),
        mc.ParallelTempering(mc.MALA(), hottest=0.02, spacing="variance"),
        mc.ParallelTempering(mc.NUTS(), reference=PRIOR, swaps="random"),
        mc.ParallelTempering(mc.Gibbs({0: mc.RandomWalk(), 1: mc.MALA()})),
        mc.ParallelTempering(mc.Compose(mc.HMC(), mc.Slice()), reference=PRIOR),
        mc.SimulatedTempering(),
    ],
)
def test_around_other_kernels(kernel):
    result = quietly(0, two_modes, np.zeros(2), kernel, draws=8000)
    assert_mean(result, 0.8, is_high)
    assert result.mcse(is_high) < 0.03


@pytest.mark.slow
def test_constraints_and_batches_of_data():
    def density(p, shape):
        return (shape - 1) * jnp.log(p["rate"]) - p["rate"] + two_modes(p["x"])

    def fit(shape):
        start, bounds = {"rate": 1.0, "x": np.zeros(2)}, {"rate": mc.constraints.positive}
        kernel = mc.ParallelTempering(mc.MALA())
        return mc.sample(0, density, start, kernel, args=(shape,), constraints=bounds, draws=4000)

    shapes = np.array([0.7, 6.0, np.nan], "f")
    results = jax.vmap(fit)(shapes)
    assert results.valid.tolist() == [True, True, False]
    assert np.isnan(results.estimates["log_evidence"][2])
    for i in range(2):
        result = jax.tree.map(lambda x, i=i: x[i], results)
        assert_mean(result, [shapes[i], 0.8], lambda p: jnp.array([p["rate"], is_high(p["x"])]))
        assert_evidence(result, special.gammaln(shapes[i]))


@pytest.mark.slow
def test_the_ising_sweep_gives_kaufmans_normaliser():
    model, exact = mc.lattice.Ising((8, 8), 0.5), ORACLES["ising_kaufman"]["L8"]
    kernel = mc.ParallelTempering(rungs=12)
    result = mc.sample(0, model, np.ones((8, 8)), kernel, draws=4000, record=model.energy)
    assert_mean(result, exact["energy_per_site"][3])
    assert_evidence(result, exact["log_z"][3])


def test_a_swap_calls_no_density():
    calls = []

    def counted(x):
        calls.append("target")
        return two_modes(x)

    def prior(x):
        calls.append("reference")
        return PRIOR.logdensity(x)

    blocks = mc.Gibbs({0: mc.RandomWalk(1.0), 1: mc.RandomWalk(1.0)})
    for inner, moves in ((mc.MALA(0.5), 1), (blocks, 2)):
        kernel = mc.ParallelTempering(inner, rungs=3, reference=(prior, PRIOR.draw))
        state = jax.eval_shape(lambda kernel=kernel: kernel.init(counted, np.zeros(2)))
        calls.clear()
        jax.eval_shape(lambda s, kernel=kernel: kernel.step(0, counted, s), state)
        assert calls.count("target") == calls.count("reference") == moves + 1  # and the exact draw


def test_the_swap_rate_and_a_short_ladder():
    def run(betas):
        kernel = mc.ParallelTempering(mc.RandomWalk(2.0), betas=betas)
        return quietly(0, normal, np.zeros(2), kernel, warmup=0, draws=40_000)

    result = run([0.5, 1.0])
    chances = np.minimum(np.exp(-0.5 * np.diff(result.info.extras["slopes"])), 1)
    miss = result.estimates["swap_rates"] - ORACLES["tempering_swap"]["gaussian_2d_ratio_2"]
    assert abs(miss) < LIMIT * mc.diagnostics.mcse(chances)
    assert "log_evidence" not in result.estimates
    assert not result.problems
    assert "short_ladder" in causes(run([0.01, 1.0]))


def test_the_rung_at_zero_samples_all_of_the_prior():
    def half(x):
        return jnp.where(x[0] > 0, PRIOR.logdensity(x), -jnp.inf)

    kernel = mc.ParallelTempering(mc.MALA(3.0), betas=[0, 0.5, 1], reference=PRIOR)
    result = quietly(0, half, np.ones(2), kernel, warmup=0, draws=4000)
    outside = np.isinf(result.info.extras["slopes"][..., 0])
    assert abs(outside.mean() - 0.5) < LIMIT * mc.diagnostics.mcse(outside)
    assert_mean(result, [4 * (2 / np.pi) ** 0.5, 0])
    assert_evidence(result, np.log(0.5))


def test_a_users_kernel_that_builds_its_own_points():
    class Plain(mc.Kernel):
        def step(self, key, target, state):
            keys = jax.random.split(key)
            new = state.position + jax.random.normal(keys[0], (2,))
            moves = jnp.log(jax.random.uniform(keys[1])) < target(new) - state.log_density
            new = jnp.where(moves, new, state.position)
            return mc.Point(new, target(new)), mc.Info()

    states = run_bare(mc.ParallelTempering(Plain(), rungs=3), normal, np.zeros((4, 2)), 5)[0]
    assert np.allclose(states.members.terms[1], -(states.members.position**2).sum(-1) / 2)


def test_a_swap_ratio_of_the_wrong_sign_is_caught(monkeypatch):
    monkeypatch.setattr(swaps, "swap_log_ratios", lambda *a: -spacing.swap_log_ratios(*a))
    with pytest.raises(AssertionError, match="does not leave the target invariant"):
        check_invariance(0, *CASES["ParallelTempering by random swaps"], steps=2)


def test_the_jacobian_is_not_tempered():
    target = mc.Target(lambda x: -2 * x, constraints=mc.constraints.positive)
    path, kernel = Path(target), mc.MALA()
    point = path.moved(0.25, kernel.init(path.at(1.0), 3.0))
    assert np.allclose([point.log_density, *point.gradient], [-1.5, -1.5 + 1])


@pytest.mark.parametrize("seed", range(5))
def test_respacing_finds_the_geometric_ladder_of_a_normal(seed):
    betas = np.array([0.01, *np.sort(np.random.default_rng(seed).uniform(0.01, 1, 6)), 1])
    for _ in range(3):
        betas = spacing.respaced(betas, spacing.distances_from_spreads(betas, 1 / betas))
    assert np.allclose(betas, np.geomspace(0.01, 1, 8), rtol=0.02)


def test_the_rejection_rate_of_the_variance_rule_is_its_distance():
    rate = 1 - ORACLES["tempering_swap"]["ladder_c_1"]
    foretold = spacing.distances_from_spreads(np.array([0.0, 1.0]), np.ones(2))
    assert np.allclose(spacing.distances_from_rejections(np.array(rate)), foretold, rtol=0.01)


class TestSimulatedTempering:
    ORACLE = ORACLES["tdw_three_levels"]
    BETAS = 1 / np.array(ORACLE["T"])

    def run(self, constants, **options):
        kernel = mc.SimulatedTempering(
            mc.RandomWalk(2.5), betas=self.BETAS, log_constants=constants
        )
        return quietly(0, lambda x: -((x - 2) ** 2), 2.0, kernel, draws=20_000, **options)

    def assert_shares(self, result, shares):
        visits = result.info.extras["rung"][..., None] == np.arange(3)
        assert (abs(visits.mean((0, 1)) - shares) < LIMIT * mc.diagnostics.mcse(visits)).all()

    def test_rungs_are_visited_as_their_normalisers_over_the_constants(self):
        masses = np.array(self.ORACLE["z"])
        self.assert_shares(self.run(np.zeros(3), warmup=0), masses / masses.sum())
        result = self.run(np.log(masses), warmup=0)
        self.assert_shares(result, 1 / 3)
        assert ((result.log_weights == 0) == (result.info.extras["rung"] == 2)).all()
        assert_mean(result, [2, 0.5], lambda x: jnp.array([x, (x - 2) ** 2]))
        assert not result.problems
        assert "uneven_rungs" in causes(self.run(np.array([8.0, 0, 0]), warmup=0))

    @pytest.mark.slow
    @pytest.mark.parametrize("factor", [-1, 0.5])
    def test_a_wrong_ratio_between_rungs_is_caught(self, mistake, factor):
        right = mc.SimulatedTempering.change_rung

        def wrong(kernel, uniforms, state, log_ratio):
            return right(kernel, uniforms, state, lambda to: factor * log_ratio(to))

        mistake(mc.SimulatedTempering, "change_rung", wrong)
        masses, result = np.array(self.ORACLE["z"]), self.run(np.zeros(3), warmup=0)
        with pytest.raises(AssertionError):
            self.assert_shares(result, masses / masses.sum())
        with pytest.raises(AssertionError, match="MCSEs off"):
            assert_mean(result, 0.5, lambda x: (x - 2) ** 2)

    @pytest.mark.slow
    def test_its_evidence_has_the_error_that_it_reports(self):
        kernel = mc.SimulatedTempering(mc.RandomWalk(2.0), betas=[0, 0.1, 0.4, 1], reference=PRIOR)
        runs = jax.vmap(
            lambda seed: mc.sample(seed, two_modes, np.zeros(2), kernel, warmup=0, draws=4000)
        )(np.arange(100))
        scores = np.asarray(runs.estimates["log_evidence"] / runs.estimates["log_evidence_mcse"])
        assert abs(scores.mean()) < LIMIT / 100**0.5
        assert abs(scores.std() - 1) < LIMIT / 200**0.5

    def test_warmup_learns_the_constants(self):
        learned, exact = self.run(None).kernel.log_constants, np.log(self.ORACLE["z"])
        # The pilot's 4,000 steps leave an error of about 0.02.
        assert np.allclose(learned, exact - exact[-1], atol=LIMIT * 0.02)


@pytest.mark.parametrize("kind", [mc.ParallelTempering, mc.SimulatedTempering])
@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"betas": [1.0, 0.5]}, "betas must be in order"),
        ({"betas": [0.1, 0.1, 1]}, "betas must be in order"),
        ({"betas": [-0.1, 1]}, "betas must be in order"),
        ({"betas": [0.1, np.nan, 1]}, "betas must be in order"),
        ({"betas": [0.1, 0.5]}, "ends at the target"),
        ({"betas": [1, 2, 4]}, "ends at the target"),
        ({"betas": [1.0]}, "betas must list"),
        ({"betas": [0.5, 1], "rungs": 3}, "rungs is 3"),
        ({"betas": [0.5, 1], "reference": PRIOR}, "from the reference"),
        ({"betas": [0, 1]}, "that rung has no law"),
        ({"rungs": 1}, "rungs must be"),
        ({"hottest": 1.0}, "hottest must be"),
        ({"reference": normal}, "reference must be"),
        ({"reference": (normal, lambda key: jnp.zeros(3))}, "reference's draw has the shapes"),
        ({"kernel": normal}, "takes a kernel"),
        ({"kernel": mc.Entrywise(mc.ExactSlice(normal))}, "Entrywise would"),
        ({"kernel": mc.Gibbs({0: mc.Conditional(normal), 1: mc.MALA()})}, "Conditional would"),
    ],
)
def test_bad_settings(kind, settings, words):
    with pytest.raises(ValueError, match=words):
        mc.sample(0, normal, np.zeros(2), kind(**settings), warmup=0)


def test_bad_members():
    ragged = {"a": np.zeros(2), "b": np.zeros(3)}
    for holder in (mc.Members, mc.PerChain):
        with pytest.raises(mc.SamplingError, match=f"Every leaf of {holder.__name__} needs"):
            mc.sample(0, normal, holder(ragged), mc.ParallelTempering())
    with pytest.raises(mc.SamplingError, match="has 3 members, but Members has 2"):
        mc.sample(0, normal, mc.Members(np.zeros((2, 2))), mc.ParallelTempering(rungs=3))
    with pytest.raises(mc.SamplingError, match="NUTS cannot start from Members"):
        mc.sample(0, normal, mc.Members(np.zeros((2, 2))))


@pytest.mark.slow
def test_the_label_switching_example():
    shares, errors = label_switching.main()
    assert (abs(shares - 1 / 6) < LIMIT * errors).all()


@pytest.mark.slow
def test_the_spin_glass_example():
    result, energy, log_z = spin_glass.main((8, 4), 2000)
    assert_mean(result, energy)
    assert_evidence(result, log_z)
