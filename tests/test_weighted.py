"""Dynamic weighting against exact sums over paths, and the estimator that tames its weights."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import jaxmc as mc
from examples import dynamic_weighting as example
from jaxmc.diagnostics.truncation import stratified_truncation
from jaxmc.diagnostics.weighted import Weighting
from jaxmc.kernels.weighted import tempered
from jaxmc.kernels.weighted.base import Decision
from jaxmc.kernels.weighted.dynamic import DynamicWeighting
from jaxmc.kernels.weighted.tempered import TemperedDynamicWeighting, WeightedAtRung
from tests.helpers import (
    ORACLES,
    SKEWED_MEAN,
    assert_independent_mean,
    assert_mean,
    causes,
    quietly,
    run_bare,
    skewed,
    skewed_draws,
)

TARGET, PROPOSAL = (np.array(ORACLES["three_state"][name]) for name in ("target", "proposal"))
RUNGS = ORACLES["tdw_three_levels"]
BETAS = 1 / np.array(RUNGS["T"])
RUNG_PROPOSAL = np.array([[3, 3, 0], [2, 2, 2], [0, 3, 3]]) / 6
# Each state's proposals: where to, with what chance, and their Hastings ratio.
CHAIN = [
    (x, y, PROPOSAL[x, y], TARGET[y] * PROPOSAL[y, x] / (TARGET[x] * PROPOSAL[x, y]))
    for x, y in np.argwhere(PROPOSAL)
]
WALK = [
    (x, y, 0.5, TARGET[y] / TARGET[x] if 0 <= y < 3 else 0.0)
    for x in range(3)
    for y in (x - 1, x + 1)
]


def bell(x):
    return -((x - 2) ** 2)


def weighted_masses(kernel, proposals, moves):
    """`E[w 1{x = i}]` from a start in equilibrium, summed over every path."""
    origin, end, chance, ratio = map(np.array, zip(*proposals, strict=True))
    states, masses, log_w = np.arange(3), TARGET, np.zeros(3, np.float32)
    for _ in range(moves):
        path, move = np.nonzero(states[:, None] == origin)
        with np.errstate(divide="ignore"):  # one padded size compiles once
            inputs = np.resize(log_w[path], 4096), np.resize(np.log(ratio[move]), 4096)
        # Numbers below and above every uniform show both outcomes.
        taken, refused = (
            Decision(*(np.resize(x, len(path)) for x in decide(kernel, u, *inputs)))
            for u in (-1.0, 2.0)
        )
        assert len(path) <= 4096 and taken.log_weight.dtype == np.float32
        chances = special.expit(np.r_[taken.log_odds, -taken.log_odds].astype(float))
        states = np.r_[np.where(taken.accepted, end[move], origin[move]), origin[move]]
        masses = np.tile(masses[path] * chance[move], 2) * chances
        log_w = np.r_[taken.log_weight, refused.log_weight]
        states, masses, log_w = (x[masses > 0] for x in (states, masses, log_w))
    return np.bincount(states, masses * np.exp(log_w.astype(float)))


@jax.jit
def decide(kernel, *inputs):
    return kernel.decide(*inputs)


@pytest.mark.parametrize("proposals", [CHAIN, WALK], ids=["chain", "walk off the ends"])
@pytest.mark.parametrize(("theta", "factor"), [(1.0, 2), (0.3, 2), (0.0, 1)])
def test_r_type_moves_multiply_every_mass_by_one_factor(proposals, theta, factor):
    for moves in (1, 4):
        masses = weighted_masses(DynamicWeighting(theta=theta), proposals, moves)
        np.testing.assert_allclose(masses, factor**moves * TARGET, rtol=1e-5)


def test_q_type_moves_have_their_known_bias():
    masses = weighted_masses(DynamicWeighting(rule="Q"), CHAIN, 4)
    np.testing.assert_allclose(masses / masses.sum(), [0.518, 0.395, 0.087], atol=6e-4)


class KeepsWeightAtTheEdge(DynamicWeighting):
    def decide(self, uniform, log_weight, log_ratio):
        right = super().decide(uniform, log_weight, log_ratio)
        return right._replace(log_weight=jnp.where(log_ratio > -np.inf, right[2], log_weight))


class KeepsWeightOnRefusal(DynamicWeighting):
    def outcomes(self, log_weight, log_r, log_theta):
        return *super().outcomes(log_weight, log_r, log_theta)[:2], log_weight


@pytest.mark.parametrize(
    "kernel", [KeepsWeightAtTheEdge(), KeepsWeightOnRefusal(), DynamicWeighting(cap=2.0)]
)
def test_the_enumeration_catches_wrong_weights_and_a_cap(kernel):
    masses = weighted_masses(kernel, WALK, 4)
    assert np.abs(masses / masses.sum() - TARGET).max() > 0.01


def test_weights_far_beyond_float32_stay_finite():
    decision = decide(DynamicWeighting(), 0.5, 5000.0, -4000.0)
    assert decision.accepted and decision.log_weight == 1000


def assert_correctly_weighted(log_w, values, expected):
    """The weights' own mean is tested too, as the first entry."""
    columns = np.column_stack([np.ones(len(log_w)), values])
    assert_independent_mean(np.exp(np.asarray(log_w, float))[:, None] * columns, expected)


