"""Lattice kernels and exact draws reach the exact laws, and the same checks catch wrong ones."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jaxmc as mc
from jaxmc import lattice
from jaxmc.lattice import exact, grid, packed, swendsen_wang
from tests.helpers import LIMIT, ORACLES, assert_independent_mean, assert_mean, quietly
from tests.lattice_cases import (
    NORMAL,
    ODD,
    ON_GRAPH,
    POTTS,
    SIGNS,
    autonormal_precision,
    enumerated,
)

slow = pytest.mark.slow
KAUFMAN = ORACLES["ising_kaufman"]
KEYS = jax.random.split(jax.random.key(0), 8192)
FALSE_ALARM = 2 * stats.norm.sf(LIMIT)

KERNELS = {
    "heat bath": lattice.HeatBath(),
    "Metropolis": lattice.MetropolisSweep(),
    "plain heat bath": lattice.HeatBath(packed=False),
    "plain Metropolis": lattice.MetropolisSweep(packed=False),
    "flipping": lattice.HeatBath(flip_all=True),
    "random site": lattice.RandomSite(),
    "random heat bath": lattice.RandomSite(heat_bath=True),
    "clusters": lattice.SwendsenWang(),
}
MODELS = {
    "ring": lattice.Ising(8, 0.5, 0.2),
    "even": lattice.Ising((2, 4), 0.3, 0.2),
    "odd": lattice.Ising((3, 3), 0.3, 0.2),
    "cube": lattice.Ising((2, 2, 3), 0.3, -0.2, (True, False, False)),
    "signs": SIGNS,
    "glass": ODD,
    "graph": ON_GRAPH,
    "Potts": POTTS,
}
# Chains on it tend to meet with its ends unlike, so stopping early has a large bias.
SHORT = lattice.Ising(3, 1.0, 0.1, periodic=False)


def cases(rows, default):
    """All rows as parameters. Only those in `default` run without `-m slow`."""
    return [pytest.param(*row, marks=() if row in default else slow) for row in rows]


def p_value(model, draws):
    """Pearson's test of independent draws against enumeration, by state and by weight."""
    states, log_weights = enumerated(model)
    values = np.unique(states)
    digits = np.searchsorted(values, np.reshape(draws, (len(draws), -1)))
    assert (values[digits] == np.reshape(draws, digits.shape)).all()
    numbers = np.ravel_multi_index(digits.T, [len(values)] * model.size)
    order = np.argsort(log_weights, kind="stable")
    seen = np.bincount(numbers, minlength=len(states))[order]
    expected = len(draws) * special.softmax(log_weights)[order]

    def pooled(least):
        cells = np.unique((expected.cumsum() - expected) // least, return_inverse=True)[1]
        cells = np.minimum(cells, max(cells[-1] - 1, 1))  # the last cell may be nearly empty
        return stats.chisquare(np.bincount(cells, seen), np.bincount(cells, expected)).pvalue

    return min(pooled(30), pooled(len(draws) / 8))


def last_states(kernel, model, keys=KEYS):
    """Independent draws: the ends of chains that all start from ones."""
    steps = 30 if isinstance(kernel, lattice.SwendsenWang) else 150

    def chain(key):
        def step(i, state):
            return kernel.step(jax.random.fold_in(key, i), model, state)[0]

        start = kernel.init(model, jnp.ones(model.shape, jnp.int32))
        return jax.lax.fori_loop(0, steps, step, start).position

    return jax.vmap(chain)(keys)


def exact_states(model):
    return jax.vmap(model.draw_exact)(KEYS)


@pytest.mark.parametrize(
    ("kernel", "name"),
    cases(
        [
            (kernel, name)
            for kernel in KERNELS
            for name, model in MODELS.items()
            if packed.can_pack(model) or "plain" not in kernel
            if (kernel, name) != ("flipping", "Potts")
        ],
        default=[("Metropolis", "even"), ("flipping", "odd")],
    ),
)
def test_chains_reach_the_law_at_positive_zero_and_negative_beta(kernel, name):
    run = jax.jit(functools.partial(last_states, KERNELS[kernel]))
    for factor in (1.0, 0.0) if (kernel, name) == ("clusters", "Potts") else (1.0, 0.0, -1.0):
        model = MODELS[name].scaled(factor)
        assert p_value(model, run(model)) > FALSE_ALARM, factor


@pytest.mark.parametrize(("name",), cases([(x,) for x in MODELS], default=[("glass",)]))
def test_exact_draws_follow_the_law(name):
    draw = jax.jit(exact_states)
    for factor in (1.0, 0.0) if name == "Potts" else (1.0, 0.0, -1.0):
        model = MODELS[name].scaled(factor)
        assert p_value(model, draw(model)) > FALSE_ALARM, factor


@slow
@pytest.mark.parametrize("name", ["ring", "cube", "signs"])
def test_packed_exact_draws_follow_the_law(name, monkeypatch):
    monkeypatch.setattr(exact, "_FEWEST_PACKED", 1)
    monkeypatch.setattr(exact, "_spins", exact._spins.__wrapped__)  # or a cached one would run
    draw = jax.jit(lambda model: exact_states(model))
    for model in map(MODELS[name].scaled, (1.0, 0.0, -1.0)):
        assert p_value(model, draw(model)) > FALSE_ALARM


@slow
def test_by_default_an_ordered_lattice_follows_a_weak_field_against_its_start():
    model = lattice.Ising((4, 4), 2.0, -0.02)
    states, log_weights = enumerated(model)
    wanted = special.softmax(log_weights) @ states.mean((1, 2))
    options = {"draws": 4000, "record": model.magnetization}
    assert_mean(quietly(0, model, np.ones((4, 4)), **options), wanted)
    pure = quietly(0, model, np.ones((4, 4)), lattice.HeatBath(), **options)
    assert wanted < -0.5 and pure.mean() > 0.99


@slow
def test_a_small_ferromagnet_is_drawn_at_every_temperature():
    betas = np.array([-0.3, 0.3, 0.55, 3.0])

    def draw(key, beta):
        return lattice.Ising((3, 4), beta).draw_exact(key)

    draws = jax.jit(jax.vmap(draw))(KEYS, np.tile(betas, len(KEYS) // 4))
    for i, beta in enumerate(betas):
        assert p_value(lattice.Ising((3, 4), beta), draws[i::4]) > FALSE_ALARM
    assert abs(draw(0, 3.0).sum()) == 12


def test_exact_draws_match_the_autologistic_oracle():
    model, oracle = lattice.Autologistic((3, 3), 0.1, 0.4, False), ORACLES["autologistic_3x3"]
    draws = jax.jit(exact_states)(model)
    assert p_value(model, draws) > FALSE_ALARM
    assert_independent_mean(np.sum(draws, (1, 2)), oracle["mean_M"])
    assert_independent_mean(model.bond_sum(draws), oracle["mean_S"])


@slow
def test_a_draw_does_not_depend_on_how_far_back_it_may_go():
    model = lattice.Ising((8, 8), 0.35)
    short, long = (
        jax.vmap(functools.partial(model.try_draw_exact, max_sweeps=limit))(KEYS[:256])
        for limit in (40, 4096)
    )
    assert long[1].all() and 0 < short[1].mean() < 1
    np.testing.assert_array_equal(short[0], long[0] * short[1][:, None, None])


@slow
def test_exact_draws_of_a_large_lattice_match_kaufman():
    model = lattice.Ising((64, 64), KAUFMAN["K"][1])
    draws = jax.vmap(model.draw_exact)(KEYS[:512])
    assert_independent_mean(model.energy(draws), KAUFMAN["L64"]["energy_per_site"][1])


def kaufman_misses(kernel, side, index, beta=None):
    """By how many standard errors the energy and the specific heat miss Kaufman's."""
    model = lattice.Ising((side, side), KAUFMAN["K"][index] if beta is None else beta)
    is_local = kernel != "clusters"
    thin = max(2, side**2 // (256 if index == 2 else 2048)) if is_local else 1
    lengths = {"warmup": 2000 * thin, "draws": 20_000 if is_local else 5000, "thin": thin}
    start, record = np.ones(model.shape, np.int8), model.measure
    result = quietly(4 * side + index, model, start, KERNELS[kernel], record=record, **lengths)
    found, oracle = lattice.observables(model, result), KAUFMAN[f"L{side}"]
    assert found.energy.mcse < 0.007 and found.specific_heat.mcse < 0.05 * found.specific_heat.value
    return [
        abs(found.energy.value - oracle["energy_per_site"][index]) / found.energy.mcse,
        abs(found.specific_heat.value - oracle["specific_heat_per_site"][index])
        / found.specific_heat.mcse,
    ]


@pytest.mark.parametrize(
    ("kernel", "side"),
    cases(
        [(x, n) for x in ("heat bath", "Metropolis", "clusters") for n in (8, 16, 32, 64, 128)]
        + [(x, 8) for x in KERNELS if "plain" in x or "random" in x],
        default=[("heat bath", 8)],
    ),
)
def test_energy_and_specific_heat_match_kaufman(kernel, side):
    misses = [kaufman_misses(kernel, side, index) for index in range(4)]
    print(kernel, side, np.round(misses, 2).tolist())
    assert np.max(misses) < 4


def test_kaufmans_values_catch_a_temperature_that_is_two_percent_off():
    assert kaufman_misses("heat bath", 8, 1, beta=0.408)[0] > 4


@slow
@pytest.mark.parametrize("rule", ["heat bath", "Metropolis"])
def test_packed_and_plain_sweeps_agree_in_law_before_equilibrium_too(rule):
    signs = np.random.default_rng(0).choice([-1, 1], (2, 21, 32), p=[0.2, 0.8])
    model = lattice.Ising((21, 32), 0.45, -0.1, (False, True), couplings=signs)
    options = {"chains": 4096, "warmup": 0, "draws": 6, "record": model.sums}
    runs = [
        quietly(0, model, np.ones(model.shape), KERNELS[name], **options)
        for name in (rule, f"plain {rule}")
    ]
    assert [type(run.state) for run in runs] == [packed.PackedSpins, mc.Point]
    for first, second in zip(runs[0].draws, runs[1].draws, strict=True):
        assert_independent_mean(first - second, 0)
        assert_independent_mean((first - first.mean(0)) ** 2 - (second - second.mean(0)) ** 2, 0)


@slow
def test_spins_of_one_word_and_of_successive_sweeps_are_independent():
    model = lattice.Ising((16, 16), 1e-9, 4e8)  # no bonds to speak of, and unequal odds
    spins = quietly(0, model, np.ones(model.shape), draws=20_000).draws.reshape(-1, 512)
    white = (spins.astype(float) - np.tanh(0.4)) * np.cosh(0.4)
    scores = (white.T @ white / len(white) ** 0.5)[np.triu_indices(512, 1)]
    assert np.abs(scores).max() < stats.norm.isf(FALSE_ALARM / 2 / len(scores))
    assert_independent_mean(scores**2, 1)


@slow
@pytest.mark.parametrize("name", ["open_T10", "ring_T10", "open_T2", "ring_T2"])
def test_the_chain_in_a_field(name):
    edges, temperature = name.split("_T")
    model = lattice.Ising(10, 1 / int(temperature), 1.0, edges == "ring")
    oracle = ORACLES["ising_1d_field"][name]
    for kernel in (None, lattice.RandomSite()):
        result = mc.sample(0, model, np.ones(10), kernel, draws=20_000)
        assert_mean(result, oracle["mean_m"], model.magnetization)
        assert_mean(result, oracle["mean_energy"] / 10, model.energy)
    rates = result.info.acceptance_rate
    miss = rates.mean(dtype=float) - oracle["flip_acceptance"]
    assert abs(miss) < LIMIT * mc.diagnostics.mcse(rates)


@slow
def test_the_magnetisation_of_4x4():
    oracle = ORACLES["ising_4x4_magnetisation"]
    for beta, *wanted in zip(oracle["K"], oracle["mean_abs_m"], oracle["mean_m2"], strict=True):
        model = lattice.Ising((4, 4), beta)
        result = quietly(0, model, np.ones((4, 4)), draws=50_000, record=model.magnetization)
        assert_mean(result, wanted, lambda m: jnp.array([abs(m), m**2]))


@slow
def test_the_spontaneous_magnetisation_is_yangs():
    oracle = ORACLES["ising_onsager_yang"]
    for beta, wanted in zip(oracle["K"][1:], oracle["m"][1:], strict=True):
        model = lattice.Ising((256, 256), beta)
        options = {"warmup": 3000, "thin": 10, "record": model.magnetization}
        assert_mean(quietly(0, model, np.ones(model.shape), **options), wanted)


@slow
def test_the_potts_oracle():
    model, wanted = lattice.Potts((3, 3), 3, 1.0), ORACLES["potts_3x3"]["mean_S"]
    for kernel in (None, lattice.SwendsenWang()):
        result = mc.sample(0, model, np.zeros((3, 3), int), kernel, draws=20_000)
        assert_mean(result, wanted, model.bond_sum)
    assert_independent_mean(model.bond_sum(exact_states(model)), wanted)


@slow
@pytest.mark.parametrize("kernel", ["heat bath", "Metropolis", "random site", "random heat bath"])
def test_autonormal_chains_reach_the_gaussian(kernel):
    model = NORMAL.scaled(2.0)
    flat = np.reshape(last_states(KERNELS[kernel], model), (len(KEYS), -1))
    covariance = np.linalg.inv(2 * autonormal_precision(NORMAL))
    assert_independent_mean(flat, 0)
    assert_independent_mean(flat[:, None] * flat[:, :, None], covariance)


@slow
def test_an_odd_ring_with_two_colours_is_caught(monkeypatch):
    def by_parity(self, update, state):
        parity = np.indices(self.shape).sum(0) % 2
        return update(1, parity == 1, update(0, parity == 0, state))

    monkeypatch.setattr(grid.Grid, "by_colour", by_parity)
    assert p_value(MODELS["odd"], last_states(lattice.HeatBath(), MODELS["odd"])) < FALSE_ALARM


@slow
def test_the_generator_and_the_single_chain_of_a_gpu(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *args, cpu, default: default(*args))
    jax.clear_caches()
    table = ORACLES["ising_kaufman"]
    model, start = lattice.Ising((32, 32), table["K"][1]), np.ones((32, 32), np.int8)
    result = quietly(0, model, start, chains=1, draws=120_000, record=model.energy)
    jax.clear_caches()
    assert_mean(result, table["L32"]["energy_per_site"][1])
    assert result.mcse() < 1e-3


@slow
def test_random_bits_that_the_spins_of_a_word_share_are_caught(monkeypatch):
    right = packed.random_words
    monkeypatch.setattr(packed, "random_words", lambda *args: [-(x & 1) for x in right(*args)])
    assert p_value(MODELS["ring"], last_states(lattice.HeatBath(), MODELS["ring"])) < FALSE_ALARM


@slow
@pytest.mark.parametrize("part", ["_open_bonds", "_flips"])
def test_clusters_with_half_the_coupling_or_half_the_field_are_caught(part, monkeypatch):
    right, model = getattr(swendsen_wang, part), MODELS["odd"]
    monkeypatch.setattr(swendsen_wang, part, lambda x, *args: right(x.scaled(0.5), *args))
    assert p_value(model, last_states(lattice.SwendsenWang(), model)) < FALSE_ALARM


@slow
def test_keeping_only_the_draws_that_coalesce_early_is_caught():
    assert p_value(SHORT, exact_states(SHORT)) > FALSE_ALARM
    keys = jax.random.split(jax.random.key(0), 16 * len(KEYS))  # few of them succeed
    draws, succeeded = jax.vmap(lambda key: SHORT.try_draw_exact(key, 2))(keys)
    assert p_value(SHORT, draws[succeeded]) < FALSE_ALARM


@slow
def test_coupling_into_the_future_is_caught(monkeypatch):
    def until_they_meet(sweep, bounds, seed, skip, limit):
        def step(carry):
            return carry[0] + 1, sweep(exact._seed_at(seed, carry[0]), carry[1])

        start = (jnp.int32(1), bounds)
        return jax.lax.while_loop(lambda c: (c[1][0] != c[1][1]).any(), step, start)[1][0], True

    monkeypatch.setattr(exact, "_coalesce", until_they_meet)
    monkeypatch.setattr(exact, "_spins", exact._spins.__wrapped__)  # or a cached one would run
    assert p_value(SHORT, exact_states(SHORT)) < FALSE_ALARM
