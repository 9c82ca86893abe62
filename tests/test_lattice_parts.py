"""The parts of the lattice engine that can be checked exactly: bits, layouts, clusters, sums."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import sparse, special

from jaxmc import lattice
from jaxmc.lattice import bitwise, clusters, generators, packed
from jaxmc.lattice.geometry import sum_dtype
from tests.helpers import LIMIT, ORACLES
from tests.lattice_cases import (
    GRAPH,
    NORMAL,
    ODD,
    ON_GRAPH,
    POTTS,
    autonormal_precision,
    bonds_of,
    enumerated,
    exact_draws,
    plain_bond_sum,
)

# These programs run once, on a few numbers.
QUICKLY = {"compiler_options": {"xla_backend_optimization_level": 0}}


def lanes(words):
    return np.asarray(words)[..., None] >> np.arange(32, dtype=np.uint32) & 1


def random_model(seed):
    """A packable model with random sides, edges and signs."""
    rng = np.random.default_rng(seed)
    axes = seed % 3 + 1
    periodic = tuple(rng.random(axes) < 0.5)
    sides = rng.integers(1, (300, 40, 14)[axes - 1], axes)
    sides += periodic * (sides % 2) * (sides > 1)
    signs = rng.choice([-1, 1], (axes, *sides)) if seed % 2 else None
    return lattice.Ising(sides, 50.0, 0.5, periodic, couplings=signs)


def test_the_generators_give_the_published_answers():
    zeros = [jnp.zeros((), jnp.uint32)] * 4
    threefry = jax.jit(lambda x: generators.threefry4(x, x, rounds=20), **QUICKLY)(zeros)
    assert threefry == [np.uint32(x) for x in (0x9C6CA96A, 0xE17EAE66, 0xFC10ECD4, 0x5256A7D8)]
    philox = jax.jit(lambda x: generators.philox4(x[:2], x), **QUICKLY)(zeros)
    assert philox == [np.uint32(x) for x in (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)]


@pytest.mark.parametrize("count", [bitwise.FEW_WORDS, bitwise.PRECISION])
def test_each_lane_compares_a_uniform_of_its_own(count):
    rng = np.random.default_rng(0)
    words = rng.integers(2**32, size=(count + 2, 20_000), dtype=np.uint32)
    thresholds = np.array([0, 12_345_678, 45_678_901, 2**26], np.uint32)
    got = lanes(jax.jit(bitwise.below, **QUICKLY)(list(words[2:]), list(words[:2]), thresholds))

    limits, planes = thresholds[lanes(words[0]) + 2 * lanes(words[1])], 26 if count == 26 else 10
    uniforms = sum(lanes(word) << 25 - i for i, word in enumerate(words[2 : 2 + planes]))
    if planes == 10:
        tied = uniforms >> 16 == limits % 2**26 >> 16
        spare = np.stack([x for word in words[-2:] for x in (word >> 16, word % 2**16)], 1)
        uniforms += tied * np.take_along_axis(spare, tied.cumsum(1) - 1, 1)
        assert (tied.sum(1) > 1).any()
    np.testing.assert_array_equal(got, uniforms < limits)


@pytest.mark.parametrize(
    ("threshold", "chance", "lowest"),
    [
        (bitwise.logistic_threshold, special.expit, -20),
        (bitwise.exponential_threshold, lambda x: np.exp(-x), 0),
    ],
)
def test_probabilities_are_good_to_24_bits(threshold, chance, lowest):
    x = np.linspace(lowest, 20, 2_000_001, dtype=np.float32)
    got = np.asarray(jax.jit(threshold)(x)) / bitwise.CERTAIN
    fifth_tie = 3e-11
    assert np.abs(got - chance(x.astype(float))).max() + fifth_tie < 2.0**-24


def check_cold_sweep(model):
    """So cold a sweep is deterministic, and must match one that is written out."""
    spins = np.random.default_rng(0).choice([-1, 1], model.shape)

    def sweep(model, spins):
        state = lattice.HeatBath().init(model, spins)
        after = lattice.HeatBath().step(0, model, state)[0]
        return [(x.position, x.sums) for x in (state, after)]

    (start, start_sums), (end, end_sums) = jax.jit(sweep, **QUICKLY)(model, spins)
    first, second, couplings = bonds_of(model)
    half = sparse.coo_array((couplings, (first, second)), (model.size,) * 2)
    flat = spins.ravel()
    for colour in range(2):
        turn = np.indices(model.shape).sum(0).ravel() % 2 == colour
        flat = np.where(turn, np.sign((half + half.T) @ flat + model.field), flat)
    for got, sums, wanted in ((start, start_sums, spins), (end, end_sums, flat)):
        np.testing.assert_array_equal(got, wanted.reshape(model.shape))
        assert sums == (plain_bond_sum(model, wanted)[0], wanted.sum())


@pytest.mark.parametrize(
    "seed", [seed if seed < 3 else pytest.param(seed, marks=pytest.mark.slow) for seed in range(42)]
)
def test_packed_neighbours_and_counts_on_random_grids(seed):
    check_cold_sweep(random_model(seed))


@pytest.mark.slow
@pytest.mark.parametrize("periodic", [True, False])
@pytest.mark.parametrize("shape", [1, 2, (1, 1), (1, 6), (2, 2), (2, 1, 4), (64, 128), (34, 6)])
def test_packed_neighbours_and_counts_on_extreme_grids(shape, periodic):
    check_cold_sweep(lattice.Ising(shape, 50.0, 0.5, periodic))


@pytest.mark.parametrize("join", [clusters.join_in_turn, clusters.join_at_once])
@pytest.mark.parametrize(
    "shape",
    [(23, 30), lattice.Graph(np.random.default_rng(0).integers(300, size=(500, 2)) * 2 + [0, 1])],
    ids=["grid", "graph"],
)
def test_clusters_are_the_connected_components(join, shape):
    model, rng = lattice.Ising(shape, 0.0), np.random.default_rng(1)
    geometry, (first, second, _) = model.geometry, bonds_of(model)
    is_open = np.stack([rng.random(geometry.bond_shape) < p for p in np.linspace(0, 1, 21)])
    labels = jax.jit(jax.vmap(join, (None, 0)), **QUICKLY)(geometry, is_open)
    for got, flags in zip(labels, is_open.reshape(21, -1), strict=True):
        bonds = sparse.coo_array((flags[flags], (first[flags], second[flags])), (model.size,) * 2)
        names = sparse.csgraph.connected_components(bonds, directed=False)[1]
        np.testing.assert_array_equal(got, np.unique(names, return_index=True)[1][names])


@pytest.mark.parametrize("model", [ODD, ON_GRAPH, POTTS], ids=["odd", "graph", "Potts"])
def test_densities_and_local_changes_match_enumeration(model):
    states, log_weights = enumerated(model)
    np.testing.assert_allclose(jax.jit(jax.vmap(model))(states), log_weights, atol=1e-5)
    rng, flat = np.random.default_rng(0), states.reshape(len(states), -1)
    sites, values = rng.integers(model.size, size=len(flat)), rng.choice(flat.ravel(), len(flat))
    moved = flat.copy()
    moved[np.arange(len(flat)), sites] = values
    numbers = {row.tobytes(): i for i, row in enumerate(flat)}
    wanted = log_weights[[numbers[row.tobytes()] for row in moved]] - log_weights
    change = jax.jit(jax.vmap(lambda x, *move: model.log_weight(model.change(x, *move), x)))
    np.testing.assert_allclose(change(states, sites, values), wanted, atol=1e-5)


def test_normalisers_match_the_oracles():
    def log_z(model):
        return special.logsumexp(jax.jit(jax.vmap(model))(enumerated(model)[0]))

    for model, wanted in (
        (lattice.Autologistic((3, 3), 0.1, 0.4, False), ORACLES["autologistic_3x3"]["log_z"]),
        (lattice.Potts((3, 3), 3, 1.0), ORACLES["potts_3x3"]["log_z"]),
        (lattice.Ising(10, 0.5, 1.0), ORACLES["ising_1d_field"]["ring_T2"]["log_z"]),
    ):
        assert log_z(model) == pytest.approx(wanted, rel=1e-6)
    normal = jax.jit(lattice.Autonormal.log_normalizer)(lattice.Autonormal((3, 3), 0.2, 1, False))
    wanted = 4.5 * np.log(2 * np.pi) - ORACLES["autonormal_3x3"]["log_det"] / 2
    assert normal == pytest.approx(wanted, rel=1e-6)


def test_the_density_of_states_of_4x4():
    model, oracle = lattice.Ising((4, 4), 0.0), ORACLES["ising_dos_4x4"]
    found = np.unique(-np.asarray(model.bond_sum(enumerated(model)[0])), return_counts=True)
    np.testing.assert_array_equal(found, [oracle["energy"], oracle["count"]])


def test_autonormal_is_the_gaussian_that_it_says():
    precision, flat = autonormal_precision(NORMAL), exact_draws(NORMAL, 5).reshape(5, -1)
    wanted = -np.sum(flat @ precision * flat, 1) / 2
    np.testing.assert_allclose(jax.jit(jax.vmap(NORMAL))(flat.reshape(5, 2, 3)), wanted, rtol=1e-5)
    draws = jax.jit(jax.vmap(NORMAL.draw_exact))(jax.random.split(jax.random.key(0), 40_000))
    white = np.reshape(draws, (40_000, -1)) @ np.linalg.cholesky(precision)
    assert np.abs(white.T @ white / 40_000 - np.eye(6)).max() < LIMIT * (2 / 40_000) ** 0.5


def test_gradients_reach_every_parameter():
    spins, couplings = exact_draws(ODD, 1)[0], ODD.couplings

    def log_density(beta, field, couplings):
        return lattice.Ising((3, 3), beta, field, couplings=couplings)(spins)

    got = jax.jit(jax.grad(log_density, (0, 1, 2)))(0.3, 0.2, couplings)
    products = [spins * np.roll(spins, -1, axis) for axis in range(2)]
    wanted = (
        np.sum(couplings * products) + 0.2 * spins.sum(),
        0.3 * spins.sum(),
        0.3 * np.array(products),
    )
    for pair in zip(got, wanted, strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-5)


def test_a_colour_shares_no_bond():
    ends = np.random.default_rng(0).integers(200, size=(900, 2))
    for graph in (GRAPH, lattice.Graph(ends[ends[:, 0] != ends[:, 1]])):
        assert (np.diff(graph.colours[graph.edges]) != 0).all()


def test_sums_of_the_largest_lattices_do_not_wrap():
    model, spins = lattice.Ising((32768, 32768), 0.4), jax.ShapeDtypeStruct((32768,) * 2, jnp.int8)
    sums = jax.eval_shape(lattice.HeatBath().init, model, spins).sums
    assert jax.eval_shape(model.bond_sum, spins).dtype == sums.bonds.dtype == jnp.float32
    assert sums.sites.dtype == sum_dtype(jnp.int32, 2**31 - 1) == jnp.int32
    with jax.enable_x64():
        assert jax.eval_shape(model.bond_sum, spins).dtype == jnp.int64


def test_the_sweep_lowers_for_cuda_with_philox_and_no_branch():
    model, kernel = lattice.Ising((32768, 32768), 0.4), lattice.HeatBath()
    state = jax.eval_shape(kernel.init, model, jax.ShapeDtypeStruct(model.shape, jnp.int8))

    def sweep(words, model, state):
        return state.swept(model, packed.heat_bath_bits, words)

    traced = jax.jit(sweep).trace(np.zeros(2, np.uint32), model, state)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "mulhi" in text or "ui64" in text
    assert "xi8>" not in text and "stablehlo.while" not in text and "stablehlo.if" not in text