def three_states(x):
    return jnp.log(TARGET)[x]


THREE_STATE_MOVE = mc.MetropolisHastings(
    lambda key, x: jnp.sum(jax.random.uniform(key) > jnp.array(PROPOSAL.cumsum(1))[x, :2]),
    lambda to, frm: jnp.log(PROPOSAL)[frm, to],
)


def test_steps_on_the_three_state_chain_are_correctly_weighted():
    starts = np.repeat(np.arange(3), (TARGET * 100_000).astype(int))
    end = run_bare(DynamicWeighting(THREE_STATE_MOVE), three_states, starts, 2)[0]
    assert_correctly_weighted(end.log_weight, np.eye(3)[end.position], [4, *(4 * TARGET)])


@pytest.mark.slow
@pytest.mark.parametrize("between", [None, mc.MALA(0.8), mc.Gibbs({0: mc.Slice(), 1: mc.HMC()})])
def test_steps_on_a_skewed_target_are_correctly_weighted(between):
    kernel = DynamicWeighting(mc.RandomWalk(0.2), between)
    end = run_bare(kernel, skewed, skewed_draws(100_000), 2)[0]
    assert_correctly_weighted(end.log_weight, end.position, [4, *(4 * SKEWED_MEAN)])


def check_rung_moves(**options):
    """Two rung moves from the exact joint law, whose constants are far from the normalisers."""
    constants = np.array([0.5, 1.0, 0.0])
    joint = (TARGET ** BETAS[:, None] / np.exp(constants)[:, None]).ravel()
    joint /= joint.sum()
    rungs, states = np.divmod(np.random.default_rng(0).choice(9, 200_000, p=joint), 3)
    kernel = TemperedDynamicWeighting(
        THREE_STATE_MOVE, betas=BETAS, log_constants=constants, **options
    )
    end = run_bare(kernel, three_states, mc.AtRung(states, rungs), 3)[0]
    cells = np.eye(9)[3 * end.rung + end.position]
    assert_correctly_weighted(end.log_w, cells, 4 * np.r_[1, joint])


def test_rung_moves_are_correctly_weighted():
    check_rung_moves()


@pytest.mark.slow
def test_rung_moves_need_the_ratio_of_their_proposals(monkeypatch):
    check_rung_moves(rung_proposal=RUNG_PROPOSAL)
    right = tempered.propose_rung
    monkeypatch.setattr(tempered, "propose_rung", lambda *args: (right(*args)[0], 0.0))
    with pytest.raises(AssertionError):
        check_rung_moves(rung_proposal=RUNG_PROPOSAL)


