"""Flat histograms on lattices: the choice of update, its law, and densities of states."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import jaxmc as mc
from examples import flat_ising
from jaxmc import lattice
from jaxmc.lattice import flat_updates
from jaxmc.lattice.flat_flows import log_mass_from_flows
from jaxmc.lattice.flat_sweep import BiasedSweep
from jaxmc.testing import check_invariance
from tests.flat_cases import CASES, FROZEN, THETA, bond_sums, lattice_members
from tests.helpers import LIMIT, ORACLES, assert_mean, causes, quietly
from tests.lattice_cases import GRAPH, ODD, POTTS, SIGNS, enumerated
from tests.test_flat_runs import KERNELS, assert_masses

SMALL = lattice.Ising((4, 4), 0.0)
WARM = lattice.Ising((4, 4), 0.4)
DOS = ORACLES["ising_dos_4x4"]


def beale(side):
    """The exact mass of each level at infinite temperature, as logs."""
    log_g = np.array(ORACLES[f"ising_log_dos_{side}x{side}"]["log_g"], float)
    return np.where(np.isnan(log_g), -np.inf, log_g) - side**2 * np.log(2)


def small_masses():
    return np.bincount((np.array(DOS["energy"]) + 32) // 4, DOS["count"]) / 2**16


def by_level(kind, model, inner=None, **settings):
    edges = np.arange(-2 * model.size, 2 * model.size, 4)
    return kind(inner, edges=edges, by=model.bond_sum, **settings)


@pytest.mark.parametrize(
    ("model", "by", "is_local"),
    [
        (SMALL, SMALL.bond_sum, True),
        (SMALL, WARM.bond_sum, True),
        (SMALL, lambda x: -SMALL.bond_sum(x) / 16, True),
        (WARM, None, True),
        (WARM, WARM.magnetization, True),
        (POTTS, POTTS.energy, True),
        (SIGNS, SIGNS.bond_sum, True),
        (SIGNS, None, False),
        (SIGNS, SIGNS.replace(couplings=-SIGNS.couplings).bond_sum, False),
        (SMALL, lattice.Ising((4, 4), 0.0, periodic=False).bond_sum, False),
        (SMALL, lambda x: SMALL.bond_sum(x) + x[0, 0], False),
        (SMALL, lambda x: SMALL.bond_sum(x * x[0]), False),
        (SMALL, lambda x: 1.0, False),
        (ODD, ODD.bond_sum, False),
    ],
)
def test_the_local_update_is_chosen_only_if_one_sum_decides_the_bin(model, by, is_local):
    kernel = mc.WangLandau(edges=[0], by=by).resolved(model, np.ones(model.shape, int)).kernel
    assert type(kernel) is (BiasedSweep if is_local else mc.Entrywise)


def test_exact_flows_give_the_exact_density_of_states():
    states = enumerated(SMALL)[0]
    around = sum(np.roll(states, step, axis) for step in (-1, 1) for axis in (1, 2))
    levels, jumps = (states * around).sum((1, 2)) // 8 + 8, -states[:, 0, 0] * around[:, 0, 0] // 2
    flows = np.zeros((17, 5))
    np.add.at(flows, (levels, jumps + 2), 1)
    flows[:, 2] = flows.sum(1)
    rough = np.where(small_masses() > 0, 0, -np.inf)[None]
    bins, values = np.arange(17), np.arange(-32, 33, 4)

    def solved(flows, bins=bins, is_mirrored=False):
        return log_mass_from_flows(rough, flows[None], bins, values, 0.3, is_mirrored)[0]

    exact = small_masses() * np.exp(0.3 * values)
    assert_allclose(special.softmax(solved(flows)), exact / exact.sum(), rtol=1e-9)
    half = flows * (values >= 0)[:, None]
    assert_allclose(special.softmax(solved(half, is_mirrored=True)), exact / exact.sum(), rtol=1e-9)
    cut_off = flows * (np.arange(5) != 4)
    for unusable in (solved(half), solved(cut_off), solved(flows, bins // 2)):
        assert (unusable == rough[0]).all()


@pytest.mark.slow
def test_the_example_gives_beales_density_of_states(capsys):
    result, exact = flat_ising.main(side=8, thin=1), beale(8)
    assert type(result.kernel.kernel) is BiasedSweep
    found, error, full = (
        result.estimates["log_bin_mass"],
        result.estimates["log_bin_mass_mcse"],
        exact > -np.inf,
    )
    assert (found[~full] == -np.inf).all()
    assert np.abs(found[full] - exact[full]).mean() < LIMIT * error[full].mean() < 0.015
    assert_mean(result, [0, 128], lambda bonds: jnp.stack([bonds, bonds**2]))
    kaufman = ORACLES["ising_kaufman"]
    assert_allclose(flat_ising.kaufman_log_z(8, kaufman["K"]), kaufman["L8"]["log_z"], rtol=1e-8)
    assert "60.142" in capsys.readouterr().out


def test_a_start_that_is_no_state_is_refused():
    with pytest.raises(mc.SamplingError, match="-1 or \\+1"):
        mc.sample(0, SMALL, np.zeros((4, 4)), by_level(mc.WangLandau, SMALL))


def spin_sums(states):
    return states.reshape(len(states), -1).sum(1)


ON_GRAPH = lattice.Autologistic(GRAPH, 0.2, 0.4)
OPEN = lattice.Ising((2, 3), 0.4, periodic=False)
RING = lattice.Ising(6, 0.0)
FROZEN_CASES = {
    "signs, a field and three colours": (SIGNS, SIGNS.bond_sum, bond_sums(SIGNS), [-4, 0, 6]),
    "Potts": (POTTS, POTTS.bond_sum, bond_sums(POTTS), [3, 5, 8]),
    "the spin sum, with real couplings": (ODD, ODD.spin_sum, spin_sums, [-3, 1, 3]),
    "a graph": (ON_GRAPH, ON_GRAPH.bond_sum, bond_sums(ON_GRAPH), [-2, 0, 4]),
    "the energy": (OPEN, None, lambda x: -0.4 * bond_sums(OPEN)(x), [-2, -1, 0]),
    "a ring": (RING, RING.bond_sum, bond_sums(RING), [-6, -2, 2]),
    "density calls": (ODD, ODD.bond_sum, bond_sums(ODD), [-3, 0, 3]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FROZEN_CASES)
def test_a_frozen_bias_is_left_invariant(name):
    model, by, value, edges = FROZEN_CASES[name]
    kernel = mc.SAMC(edges=edges, by=by, log_constants=THETA, **FROZEN).resolved(
        model, np.ones(model.shape)
    )
    assert (type(kernel.kernel) is BiasedSweep) == (name != "density calls")
    check_invariance(0, kernel, model, lattice_members(model, value, edges, THETA), steps=5)


@pytest.mark.slow
def test_accepting_a_colour_all_at_once_is_caught(monkeypatch):
    def at_once(first, count, decide, path):
        ends = [decide(site, path)[site + 1] for site in range(first, count)]
        return path.at[1:].add(jnp.cumsum(jnp.stack(ends) - path[0], 0))

    wrong_lax = types.SimpleNamespace(**vars(jax.lax) | {"fori_loop": at_once})
    monkeypatch.setattr(flat_updates, "lax", wrong_lax)
    with pytest.raises(AssertionError, match="does not leave the target invariant"):
        check_invariance(0, *CASES["WangLandau on spins in a field"])


@pytest.mark.slow
@pytest.mark.parametrize("kind", KERNELS)
def test_every_method_counts_the_states_of_4x4(kind):
    start, kernel = np.ones((4, 4), np.int8), by_level(kind, SMALL, walkers=8)
    result = mc.sample(0, SMALL, start, kernel, chains=16, thin=4, record=SMALL.bond_sum)
    assert_masses(result, small_masses(), 0.02)
    # Another temperature needs its Boltzmann factor on top of the weights.
    warm = result.replace(log_weights=result.log_weights + 0.4 * result.draws)
    assert_mean(warm, ORACLES["ising_kaufman"]["L4"]["energy_per_site"][1], lambda x: -x / 16)


def flip_one(key, spins):
    return spins.ravel().at[jax.random.randint(key, (), 0, 16)].multiply(-1).reshape(4, 4)


@pytest.mark.slow
def test_the_error_of_halving_saturates_and_that_of_one_over_t_does_not():
    errors, full = {}, small_masses() > 0
    for schedule in ("halving", "1/t"):
        kernel = by_level(
            mc.WangLandau, SMALL, mc.MetropolisHastings(flip_one), schedule=schedule, walkers=1
        )
        result = quietly(
            0,
            SMALL,
            np.ones((4, 4), np.int8),
            kernel,
            chains=8,
            warmup=0,
            thin=4000,
            record=SMALL.bond_sum,
        )
        assert "weights_not_converged" not in causes(result)
        found = special.log_softmax(np.asarray(result.state.learning.log_constants)[:, full], 1)
        errors[schedule] = np.abs(found - np.log(small_masses()[full])).max(1).mean()
    assert errors["1/t"] < 0.03 and errors["halving"] > 4 * errors["1/t"]


@pytest.mark.slow
@pytest.mark.parametrize("name", list(FROZEN_CASES)[:6])
def test_the_mass_of_every_level_under_jit(name):
    model, by, value, _ = FROZEN_CASES[name]
    states, logs = enumerated(model)
    levels, bins = np.unique(value(states), return_inverse=True)
    kernel = mc.WangLandau(edges=(levels[1:] + levels[:-1]) / 2, by=by, walkers=8)
    result = jax.jit(lambda key: mc.sample(key, model, states[0], kernel, chains=16))(1)
    assert type(result.kernel.kernel) is BiasedSweep
    assert_masses(result, np.bincount(bins, special.softmax(logs)), 0.03)
    assert_mean(result, special.softmax(logs) @ spin_sums(states), jnp.sum)


@pytest.mark.slow
@pytest.mark.parametrize(("side", "most"), [(16, 0.01), (32, 0.03)])
def test_larger_densities_of_states(side, most):
    model, exact = lattice.Ising((side, side), 0.0), beale(side)
    start, kernel = np.ones(model.shape, np.int8), by_level(mc.WangLandau, model)
    found = mc.sample(0, model, start, kernel, thin=4, record=model.bond_sum).estimates[
        "log_bin_mass"
    ]
    full = exact > -np.inf
    assert (found[~full] == -np.inf).all() and np.abs(found[full] - exact[full]).mean() < most
