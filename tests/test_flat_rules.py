"""The updates of the weights against their textbook forms, the bins, and bad settings."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import jaxmc as mc
from jaxmc.diagnostics import thermodynamics
from jaxmc.kernels.flat import report
from jaxmc.kernels.flat.biased import Biased
from jaxmc.kernels.flat.learning import Learning, Sum
from tests.helpers import ORACLES, normal

EDGES = [0, 1, 2]
FREQUENCIES = np.array([0.4, 0.3, 0.2, 0.1])
KERNELS = [mc.Multicanonical, mc.WangLandau, mc.GeneralizedWangLandau, mc.SAMC]


def followed(kernel, bins):
    """What one walker has learned after each of these visits."""

    def step(learning, bin):
        learning = kernel.learned(learning, jax.nn.one_hot(bin, kernel.bins))
        learning = learning.replace(bias=kernel.bias(learning.log_constants))
        return learning, learning

    first = Learning.first(jnp.zeros(kernel.bins), kernel.first_stage(1), 1)
    first = first.replace(bias=kernel.bias(first.log_constants))
    return jax.device_get(jax.jit(lambda: jax.lax.scan(step, first, bins)[1])())


def centred(x):
    return x - x.mean(-1, keepdims=True)


def test_samc_follows_its_formula():
    bins, t = np.random.default_rng(0).choice(3, 3000), np.arange(1, 3001)
    history = followed(mc.SAMC(edges=EDGES, frequencies=FREQUENCIES, t0=20, xi=0.8), bins)
    gains = 20 / np.maximum(20, t**0.8)
    theta = np.cumsum(gains[:, None] * (np.eye(4)[bins] - FREQUENCIES), 0)
    assert_allclose(centred(history.log_constants), centred(theta), atol=2e-4)
    assert np.abs(history.log_constants[-1, :3].mean()) < 2  # no drift, although a bin is empty


@pytest.mark.parametrize("rho", [0.0, 0.7])
def test_generalized_wang_landau_follows_its_formula(rho):
    bins = np.random.default_rng(1).choice(4, 60)
    history = followed(mc.GeneralizedWangLandau(edges=EDGES, rho=rho), bins)
    weights = np.cumsum(rho ** np.arange(4))
    for bin in bins:
        weights[bin:] += (np.e - 1) * rho ** np.arange(4 - bin) * weights[bin]
    assert_allclose(centred(history.bias[-1]), centred(np.log(weights)), atol=1e-4)


def test_multicanonical_changes_its_weights_only_between_stages():
    bins = np.random.default_rng(2).choice(3, 130, p=[0.7, 0.2, 0.1])
    history = followed(mc.Multicanonical(edges=EDGES, stage_length=20, growth=2), bins)
    # The first stage finds bins, so the second is no longer.
    assert_array_equal(np.flatnonzero(np.diff(history.log_constants[:, 0])) + 2, [20, 40, 80])
    stages = np.split(bins, [20, 40, 80])[:3]
    theta = sum(np.log(np.bincount(stage, minlength=4) + 1) for stage in stages)
    assert_allclose(centred(history.log_constants[-1]), centred(theta), atol=1e-5)


def test_the_gain_halves_until_it_meets_one_over_t_and_restarts_at_a_new_bin():
    kernel = mc.WangLandau(edges=EDGES)
    history = followed(kernel, np.append(np.arange(20_000) % 3, 3))
    gains = kernel.gain(history)
    assert_array_equal(np.unique(gains[:1000]), 2.0 ** np.arange(-5, 1))
    assert_allclose(gains[5000:-1], 3 / (np.arange(5000, 20_000) - 1), rtol=1e-5)
    assert gains[-1] == 1


def test_halving_waits_for_a_flat_histogram_and_ends_at_the_final_gain():
    kernel = mc.WangLandau(edges=[0], schedule="halving", final_gain=0.01)
    lopsided, even = np.arange(1000) % 3 // 2, np.arange(4000) % 2
    history = followed(kernel, np.append(lopsided, even))
    assert history.stage[999] == 1 and history.stage[-1] == 2.0**-7
    assert kernel.gain(history)[-1] == 0


def test_a_bin_that_only_the_start_lay_in_does_not_hold_up_the_gain():
    kernel = mc.WangLandau(edges=EDGES)
    history = followed(kernel, np.append(3, np.arange(30_000) % 3))
    assert kernel.is_settled(history)[-1] and history.live[-1].tolist() == [True] * 3 + [False]


def test_float32_keeps_gains_far_below_its_spacing():
    def total(start):
        return jax.lax.fori_loop(0, 10**5, lambda _, x: x.plus(jnp.float32(1e-6)), Sum.of(start))

    assert_allclose(jax.jit(total)(jnp.float32(700)).value, 700.1, atol=1e-4)


@pytest.mark.parametrize("count", [1, 7, 8])
def test_bins_are_closed_above(count):
    edges = np.sort(np.random.default_rng(count).normal(size=count)).astype("f")
    values = np.concatenate([edges, np.nextafter(edges, 9), [-np.inf, np.inf, np.nan]], dtype="f")
    found = jax.jit(Biased.bin_of)(Biased(mc.Target(normal), edges=edges), values)
    assert_array_equal(found, [*np.searchsorted(edges, values[:-1]), count + 1])


HEALTHY = {
    "log_bin_mass_mcse": np.array([0.01, 0.02, 0.0]),
    "visit_frequencies": np.array([0.45, 0.55, 0.0]),
    "wanted_frequencies": np.array([0.5, 0.5, 0.0]),
    "is_settled": True,
}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({}, None),
        ({"log_bin_mass_mcse": np.full(3, np.nan)}, None),
        (
            {"log_bin_mass_mcse": np.array([0, 0, np.inf])},
            "some chains have reached bin 2, (1, inf]",
        ),
        ({"log_bin_mass_mcse": np.array([0, 0.4, 0])}, "error is 0.40 for the log mass of bin 1"),
        ({"visit_frequencies": np.array([0.1, 0.8, 0.1])}, "20% of the wanted visits to bin 0"),
        ({"is_settled": False}, "still going on"),
    ],
)
def test_findings(change, words):
    found = [problem.message for problem in report.findings(HEALTHY | change, np.arange(2))]
    assert found == [] if words is None else words in found[0]


@pytest.mark.parametrize("kind", KERNELS)
@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"edges": [0, 2, 1]}, r"sorted.*edges\[1\] is 2 and edges\[2\] is 1"),
        ({"edges": [0, 0]}, "strictly increasing"),
        ({"edges": [0, np.nan]}, "edges.*NaN"),
        ({"edges": []}, "edges"),
        ({"edges": 3.0}, "edges"),
        ({"edges": ["low"]}, "edges"),
        ({"by": 3}, "by must be a function"),
        ({"walkers": 0}, "walkers"),
        ({"log_constants": [0, 0, 0]}, "each of the 4 bins"),
        ({"log_constants": [0, 0, 0, np.inf]}, "log_constants must be finite"),
        ({"kernel": mc.RandomWalk}, "takes a kernel"),
        ({"kernel": mc.Gibbs({0: mc.Conditional(print)})}, "Conditional"),
        ({"kernel": mc.SAMC(edges=[0])}, "one position"),
        ({"kernel": mc.lattice.HeatBath()}, "HeatBath cannot run.*checkerboard"),
        ({"kernel": mc.Compose(mc.lattice.SwendsenWang())}, "couples all sites"),
    ],
)
def test_bad_shared_settings(kind, settings, words):
    with pytest.raises(ValueError, match=words):
        kind(**{"edges": EDGES} | settings)


@pytest.mark.parametrize(
    ("kind", "settings", "words"),
    [
        (mc.SAMC, {"frequencies": [0.3] * 4}, "must sum to 1; they sum to 1.2"),
        (mc.WangLandau, {"frequencies": [0.5, 0.5, 0, 0]}, "frequencies must be positive"),
        (mc.WangLandau, {"frequencies": [0.5, 0.5]}, "each of the 4 bins"),
        (mc.WangLandau, {"schedule": "1/n"}, "schedule"),
        (mc.WangLandau, {"flatness": 1.0}, "flatness"),
        (mc.WangLandau, {"final_gain": 0}, "final_gain"),
        (mc.SAMC, {"t0": 1}, "t0"),
        (mc.SAMC, {"xi": 0.5}, "xi"),
        (mc.SAMC, {"xi": 1.1}, "xi"),
        (mc.GeneralizedWangLandau, {"rho": -0.1}, "rho"),
        (mc.Multicanonical, {"stage_length": 0.5}, "stage_length"),
        (mc.Multicanonical, {"growth": 0.9}, "growth"),
    ],
)
def test_bad_settings(kind, settings, words):
    with pytest.raises(ValueError, match=words):
        kind(edges=EDGES, **settings)


@pytest.mark.parametrize(
    ("by", "words"),
    [(lambda x: np.nan, "NaN at the start"), (lambda x: x, "by must return a scalar")],
)
def test_bad_values_at_the_start(by, words):
    with pytest.raises(mc.SamplingError, match=words):
        mc.sample(0, normal, np.zeros(2), mc.SAMC(edges=EDGES, by=by))


@pytest.mark.parametrize("side", [4, 8, 16, 32])
def test_thermodynamics_from_beale_agree_with_kaufman(side):
    size, exact = side**2, ORACLES["ising_kaufman"][f"L{side}"]
    if side == 4:
        energies, log_g = (
            ORACLES["ising_dos_4x4"]["energy"],
            np.log(ORACLES["ising_dos_4x4"]["count"]),
        )
    else:
        log_g = np.array(ORACLES[f"ising_log_dos_{side}x{side}"]["log_g"], float)
        energies = np.where(np.isnan(log_g), np.nan, np.arange(-2 * size, 2 * size + 1, 4))
        log_g = np.where(np.isnan(log_g), -np.inf, log_g)
    inputs = (
        log_g - special.logsumexp(log_g),
        energies,
        ORACLES["ising_kaufman"]["K"],
        size * np.log(2),
    )
    runs = [(thermodynamics, 1e-7)] + [(jax.jit(thermodynamics), 2e-4)] * (side == 32)
    for function, tolerance in runs:
        found = function(*map(np.asarray, inputs))
        assert_allclose(found.log_normalizer, exact["log_z"], rtol=tolerance)
        assert_allclose(found.energy / size, exact["energy_per_site"], rtol=tolerance)
        assert_allclose(found.specific_heat / size, exact["specific_heat_per_site"], rtol=tolerance)
    entropy = thermodynamics(log_g, energies, [0, 50]).entropy
    assert_allclose(entropy, [size * np.log(2), np.log(2)], rtol=1e-7)


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        (([0, 0], [1], 1), "one entry for each bin"),
        (([0, np.nan], [1, 2], 1), "log_g"),
        (([-np.inf], [1], 1), "log_g"),
        (([0, 0], [1, np.inf], 1), "energies"),
        (([0, 0], [1, 2], np.inf), "beta"),
    ],
)
def test_bad_thermodynamics(inputs, words):
    with pytest.raises(ValueError, match=words):
        thermodynamics(*inputs)