def test_warm_up_learns_the_rung_constants_and_a_run_can_go_on():
    kernel = TemperedDynamicWeighting(mc.RandomWalk(), betas=BETAS, rung_proposal=RUNG_PROPOSAL)
    result = quietly(0, bell, 0.0, kernel, draws=50_000)
    exact = np.log(RUNGS["z"]) - np.log(RUNGS["z"][-1])
    # The pilot's 4,000 draws are worth about 1,000, of weights that vary by about their mean.
    np.testing.assert_allclose(result.kernel.log_constants, exact, atol=4.5 * 1000**-0.5)
    assert "degenerate_weights" not in causes(result)
    for rung, variance in enumerate(RUNGS["variance"]):
        extras = result.info.extras
        there = np.where(extras["rung"] == rung, extras["log_weight"], -np.inf)
        assert_mean(
            result.replace(log_weights=there), [2, variance], lambda x: jnp.r_[x, (x - 2) ** 2]
        )
    np.testing.assert_array_equal(there, result.log_weights)

    state = result.kernel.init(bell, WeightedAtRung(1.0, 1, 7.0))
    assert (state.start.rung, state.start.log_w, state.log_weight) == (1, 7, -np.inf)


def test_degenerate_weights_q_type_moves_and_a_binding_cap_are_reported():
    walk = DynamicWeighting(mc.RandomWalk(0.2), None, cap=1e3)
    with pytest.warns(mc.SamplingWarning, match="weights have degenerated"):
        result = mc.sample(0, bell, 0.0, walk.replace(cap=np.inf), warmup=0, draws=5000)
    assert result.estimates["capped_share"] == 0
    result = quietly(0, bell, 0.0, walk, warmup=0, draws=5000)
    before = np.pad(result.log_weights, ((0, 0), (1, 0)))[:, :-1]
    assert result.estimates["capped_share"] == np.mean(before >= np.log(np.float32(1e3))) > 0
    assert "approximate" in causes(result.replace(kernel=walk.replace(rule="Q")))


@pytest.mark.slow
def test_the_defaults_estimate_a_mean_also_under_jit():
    result = mc.sample(0, bell, 0.0, DynamicWeighting(), draws=20_000)
    assert_mean(result, 2)
    assert result.kernel.kernel.step_size is not None
    for kernel in (DynamicWeighting(), TemperedDynamicWeighting(mc.RandomWalk(), betas=BETAS)):

        def run(centre, kernel=kernel):
            result = mc.sample(0, lambda x: bell(x - centre), 0.0, kernel, draws=20_000)
            return result.mean(), result.mcse()

        means, errors = jax.jit(jax.vmap(run))(jnp.array([0.0, 5.0]))
        assert (abs(means - np.array([2, 7])) < 4.5 * errors).all()


@pytest.mark.slow
def test_the_default_ladder_weighs_two_modes():
    def mixture(x):
        near, far = (-jnp.sum((x - centre) ** 2) / 2 for centre in (3, -3))
        return jnp.logaddexp(np.log(0.8) + near, np.log(0.2) + far)

    result = quietly(0, mixture, np.zeros(10), TemperedDynamicWeighting(), draws=10_000)
    assert_mean(result, 0.8, lambda x: x[0] > 0)
    assert result.mcse(lambda x: x[0] > 0) < 0.03


def by_the_book(values, log_weights, strata, trim):
    """For values without ties, whose number the strata divide."""
    truncated = log_weights.copy()
    for group in np.split(np.argsort(values), strata):
        cap = np.quantile(log_weights[group], 1 - trim, method="inverted_cdf")
        truncated[group] = np.minimum(log_weights[group], cap)
    return truncated


def test_truncation_caps_each_stratum_at_its_own_percentile():
    rng, traced = np.random.default_rng(0), jax.jit(stratified_truncation, static_argnums=2)
    for _, trim in itertools.product(range(5), (0.0, 0.012, 0.25)):
        values, logs = rng.normal(size=(2, 1200)).astype("f"), rng.exponential(size=1200)
        logs = (logs + 3 * values[0]).astype("f")
        counted = rng.permutation(1200) < 1000
        logs[~counted] = -np.inf
        expected = np.full(values.shape, -np.inf)
        for row, into in zip(values, expected, strict=True):
            into[counted] = by_the_book(row[counted], logs[counted], 10, trim)
        for function in (stratified_truncation, traced):
            np.testing.assert_array_equal(function(values, logs, 10, trim), expected)
        assert trim > 0 or (expected == logs).all()


