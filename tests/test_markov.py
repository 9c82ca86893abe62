"""Exact matrices and their analysis, against closed forms."""

import fractions
import itertools
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import jaxmc as mc
from jaxmc import markov
from tests.helpers import LIMIT, ORACLES

THREE = ORACLES["three_state"]
PI, Q = np.array(THREE["target"]), np.array(THREE["proposal"])
SWAP = [[0, 1], [1, 0]]


def assert_exact(value, expected):
    """To the 13 digits of the oracles."""
    assert_allclose(value, expected, rtol=1e-11, atol=1e-13)


def random_chain(seed, size=None, density=1.0):
    rng = np.random.default_rng(seed)
    size = size or rng.integers(2, 10)
    P = rng.random((size, size)) * (rng.random((size, size)) < density)
    P[np.arange(size), rng.integers(size, size=size)] += 0.1
    return P / P.sum(1, keepdims=True)


def rotation(size, by=1):
    return np.roll(np.eye(size), by, 1)


def birth_death(up, down):
    P = np.diag(up, 1) + np.diag(down, -1)
    return P + np.diag(1 - P.sum(1))


def two_state(a, b):
    return [[1 - a, a], [b, 1 - b]]


@pytest.mark.parametrize("name, rule", [("mh", mc.Metropolis()), ("barker", mc.Barker())])
def test_three_state_chain(name, rule):
    P = markov.metropolis_hastings(7 * PI, Q, rule)
    assert_exact(P, THREE[f"P_{name}"])
    assert_exact(markov.stationary(P), PI)
    assert_exact(markov.spectrum(P), THREE[f"eig_{name}"])
    assert_exact(markov.spectral_gap(P), 1 - THREE[f"eig_{name}"][1])
    assert_exact(markov.asymptotic_variance(P, [1, 2, 3]), THREE[f"asym_var_{name}"])
    assert_exact(markov.asymptotic_variance(P, 1e12 + np.arange(3)), THREE[f"asym_var_{name}"])
    assert markov.is_reversible(P) and markov.is_reversible(P, PI)
    assert not markov.is_reversible(P, PI[::-1])
    assert not jax.config.jax_enable_x64


def test_hastings_family_runs_from_metropolis_to_barker():
    assert_exact(markov.metropolis_hastings(PI, Q, mc.Hastings(1)), THREE["P_mh"])
    assert_exact(markov.metropolis_hastings(PI, Q, mc.Hastings(80.0)), THREE["P_barker"])


@pytest.mark.parametrize(
    "rule, law",
    [
        (lambda log_ratio: mc.Metropolis()(-log_ratio), [0.166, 0.577, 0.257]),
        (lambda log_ratio: mc.Barker()(-log_ratio), [0.166, 0.577, 0.257]),
    ],
)
def test_an_inverted_ratio_has_another_law(rule, law):
    P = markov.metropolis_hastings(PI, Q, rule)
    assert not markov.is_reversible(P, PI)
    assert_allclose(markov.stationary(P), law, atol=5e-4)


def test_a_ratio_with_its_proposal_terms_swapped_has_another_law():
    with np.errstate(invalid="ignore"):
        moves = np.nan_to_num(Q / (1 + PI[:, None] * Q.T / (PI * Q)))
    P = moves + np.diag(1 - moves.sum(1))
    assert not markov.is_reversible(P, PI)
    assert_allclose(markov.stationary(P), [0.305, 0.677, 0.019], atol=5e-4)


def test_the_matrix_is_that_of_the_running_kernel():
    log_pi, log_q = jnp.log(PI), jnp.log(Q)
    kernel = mc.MetropolisHastings(
        lambda key, x: jax.random.categorical(key, log_q[x]),
        lambda to, frm: log_q[frm, to],
        rule=mc.Hastings(2.0),
    )

    def step(key, x):
        return kernel.step(key, log_pi.__getitem__, kernel.init(log_pi.__getitem__, x))[0].position

    repeats, starts = 20_000, np.tile(np.arange(3), 20_000)
    ends = jax.jit(jax.vmap(step))(jax.random.split(jax.random.key(0), len(starts)), starts)
    seen = np.bincount(3 * starts + ends, minlength=9).reshape(3, 3) / repeats
    P = markov.metropolis_hastings(PI, Q, kernel.rule)
    assert (abs(seen - P) <= LIMIT * np.sqrt(P * (1 - P) / repeats)).all()


