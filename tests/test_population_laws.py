"""Population moves keep the product law, and the same checks catch wrong formulas."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jaxmc as mc
from jaxmc.core.path import Path
from jaxmc.core.random import Noise
from jaxmc.kernels.population import anchored, crossover, masks, sample_mh, snooker, stretch
from jaxmc.kernels.population.base import Population
from jaxmc.kernels.population.conjugate import ascended
from jaxmc.testing import check_invariance
from tests.helpers import ORACLES, assert_independent_mean, normal, run_bare, skewed
from tests.population_cases import (
    BETAS,
    CASES,
    FIVE,
    LOG_MASSES,
    PATTERNS,
    skewed_members,
    three_bits,
)

slow = pytest.mark.slow


def assert_caught(*case, **options):
    with pytest.raises(AssertionError, match="does not leave the target invariant"):
        check_invariance(0, *case, false_alarm=1e-5, **options)


# ---- Moves along lines


@pytest.mark.parametrize(
    ("name", "error"),
    [
        ("Stretch", 1),
        ("Snooker", -1),
        pytest.param("ConjugateGradientMC", -1, marks=slow),
        pytest.param("EvolutionaryMC on reals", -1, marks=slow),
    ],
)
def test_a_power_of_r_that_is_off_by_one_is_caught(name, error, monkeypatch):
    def rescaled(*args):
        return anchored.rescaled(*args[:-1], args[-1] + error)

    for module in (stretch, snooker):
        monkeypatch.setattr(module, "rescaled", rescaled)
    assert_caught(*CASES[name])


@slow
def test_anchors_that_move_at_the_same_time_are_caught():
    class AllAtOnce(mc.Stretch):
        def move(self, noise, target, state):
            points, view = state.members, target.unconstrained(state.position, False)
            noise = noise.replace(uniform=noise.uniform[2:]).rows(state.size)
            anchors = points.coordinates[::-1]
            points = jax.vmap(self.along_line, (0, None, 0, 0))(noise, view, points, anchors)[0]
            return Population(points), mc.Info()

    members = skewed_members(np.ones(4), 2**17)
    check_invariance(0, mc.Stretch(scale=3.0), skewed, members)
    assert_caught(AllAtOnce(scale=3.0), skewed, members)


@slow
@pytest.mark.parametrize("size", [1, 3])
def test_snooker_keeps_unit_variance_and_independent_members(size):
    starts = mc.Members(np.random.default_rng(0).normal(size=(20_000, 6, size)))
    ends = np.asarray(run_bare(mc.Snooker(), normal, starts, 60)[0].members.position)
    assert (ends != starts.positions.astype("f")).mean() > 0.99
    assert_independent_mean((ends**2).mean(1), 1)
    assert_independent_mean(ends[:, :3] * ends[:, 3:], 0)
    assert_independent_mean(ends[:, :3] ** 2 * ends[:, 3:] ** 2, 1)


@pytest.mark.parametrize("kernel", [mc.Stretch(), pytest.param(mc.Snooker(), marks=slow)])
def test_a_linear_map_of_the_target_maps_the_path(kernel, x64):
    matrix, starts = np.array([[1e3, 2.0], [0.5, -1e-2]]), FIVE.positions[0].astype(float)

    @jax.jit
    def end(matrix):
        def target(x):
            return skewed(jnp.linalg.solve(matrix, x))

        def step(state, key):
            return kernel.step(key, target, state)[0], None

        state = kernel.init(target, mc.Members(starts @ matrix.T))
        return jax.lax.scan(step, state, jax.random.split(jax.random.key(0), 20))[0].start.positions

    plain = np.asarray(end(np.eye(2)))
    assert (plain != starts).all()
    np.testing.assert_allclose(end(matrix), plain @ matrix.T, rtol=1e-7)


@pytest.mark.parametrize(("kernel", "calls"), [(mc.Stretch(), 5), (mc.Snooker(tries=2), 10)])
@slow
def test_density_calls_of_a_step(kernel, calls):
    made = []

    def counted(x):
        jax.debug.callback(lambda _: made.append(1), x)
        return skewed(x)

    state = kernel.init(skewed, mc.Members(FIVE.positions[0]))
    jax.block_until_ready(jax.jit(lambda: kernel.step(jax.random.key(0), counted, state))())
    jax.effects_barrier()
    assert len(made) == calls


def test_the_climb_ends_at_a_normals_mode_or_falls_back_to_its_start():
    precision, mode = np.array([[4.0, 1, 0], [1, 2, 0.5], [0, 0.5, 0.7]]), np.array([1, -2, 0.5])

    def target(x):
        return -(x - mode) @ precision @ (x - mode) / 2 + 0 * jnp.sqrt(9 - x[0])

    view = mc.Target(target).unconstrained(np.zeros(3, "f"), gradient=True)
    starts = jnp.array([[0.0, 0, 0], [10, 1, 1]])
    ends = jax.vmap(lambda x: ascended(view, mc.DiagonalMetric(jnp.ones(3)), x, 3))(starts)
    np.testing.assert_allclose(ends, [mode, starts[1]], atol=1e-3)


@slow
@pytest.mark.parametrize(
    "kernel", [mc.ConjugateGradientMC(), mc.Snooker(mc.NUTS(0.5), tries=2)], ids=["MALA", "NUTS"]
)
def test_gradients_stay_valid_across_moves_along_lines(kernel):
    check_invariance(0, kernel, skewed, FIVE)


# ---- Sample Metropolis-Hastings


def stationary_error(matrix, law):
    """The total variation between a law and the matrix's own stationary one."""
    return np.abs(mc.markov.stationary(matrix) - law).sum() / 2