@pytest.mark.parametrize("rare", [0, 1])
def test_truncation_keeps_ties_together_and_a_rare_value_apart(rare):
    values = np.where(np.arange(1000) < 5, rare, 1 - rare)
    logs = np.where(values == rare, 8.0, 0.0)  # one cap for all would lower these to 0
    np.testing.assert_array_equal(stratified_truncation(values, logs), logs)
    np.testing.assert_array_equal(stratified_truncation(values, 0 * logs), 0 * logs)
    logs[-9:] = 50
    assert stratified_truncation(values, logs)[5:].max() == 0


def test_the_error_of_a_truncated_mean_counts_the_noise_in_its_caps():
    rng, means, errors = np.random.default_rng(0), [], []
    for _ in range(200):
        values = (rng.random((4, 1000)) < 0.3).astype(float)
        weighting = Weighting(2 * rng.exponential(size=values.shape), 1, stratified_truncation)
        means.append(weighting.mean(values))
        errors.append(weighting.errors(values)[0])
    # With the caps taken as fixed, the errors are under half of the spread.
    assert abs(np.log(np.mean(errors) / np.std(means))) < 4.5 / 400**0.5


@pytest.mark.slow
def test_the_ising_example_changes_sign_and_finds_the_magnetisation(capsys):
    runs = example.main(["--side", "16", "--configurations", "2000"])
    assert "0.9113" in capsys.readouterr().out
    assert all(run.sign_changes > 3 and len(run.log_weights) == 2000 for run in runs)
    # At this size a lattice differs from the infinite one by under 0.001.
    assert_independent_mean([run.mean_size() for run in runs], example.SPONTANEOUS)


@pytest.mark.slow
def test_the_published_ladder_at_its_smallest_size(tmp_path):
    runs = example.main(["--plot", str(tmp_path / "signs.png")])
    assert abs(np.mean([run.mean_size() for run in runs]) - 0.9113) < 0.01
    assert min(run.sign_changes for run in runs) > 10 and (tmp_path / "signs.png").exists()

    model, exact = mc.lattice.Ising((32, 32), 0.5), ORACLES["ising_tdw_ladder_log_z"]["L32"]
    kernel = TemperedDynamicWeighting(betas=np.linspace(0.8, 1, 6))
    start, options = np.ones((32, 32), np.int8), {"draws": 1, "record": model.magnetization}
    learned = [quietly(i, model, start, kernel, **options).kernel.log_constants for i in range(12)]
    assert_independent_mean(learned, np.array(exact) - exact[-1])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: DynamicWeighting(mc.NUTS()), "takes its proposals"),
        (lambda: DynamicWeighting(between=3), "between"),
        (lambda: DynamicWeighting(rule="S"), "rule"),
        (lambda: DynamicWeighting(growth=1), "growth"),
        (lambda: DynamicWeighting(theta=-1), "theta"),
        (lambda: DynamicWeighting(theta=None), "theta"),
        (lambda: DynamicWeighting(cap=0), "cap"),
        (lambda: DynamicWeighting(strata=0), "strata"),
        (lambda: TemperedDynamicWeighting(trim=1), "trim"),
        (lambda: TemperedDynamicWeighting(betas=[1, 0.5]), "in order"),
        (lambda: TemperedDynamicWeighting(rung_proposal=RUNG_PROPOSAL), "needs betas or rungs"),
        (lambda: TemperedDynamicWeighting(rungs=3, rung_proposal=np.ones((3, 3))), "sum to 1"),
        (lambda: TemperedDynamicWeighting(rungs=2, rung_proposal=[[0, 1], [0, 1]]), "undo"),
        (lambda: mc.sample(0, bell, 0.0, mc.Compose(DynamicWeighting()), warmup=0), "reset"),
        (lambda: mc.anneal(0, bell, 0.0, DynamicWeighting()), "weights of its own"),
        (
            lambda: mc.sample(0, bell, 0.0, mc.ParallelTempering(DynamicWeighting())),
            "weights of its own",
        ),
        (lambda: stratified_truncation(np.ones(3), np.ones(4)), "shapes"),
    ],
)
def test_bad_input_is_refused(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