def test_a_matrix_can_be_built_while_other_code_is_traced():
    P = jax.jit(lambda: markov.metropolis_hastings(PI, Q, mc.Barker()))()
    assert_allclose(P, THREE["P_barker"], rtol=1e-6)


def test_rounding_does_not_hide_a_period():
    weights = np.zeros((7, 7))
    weights[:3, 3:] = np.random.default_rng(0).random((3, 4))
    weights += weights.T
    walk = weights / weights.sum(1, keepdims=True)
    for rule in (mc.Metropolis(), mc.Hastings(1.0)):
        assert markov.period(markov.metropolis_hastings(weights.sum(1), walk, rule)) == 2


def test_states_without_mass_are_left_and_never_entered():
    P = markov.metropolis_hastings([0, 0, 1, 3], birth_death([0.5] * 3, [0.5] * 3))
    assert_exact(markov.stationary(P), [0, 0, 0.25, 0.75])
    assert markov.is_reversible(P) and not markov.is_irreducible(P)


def test_a_move_with_no_way_back_is_rejected():
    assert_exact(markov.metropolis_hastings([1, 2, 3], rotation(3)), np.eye(3))


def test_composition_can_lose_irreducibility():
    oracle = ORACLES["kernel_composition"]
    first, second = oracle["P1"], oracle["P2"]
    for P in (first, second):
        assert markov.is_irreducible(P) and markov.period(P) == 1 and not markov.is_reversible(P)
        assert_exact(markov.stationary(P), oracle["pi"])
    assert_exact(markov.spectral_gap(first), 1 - oracle["slem_P1"])
    assert np.iscomplex(markov.spectrum(first)[1:]).all()
    assert_exact(markov.compose(first, second), oracle["P1P2"])
    assert_exact(markov.compose(second, first), oracle["P2P1"])
    classes = markov.communicating_classes(oracle["P1P2"])
    assert [(list(c.states), c.recurrent) for c in classes] == [([0], True), ([1, 2], True)]
    assert markov.spectral_gap(oracle["P1P2"]) == 0
    assert_exact(markov.spectrum(markov.mixture(first, second)), [1, -0.5, 0])
    assert_exact(
        sorted(markov.spectrum(markov.mixture(first, second)))[::-1], oracle["eig_equal_mixture"]
    )
    assert_exact(markov.spectral_gap(markov.mixture(first, second)), 0.5)


def test_periods_of_products_and_mixtures():
    oracle = ORACLES["aperiodic_pair_periodic_product"]
    product = markov.compose(oracle["A"], oracle["B"])
    assert_exact(product, oracle["AB"])
    assert [markov.period(P) for P in (oracle["A"], oracle["B"], product)] == [1, 1, 2]
    assert markov.spectral_gap(product) == 0
    assert [markov.period(markov.mixture(rotation(n), rotation(n, -1))) for n in (3, 4)] == [1, 2]
    assert markov.period(rotation(97)) == 97


def test_a_gap_in_the_support_splits_a_random_walk():
    walk = sum(rotation(12, by) for by in (-2, -1, 1, 2)) / 4
    for support, closed in (([1, 2, 3, 4], 1), ([1, 2, 7, 8], 2)):
        P = markov.metropolis_hastings(np.isin(np.arange(12), support), walk)
        assert sum(c.recurrent for c in markov.communicating_classes(P)) == closed


def test_gibbs_on_two_bits():
    oracle = ORACLES["gibbs_2x2"]
    joint = np.reshape(oracle["pi"], (2, 2))
    systematic, random = markov.gibbs(joint), markov.gibbs(joint, "random")
    assert_exact(systematic, oracle["P_systematic"])
    assert_exact(markov.spectrum(systematic), oracle["eig_systematic"])
    assert_exact(markov.spectrum(random), oracle["eig_random_scan"])
    assert not markov.is_reversible(systematic)
    assert_exact(markov.gibbs(joint, blocks=[(0, 1)]), np.tile(oracle["pi"], (4, 1)))