def sample_mh_matrix(target, proposal, members, sign=1):
    """The exact matrix from the library's rule, with its choice of member read off a fine grid."""
    states = np.array(list(itertools.product(range(len(target)), repeat=members)))
    misfits, grid = sign * np.log(proposal / target), (np.arange(2**14) + 0.5) / 2**14
    rule = jax.vmap(sample_mh.replacement, (None, None, 0), (None, 0))
    rule = jax.jit(jax.vmap(jax.vmap(rule, (None, 0, None)), (0, None, None)))
    log_chances, leavers = jax.device_get(rule(misfits[states], misfits, grid))
    assert log_chances.max() < 1e-12
    matrix, places = np.zeros((len(states),) * 2), len(target) ** np.arange(members)[::-1]
    for row, new, member in np.ndindex(len(states), len(target), members):
        chance = np.exp(log_chances[row, new]) * np.mean(leavers[row, new] == member)
        matrix[row, row + places[member] * (new - states[row, member])] += proposal[new] * chance
    return matrix + np.diag(1 - matrix.sum(1)), target[states].prod(1)


def test_sample_mh_keeps_the_product_law_exactly(x64):
    target, proposal = np.array([0.5, 0.4, 0.1]), np.array([0.2, 0.3, 0.5])
    assert stationary_error(*sample_mh_matrix(target, proposal, 3)) < 2e-4
    assert stationary_error(*sample_mh_matrix(target, proposal, 3, sign=-1)) > 0.1


def test_sample_mh_with_one_member_is_the_independence_sampler():
    oracle = ORACLES["independence_sampler_4"]
    kernel = mc.SampleMH(lambda key: jax.random.randint(key, (), 0, 4), None, members=1)
    starts = np.repeat(np.arange(4), 20_000)
    ends = run_bare(kernel, lambda i: jnp.log(jnp.array(oracle["pi"]))[i], starts, 1)[0].position
    for row, reached in zip(oracle["P"], np.reshape(ends, (4, -1)), strict=True):
        assert_independent_mean(np.eye(4)[reached], row)


@slow
def test_sample_mh_without_the_proposals_density_is_caught():
    kernel, *rest = CASES["SampleMH"]
    assert_caught(kernel.replace(log_q=None), *rest)


def test_sample_mh_is_sound_at_extreme_weights():
    rule = jax.jit(sample_mh.replacement)
    misfits = np.array([-300.0, 200.0, -np.inf], "f")
    assert jax.device_get(rule(misfits, 0.0, 0.999)) == (0, 1)
    assert rule(misfits, np.inf, 0.5)[0] == -np.inf
    np.testing.assert_allclose(rule(misfits, 250.0, 0.5)[0], -50)


# ---- Mutation and crossover


def cells(*sizes):
    """The centre of each cell of the unit cube, for uniforms that choose among so many things."""
    return np.array(list(itertools.product(*((np.arange(n) + 0.5) / n for n in sizes))))


@pytest.mark.parametrize("chosen", [1, 3])
def test_every_set_of_cuts_is_equally_likely(chosen):
    uniforms = cells(*range(6 - chosen, 6))
    found = np.asarray(jax.jit(jax.vmap(lambda u: masks.segments(u, 6)))(uniforms))
    assert not found[:, 0].any() and (np.diff(found).sum(1) == chosen).all()
    counts = np.unique(found, axis=0, return_counts=True)[1]
    assert list(counts) == [special.factorial(chosen)] * special.comb(5, chosen, exact=True)