def test_gibbs_converges_unless_the_support_is_a_diagonal():
    for support in itertools.product([0, 1], repeat=4):
        if any(support):
            gap = markov.spectral_gap(markov.gibbs(np.reshape(support, (2, 2))))
            assert (gap == 0) == (support in ((1, 0, 0, 1), (0, 1, 1, 0)))


def test_the_symmetric_table_mixes_slowly():
    oracle = ORACLES["gibbs_2x2_symmetric"]
    joint = np.array(two_state(1 - oracle["p"], 1 - oracle["p"])) / 2
    sweep = markov.gibbs(joint, blocks=[1, 0])
    first = sweep[::2].reshape(2, 2, 2).sum(-1)
    assert_exact(first, two_state(oracle["b"], oracle["b"]))
    assert_exact(markov.spectrum(first), [1, oracle["second_eigenvalue"]])
    assert_exact(markov.spectral_gap(sweep), 1 - oracle["rho"] ** 2)
    later = markov.compose(*[first] * 100)[:, 1]
    assert_exact(later, [oracle["intercept"], oracle["intercept"] + oracle["slope"]])
    assert markov.mixing_time(first, 0.01) == oracle["sweeps_to_tv_0p01"]
    other_order = markov.compose(*[markov.gibbs(joint)] * 100)[0, 2:].sum()
    assert other_order == pytest.approx(0.164303, abs=5e-7)


def test_independence_sampler():
    oracle = ORACLES["independence_sampler_4"]
    P = markov.metropolis_hastings(oracle["pi"], oracle["q"])
    assert_exact(P, oracle["P"])
    assert_exact(markov.spectrum(P), oracle["eig"])
    assert_exact(markov.independence_eigenvalues(oracle["pi"], oracle["q"]), oracle["eig"])
    assert_exact(markov.total_variation(P, 5), [0.9, *oracle["worst_tv"]])
    assert_exact(markov.doeblin(P), oracle["doeblin_beta"])
    assert_exact(markov.independence_eigenvalues(oracle["pi"], oracle["pi"]), [1, 0, 0, 0])


@pytest.mark.parametrize("seed", range(8))
def test_independence_closed_form_in_any_order(seed):
    target, proposal = random_chain(seed)[:2]
    P = markov.metropolis_hastings(target, proposal)
    values = markov.independence_eigenvalues(3 * target, proposal)
    vectors = markov.independence_eigenvectors(3 * target, proposal)
    assert_exact(values, markov.spectrum(P))
    assert_exact(P @ vectors, vectors * values)
    assert np.linalg.matrix_rank(vectors) == len(P)
    assert (markov.total_variation(P, 9) <= values[1] ** np.arange(10) + 1e-14).all()


@pytest.mark.parametrize("seed", range(8))
def test_rules_balance_and_metropolis_is_best(seed):
    proposal = random_chain(seed)
    target, values = np.random.default_rng(seed).lognormal(0, 3, (2, len(proposal)))
    variances = []
    for rule in (mc.Metropolis(), mc.Hastings(2.0), mc.Barker()):
        P = markov.metropolis_hastings(target, proposal, rule)
        assert_allclose(markov.stationary(P), target / target.sum(), rtol=1e-12)
        assert markov.is_reversible(P)
        variances.append(markov.asymptotic_variance(P, values))
    assert variances == sorted(variances)


@pytest.mark.parametrize("seed", range(4))
def test_gibbs_scans_are_built_of_always_accepted_moves(seed):
    joint = np.random.default_rng(seed).dirichlet(np.ones(24)).reshape(2, 3, 4)
    a, b, c = parts = [markov.gibbs(joint, blocks=[axis]) for axis in range(3)]
    for part in parts:
        assert_exact(markov.log_ratios(joint, part)[part > 0], 0)
        assert_exact(markov.metropolis_hastings(joint, part), part)
    expected = {
        "systematic": markov.compose(a, b, c),
        "symmetric": markov.compose(a, b, c, c, b, a),
        "random": markov.mixture(a, b, c),
    }
    for scan, P in expected.items():
        assert_exact(markov.gibbs(joint, scan), P)
        assert_exact(markov.stationary(P), joint.ravel())
        assert markov.is_reversible(P) == (scan != "systematic")


def test_fixed_order_flips_are_reducible():
    flips = np.kron(SWAP, np.eye(2)), np.kron(np.eye(2), SWAP)
    sweep = markov.compose(*(markov.metropolis_hastings(np.ones(4), flip) for flip in flips))
    classes = markov.communicating_classes(sweep)
    assert [(list(c.states), c.period) for c in classes] == [([0, 3], 2), ([1, 2], 2)]


@pytest.mark.parametrize("seed", range(4))
def test_uniform_ergodicity_is_inherited(seed):
    first, second = random_chain(seed, 6), random_chain(seed + 10, 6, density=0.2)
    for steps in (1, 2, 3):
        mixed = markov.mixture(first, second, weights=[0.3, 0.7])
        assert markov.doeblin(mixed, steps) >= 0.3**steps * markov.doeblin(first, steps)
        bound = (1 - markov.doeblin(mixed, steps)) ** (np.arange(12) // steps)
        assert (markov.total_variation(mixed, 11) <= bound + 1e-14).all()
    for pair in ((first, second), (second, first)):
        assert markov.doeblin(markov.compose(*pair)) >= markov.doeblin(first) - 1e-15


@pytest.mark.parametrize("seed", range(40))
def test_sparse_chains_against_matrix_powers(seed):
    P = random_chain(seed, density=0.12)
    size = len(P)
    powers = np.array([np.linalg.matrix_power(P, t) for t in range(3 * size)]) > 0
    reaches = powers.any(0)
    classes = markov.communicating_classes(P)
    assert sorted(np.concatenate([c.states for c in classes])) == list(range(size))
    for states, recurrent, period in classes:
        i = states[0]
        assert list(states) == list(np.flatnonzero(reaches[i] & reaches[:, i]))
        assert recurrent == (reaches[i].sum() == len(states))
        assert period == np.gcd.reduce(np.flatnonzero(powers[:, i, i]))
    assert_allclose(np.poly(markov.spectrum(P)), np.poly(P), atol=1e-12)
    closed = [c for c in classes if c.recurrent]
    if len(closed) == 1:
        law = markov.stationary(P)
        assert_exact(law @ P, law)
        assert list(np.flatnonzero(law)) == list(closed[0].states)
        centred = np.arange(size) - law @ np.arange(size)
        solved = np.linalg.solve(np.eye(size) - P + law, centred)
        variance = law @ (centred * (2 * solved - centred))
        assert markov.asymptotic_variance(P, np.arange(size)) == pytest.approx(variance, abs=1e-11)
    if len(closed) == 1 and closed[0].period == 1:
        for start in (None, 0, np.full(size, 1 / size)):
            steps = markov.mixing_time(P, 0.01, start)
            assert list(markov.total_variation(P, steps, start) > 0.01) == [True] * steps + [False]
    else:
        assert markov.spectral_gap(P) == 0


def test_one_state():
    assert markov.stationary([[1]]) == 1 and markov.spectral_gap([[1]]) == 1
    assert markov.period([[1]]) == 1 and markov.mixing_time([[1]]) == 0
    assert markov.asymptotic_variance([[1]], [3]) == 0


@pytest.mark.parametrize("leak", [1e-4, 1e-9, 1e-17, 1e-200])
def test_a_nearly_reducible_chain_keeps_its_digits(leak):
    P = two_state(leak, 3 * leak)
    assert markov.is_irreducible(P)
    assert_allclose(markov.stationary(P), [0.75, 0.25], rtol=1e-13)
    assert_allclose(markov.spectral_gap(P), 4 * leak, rtol=1e-9)
    assert_allclose(markov.asymptotic_variance(P, [0, 1]), 3 / 16 * (0.5 / leak - 1), rtol=1e-12)
    if leak > 1e-18:
        assert markov.mixing_time(P) == pytest.approx(np.log(3) / (4 * leak), rel=1e-9, abs=1)
    else:
        with pytest.raises(ValueError, match="has not mixed"):
            markov.mixing_time(P)


def test_weakly_coupled_blocks_against_exact_fractions():
    rng = np.random.default_rng(0)
    P = rng.random((9, 9)) * np.where(np.kron(np.eye(3), np.ones((3, 3))), 1, 1e-20)
    P /= P.sum(1, keepdims=True)
    exact = np.vectorize(fractions.Fraction)(P)
    for last in range(8, 0, -1):
        exact[:last, last] /= exact[last, :last].sum()
        exact[:last, :last] += np.outer(exact[:last, last], exact[last, :last])
    law = [1]
    for state in range(1, 9):
        law.append(np.dot(law, exact[:state, state]))
    assert_allclose(markov.stationary(P), [float(p / sum(law)) for p in law], rtol=1e-13)
    assert not markov.is_reversible(P)
    stronger = np.where(P < 1e-15, P * 1e15, P)
    stronger /= stronger.sum(1, keepdims=True)
    assert_allclose(markov.spectral_gap(P) * 1e15, markov.spectral_gap(stronger), rtol=1e-3)


def test_a_barrier_beyond_the_range_of_a_float():
    steep, gentle = np.full(200, 0.5), np.full(200, 1e-3)
    P = birth_death(np.r_[gentle, steep], np.r_[steep, gentle])
    law = markov.stationary(P)
    assert_allclose(law[[0, -1]], 0.499, rtol=1e-9)
    assert markov.is_reversible(P)


@pytest.mark.slow
def test_a_long_drifting_walk():
    size, up, down = 1500, 0.2, 0.5
    P = birth_death(np.full(size - 1, up), np.full(size - 1, down))
    assert_allclose(markov.stationary(P)[:700], 0.6 * 0.4 ** np.arange(700), rtol=1e-8)
    second = 1 - up - down + 2 * (up * down) ** 0.5 * np.cos(np.pi / size)
    assert_exact(markov.spectral_gap(P), 1 - second)


@pytest.mark.slow
def test_the_largest_size():
    joint = np.random.default_rng(0).lognormal(size=(2,) * 12)
    P = markov.gibbs(joint, "random")
    assert_allclose(markov.stationary(P), joint.ravel() / joint.sum(), rtol=1e-10)
    assert markov.period(P) == 1 and 0 < markov.spectral_gap(P) < 1 / 12


@pytest.mark.parametrize(
    "convert",
    [
        jnp.asarray,
        np.float32,
        sparse.csr_array,
        np.ndarray.tolist,
        lambda P: np.float32(P).tolist(),
        lambda P: list(jnp.asarray(P)),
    ],
)
def test_input_types(convert):
    target = np.arange(1, 31)
    exact = markov.metropolis_hastings(target, random_chain(0, 30))
    P = convert(exact)
    assert markov.stationary(P).dtype == np.float64
    assert_allclose(markov.stationary(P), target / target.sum(), rtol=1e-6)
    assert_allclose(markov.spectral_gap(P), markov.spectral_gap(exact), rtol=1e-6)
    assert_allclose(markov.metropolis_hastings(target, P), exact, atol=1e-6)
    assert markov.is_reversible(P) and markov.is_reversible(P, target)


def test_inputs_are_not_changed():
    P, target = Q * (1 + 1e-12), 3 * PI
    before = P.copy()
    markov.stationary(P), markov.metropolis_hastings(target, P)
    assert (before == P).all() and (target == 3 * PI).all()


ANALYSES = [
    markov.stationary,
    markov.spectral_gap,
    markov.spectrum,
    markov.period,
    markov.is_irreducible,
    markov.is_reversible,
    markov.communicating_classes,
    markov.mixing_time,
    markov.doeblin,
    markov.compose,
    markov.mixture,
    lambda P: markov.total_variation(P, 3),
    lambda P: markov.asymptotic_variance(P, [0, 1]),
    lambda P: markov.metropolis_hastings([1, 1], P),
    lambda P: markov.drift(P, [1, 2], [True, False]),
]


@pytest.mark.parametrize(
    "P, message",
    [
        ([[0.5, 0.4], [0.5, 0.5]], "not stochastic: row 0 sums to 0.9"),
        ([[0.3, 0.7 + 1e-7], [0.5, 0.5]], "not stochastic"),
        ([[0.9, 0.3], [0.1, 0.7]], "transpose"),
        ([[1.5, -0.5], [0.5, 0.5]], r"\[0, 1\] is -0.5"),
        ([[np.nan, 1], [0.5, 0.5]], "finite"),
        ([[0.5, 0.5, 0], [0.5, 0.5, 0]], "square"),
        ([[1], [0.5, 0.5]], "rectangular"),
        (np.eye(2) + 0j, "real"),
        (np.zeros((0, 0)), "square"),
        (1.0, "square"),
        (np.broadcast_to(1e-6, (10**6, 10**6)), "at most 5,000 states"),
        (sparse.eye_array(10**6), "at most 5,000 states"),
    ],
)
def test_every_function_refuses_a_bad_matrix(P, message):
    for analyse in ANALYSES:
        with pytest.raises(ValueError, match=message):
            analyse(P)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: markov.stationary(np.eye(3)), "3 closed classes"),
        (lambda: markov.total_variation(np.eye(2), 3), "closed classes"),
        (lambda: markov.mixing_time(np.eye(2)), "closed classes"),
        (lambda: markov.asymptotic_variance(np.eye(2), [0, 1]), "closed classes"),
        (lambda: markov.period([[1, 0], [0.5, 0.5]]), "reducible"),
        (lambda: markov.stationary(two_state(1e-305, 1e-305)), "reducible to float64"),
        (lambda: markov.mixing_time(SWAP), "period 2"),
        (lambda: markov.mixing_time(Q, 0), "distance"),
        (lambda: markov.mixing_time(np.eye(2049)), "at most 2,048"),
        (lambda: markov.total_variation(np.eye(1000), 10**4), "fewer steps"),
        (lambda: markov.total_variation(Q, -1), "steps"),
        (lambda: markov.total_variation(Q, 1, start=3), "start"),
        (lambda: markov.total_variation(Q, 1, start=[1, 1, 1]), "sum to 1"),
        (lambda: markov.doeblin(Q, 0), "steps"),
        (lambda: markov.asymptotic_variance(Q, [1, np.nan, 2]), "finite"),
        (lambda: markov.mixture(Q, Q, weights=[0.5, 0.6]), "sum to 1"),
        (lambda: markov.mixture(Q, Q, weights=[1.5, -0.5]), "probabilities"),
        (lambda: markov.mixture(Q, Q, weights=[1]), "2 entries"),
        (lambda: markov.compose(Q, SWAP), "one size"),
        (lambda: markov.compose(), "One or more"),
        (lambda: markov.metropolis_hastings(np.log(PI), Q), "not their logs"),
        (lambda: markov.metropolis_hastings([0, 0, 0], Q), "no mass"),
        (lambda: markov.metropolis_hastings([1, 1], Q), "3 entries"),
        (lambda: markov.metropolis_hastings(PI, Q, jnp.exp), "must return probabilities"),
        (lambda: markov.metropolis_hastings(PI, Q, mc.Barker), "rule must be"),
        (lambda: markov.gibbs(np.ones((2, 2)), "parallel"), "scan"),
        (lambda: markov.gibbs(np.ones((2, 2)), blocks=[2]), "blocks"),
        (lambda: markov.gibbs(np.ones((2, 2)), blocks=[]), "no block"),
        (lambda: markov.gibbs(np.broadcast_to(1, (2,) * 30)), "at most"),
        (lambda: markov.independence_eigenvalues(PI, [0.5, 0.5, 0]), "positive"),
        (lambda: markov.independence_eigenvalues(PI, [1, 1, 1]), "sum to 1"),
    ],
)
def test_questions_without_an_answer_are_refused_quickly(call, message):
    start = time.process_time()
    with pytest.raises(ValueError, match=message):
        call()
    assert time.process_time() - start < 2


def test_a_traced_matrix_is_refused():
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(markov.stationary)(Q)