@pytest.mark.parametrize(
    ("kernel", "law"),
    [
        (mc.Mutation(), np.eye(6)[1]),
        (mc.Mutation(2), np.eye(6)[2]),
        (mc.Mutation(rate=0.3), stats.binom.pmf(range(6), 5, 0.3)),
    ],
    ids=["1-point", "2-point", "uniform"],
)
def test_how_many_bits_a_mutation_flips(kernel, law):
    starts = {"a": np.zeros((10_000, 3), bool), "b": np.ones((10_000, 2), np.int8)}
    ends = run_bare(kernel, lambda _: 0.0, starts, 1)[0].position
    assert (ends["a"].dtype, ends["b"].dtype) == (bool, np.int8)
    flipped = np.column_stack([ends[name] != starts[name] for name in starts])
    assert_independent_mean(np.eye(6)[flipped.sum(1)], law)
    assert_independent_mean(flipped, law @ np.arange(6) / 5)


def crossover_error(cuts, temperature):
    """How far one crossover moves the law of three members of three bits, in total variation."""
    states = np.array(list(itertools.product(range(8), repeat=3)))
    law = special.softmax(LOG_MASSES[states] @ BETAS.astype(float))
    shares = special.softmax(LOG_MASSES[states].astype(float) / temperature, 1)
    path, betas = Path(mc.Target(three_bits)), jnp.asarray(BETAS, float)
    breeding = crossover.Breeding(mc.Mutation(), path, betas, temperature)
    # Each way to choose the second parent and the mask, with a decision that always accepts.
    ways = cells(2, *{None: (2, 2, 2), 1: (2,), 2: (1, 2)}[cuts])

    def cross(bits, first, way):
        members = jax.vmap(lambda beta, x: path.at(beta).evaluate(x))(betas, bits)
        uniforms = jnp.concatenate([jnp.array([first, way[0], 0]), way[1:]])[None]
        members, chance = breeding.cross_pairs(Noise(None, uniforms, None), members, cuts)
        return members.position.ravel() @ 2 ** np.arange(9)[::-1], chance

    cross = jax.vmap(jax.vmap(jax.vmap(cross, (None, None, 0)), (None, 0, None)), (0, 0, None))
    ends, chances = jax.device_get(
        jax.jit(cross)(PATTERNS[states], shares.cumsum(1) - shares / 2, ways)
    )
    flows = law[:, None, None] * shares[..., None] * chances / len(ways)
    assert flows[ends != np.arange(512)[:, None, None]].sum() > 0.1
    return np.abs(np.bincount(ends.ravel(), flows.ravel(), 512) - flows.sum((1, 2))).sum() / 2


@pytest.mark.parametrize(("cuts", "temperature"), [(1, 1.0), (2, np.inf), (None, 0.7)])
def test_a_crossover_keeps_the_law_of_512_states_exactly(cuts, temperature, x64):
    assert crossover_error(cuts, temperature) < 1e-7


@pytest.mark.parametrize(
    "wrong",
    [lambda fitness, pair: 0, lambda fitness, pair: jax.nn.logsumexp(fitness[pair])],
    ids=["no selection ratio", "no denominator"],
)
def test_a_wrong_selection_ratio_is_caught(wrong, x64, monkeypatch):
    monkeypatch.setattr(crossover, "log_selection", wrong)
    assert crossover_error(1, 1.0) > 0.005


@slow
@pytest.mark.parametrize("inner", [mc.RandomWalk(0.1), mc.MALA(0.1)], ids=["walk", "MALA"])
def test_crossovers_keep_a_law_on_a_simplex(inner):
    """Here a crossover changes the sum of the Jacobians, and short mutations hide no error."""
    powers, betas, rng = np.array([1, 6, 3, 0.5]), np.linspace(0.25, 1, 4), np.random.default_rng(0)
    exact = np.stack([rng.dirichlet(1 + beta * powers, 16_384) for beta in betas], 1)
    kernel = mc.EvolutionaryMC(inner, betas=betas, crossover=("uniform", 2, "snooker"), pairs=2)
    target = mc.Target(lambda x: powers @ jnp.log(x), constraints=mc.constraints.simplex)
    check_invariance(0, kernel, target, mc.Members(exact))
