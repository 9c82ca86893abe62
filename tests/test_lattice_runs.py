"""Lattice models through `sample`: storage, transformations, observables and bad input."""

import pathlib
import re
import runpy
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import jaxmc as mc
from jaxmc import lattice
from jaxmc.lattice import packed, packing
from jaxmc.run.known import recorded
from tests.helpers import LIMIT, ORACLES, assert_independent_mean, quietly
from tests.lattice_cases import (
    GRAPH,
    NORMAL,
    ODD,
    ON_GRAPH,
    POTTS,
    SIGNS,
    enumerated,
    exact_draws,
    plain_bond_sum,
)

slow = pytest.mark.slow
MODEL, ONES = lattice.Ising((8, 8), 0.3), np.ones((8, 8), np.int8)


@slow
@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.float32])
def test_packing_never_shows_and_counts_equal_the_sums_of_the_draws(dtype):
    whole = mc.sample(0, MODEL, ONES.astype(dtype), draws=3000)
    assert isinstance(whole.state, packed.PackedSpins)
    assert (whole.draws.shape, whole.draws.dtype) == ((4, 3000, 8, 8), dtype)
    np.testing.assert_array_equal(whole.state.position, whole.draws[:, -1])
    counts = mc.sample(0, MODEL, ONES.astype(dtype), draws=3000, record=MODEL.sums).draws
    assert counts.bonds.dtype == counts.sites.dtype == np.int32
    np.testing.assert_array_equal(counts.bonds.ravel(), plain_bond_sum(MODEL, whole.draws))
    np.testing.assert_array_equal(counts.sites, whole.draws.sum((2, 3)))
    np.testing.assert_allclose(whole.info.log_density, 0.3 * counts.bonds, rtol=1e-6)


def test_recording_a_measure_unpacks_nothing():
    model = lattice.Ising((1024, 1024), 0.4, 0.1)
    state = jax.eval_shape(lattice.HeatBath().init, model, jnp.ones(model.shape, jnp.int8))
    for read in (lambda x: recorded(model.measure, x), model.log_density_of):
        text = jax.jit(read).lower(state).compile().as_text()
        assert "[1024,1024]" not in text and "u32[16384]" not in text


@slow
def test_16384_squared_runs_at_one_bit_a_spin():
    model = lattice.Ising((16384, 16384), 0.3)
    options = {"chains": 1, "warmup": 60, "draws": 20, "record": model.measure}
    result = quietly(0, model, np.ones(model.shape, np.int8), **options)
    assert sum(x.nbytes for x in jax.tree.leaves(result.state)) <= model.size // 8 + 64
    oracle = ORACLES["ising_kaufman"]["L128"]  # as good as infinite at this temperature
    spread = (oracle["specific_heat_per_site"][0] / model.size) ** 0.5 / model.beta
    assert abs(result.draws["energy"].mean() - oracle["energy_per_site"][0]) < LIMIT * spread


def test_the_layout_wastes_no_bit_on_the_usual_sizes():
    for sides in [(16, 16), (32, 32), (96, 96), (16384, 16384), (16, 16, 16), (4096,)]:
        assert 64 * packing.Packing.of(lattice.Ising(sides, 0.1).geometry).size == np.prod(sides)


def test_storing_more_lattices_than_memory_holds_is_refused():
    model = lattice.Ising((2048, 2048), 0.4)
    with pytest.raises(mc.SamplingError, match=r"GiB.*thin=.*record="):
        mc.sample(0, model, np.ones(model.shape, np.int8), draws=10**6)


@pytest.mark.parametrize(
    ("model", "kernel"),
    [
        (ODD, lattice.RandomSite()),
        (ON_GRAPH, lattice.RandomSite()),
        (POTTS, lattice.SwendsenWang()),
        (NORMAL, lattice.RandomSite()),
        pytest.param(SIGNS, lattice.HeatBath(), marks=slow),
    ],
    ids=lambda x: type(x).__name__,
)
def test_a_scaled_model_scales_the_density_and_shares_its_states(model, kernel):
    @jax.jit
    def densities(factor, position):
        scaled = model.scaled(factor)
        assert type(scaled) is type(model)
        return (
            model(position),
            scaled(position),
            model.log_density_of(kernel.init(scaled, position)),
        )

    for factor in (0.0, 0.3, 2.0):
        own, scaled, of_state = map(float, densities(factor, exact_draws(model, 1)[0]))
        assert (scaled, of_state) == pytest.approx((factor * own, own), abs=1e-5)
    assert model.log_count == (
        None if model is NORMAL else pytest.approx(np.log(len(enumerated(model)[0])))
    )


@slow
def test_a_state_that_passes_between_scaled_models_keeps_a_true_density():
    kernel = lattice.RandomSite(2)
    state = kernel.step(0, ODD, kernel.init(ODD.scaled(0.2), np.ones((3, 3))))[0]
    assert state.log_density == pytest.approx(float(ODD(state.position)), abs=1e-5)


@slow
@pytest.mark.parametrize("kernel", [None, mc.ParallelTempering(betas=[0.5, 1.0])], ids=type)
def test_observables_refuses_a_model_at_another_temperature(kernel):
    model = lattice.Ising((8, 8), 0.3, 0.1)
    result = quietly(0, model, ONES, kernel, draws=100, thin=2, record=model.measure)
    assert lattice.observables(model, result).specific_heat.value > 0
    with pytest.raises(ValueError, match="another beta"):
        lattice.observables(model.replace(beta=0.31), result)


@slow
def test_one_vmap_sweeps_temperatures_and_a_bad_member_spoils_only_itself():
    oracle = ORACLES["ising_kaufman"]

    def run(key, beta):
        model = lattice.Ising((8, 8), beta)
        result = mc.sample(key, model, ONES, draws=10_000, record=model.measure)
        return result.valid, lattice.observables(model, result).energy

    keys = jax.random.split(jax.random.key(0), 5)
    valid, energy = jax.jit(jax.vmap(run))(keys, np.array([*oracle["K"], np.nan]))
    assert valid.tolist() == [True] * 4 + [False] and np.isnan(energy.value[4])
    misses = (energy.value[:4] - np.array(oracle["L8"]["energy_per_site"])) / energy.mcse[:4]
    assert np.abs(misses).max() < LIMIT


@slow
def test_the_gradient_of_the_log_normaliser_from_exact_draws():
    oracle = ORACLES["autologistic_3x3"]

    def log_density(key, alpha, beta):
        model = lattice.Autologistic((3, 3), alpha, beta, False)
        return model(model.draw_exact(key))

    keys = jax.random.split(jax.random.key(0), 8192)
    slopes = jax.jit(jax.vmap(jax.grad(log_density, (1, 2)), (0, None, None)))(keys, 0.1, 0.4)
    assert_independent_mean(np.transpose(slopes), [oracle["mean_M"], oracle["mean_S"]])


@slow
@pytest.mark.parametrize(
    "kernel",
    [
        lattice.HeatBath(),
        lattice.MetropolisSweep(packed=False),
        lattice.RandomSite(),
        lattice.SwendsenWang(),
    ],
    ids=repr,
)
@pytest.mark.parametrize("dtype", [np.int8, np.float32])
def test_64_bit_types(kernel, dtype, x64):
    model = lattice.Ising((8, 8), 0.3)
    result = mc.sample(0, model, ONES.astype(dtype), kernel, chains=8, draws=3000)
    energy = lattice.observables(model, result).energy
    assert result.draws.dtype == dtype
    wanted = ORACLES["ising_kaufman"]["L8"]["energy_per_site"][0]
    assert abs(energy.value - wanted) < LIMIT * energy.mcse


def test_observables_and_their_errors_on_series_with_a_known_time():
    """Each draw repeats the last with probability 0.6, so the time is 2."""
    model, rng, shape = lattice.Ising((4, 4), 0.35), np.random.default_rng(0), (200, 4, 2000)
    states, log_weights = enumerated(model)
    weights = special.softmax(log_weights)
    e, m = -log_weights / 0.35 / 16, np.abs(states.mean((1, 2)))
    fresh = rng.choice(len(states), shape, p=weights)
    last = np.maximum.accumulate((rng.random(shape) > 0.6) * np.arange(shape[-1]), -1)
    picks = np.take_along_axis(fresh, last, -1)
    result = types.SimpleNamespace(
        draws={"energy": e[picks], "abs_magnetization": m[picks]},
        valid=np.ones(200, bool),
        log_weights=None,
        info=mc.Info(),
        evidence=types.SimpleNamespace(digest=None),
    )
    wanted = [
        weights @ e,
        weights @ m,
        16 * 0.35**2 * (weights @ e**2 - (weights @ e) ** 2),
        16 * 0.35 * (weights @ m**2 - (weights @ m) ** 2),
        1 - weights @ m**4 / (3 * (weights @ m**2) ** 2),
    ]
    found = lattice.observables(model, result)
    for (value, error), truth in zip(found[:5], wanted, strict=True):
        assert_independent_mean(value, truth)
        assert_independent_mean(((value - truth) / error) ** 2, 1)
    for value, error in found[5:]:
        # Geyer's sum leans a little high, and the formula for its error is a cautious one.
        assert 0.5 < np.sqrt(np.mean(((value - 2) / error) ** 2)) < 1


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: lattice.Ising((4, 0), 0.3), "shape must be"),
        (lambda: lattice.Ising((2, 2, 2, 2), 0.3), "shape must be"),
        (lambda: lattice.Ising((4.5, 4), 0.3), "shape must be"),
        (lambda: lattice.Ising((2**16, 2**16), 0.3), "bonds, the limit"),
        (lambda: lattice.Ising((4, 4), np.nan), "beta must be finite"),
        (lambda: lattice.Ising((4, 4), [0.3, 0.4]), "beta must be a scalar.*vmap"),
        (lambda: lattice.Ising((4, 4), "hot"), "beta must be real"),
        (lambda: lattice.Ising((4, 4), 0.3, np.ones(4)), "field must be"),
        (lambda: lattice.Ising((4, 4), 0.3, periodic=(True,)), "periodic must be"),
        (lambda: lattice.Ising((4, 4), 0.3, couplings=np.ones((4, 4))), r"shape \(2, 4, 4\)"),
        (lambda: lattice.Ising(GRAPH, 0.3, couplings=np.ones(3)), r"shape \(8,\)"),
        (lambda: lattice.Graph([[0, 0]]), "joins a site to itself"),
        (lambda: lattice.Graph([[0, 5]], size=3), "outside 0 to 2"),
        (lambda: lattice.Graph([[0.0, 1.0]]), "edges must be integers"),
        (lambda: lattice.Potts((4, 4), 1, 0.3), "q must be"),
        (lambda: lattice.Potts((64, 64), 3, 0.3).draw_exact(0), "limited to 4,096 bonds"),
        (lambda: lattice.Potts((4, 4), 3, -0.3).draw_exact(0), "beta >= 0"),
        (lambda: lattice.Autonormal((4, 4), 0.25), "improper"),
        (lambda: lattice.Autonormal((4, 4), 0.1, 0.0), "sigma must be positive"),
        (lambda: lattice.RandomSite(0), "updates must be"),
        (lambda: lattice.HeatBath(packed="yes"), "packed must be"),
        (lambda: MODEL.draw_exact(0, max_sweeps=0), "max_sweeps must be"),
        (lambda: mc.sample(0, MODEL, ONES, args=(1.0,)), "neither args nor constraints"),
    ],
)
def test_bad_arguments_are_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize(
    ("target", "start", "kernel", "message"),
    [
        (MODEL, np.eye(8), None, r"must hold -1 or \+1, but the start has 0.0 at \[0, 1\]"),
        (MODEL, np.eye(8, dtype=bool), None, r"must hold -1 or \+1"),
        (MODEL, ONES * np.nan, None, "has nan"),
        (MODEL, ONES[:4], None, r"shape \(8, 8\); got shape \(4, 8\)"),
        (MODEL, np.stack([ONES] * 4), None, "PerChain"),
        (MODEL, {"spins": ONES}, None, "got a dict"),
        (MODEL, mc.PerChain(np.stack([ONES, 2 * ONES])), None, "Chain 1: Every site"),
        (POTTS, np.full((2, 3), 3), None, "a whole number from 0 to 2"),
        (POTTS.scaled(-1), np.ones((2, 3)), lattice.SwendsenWang(), "beta >= 0"),
        (NORMAL, np.ones((2, 3)), lattice.SwendsenWang(), "needs spins or colours"),
        (POTTS, np.ones((2, 3)), lattice.HeatBath(flip_all=True), "flip_all needs spins"),
        (lambda x: MODEL(x), ONES, lattice.HeatBath(), "got a plain log density"),
    ],
)
def test_bad_starts_and_pairings_are_refused(target, start, kernel, message):
    with pytest.raises(mc.SamplingError, match=message):
        mc.sample(0, target, start, kernel)


def test_coupling_from_the_past_that_does_not_coalesce_says_so():
    with pytest.raises(mc.SamplingError, match=r"did not coalesce within 64 sweeps.*keep the key"):
        lattice.Ising((5, 5), 2.0, 0.01).draw_exact(0, max_sweeps=64)


@slow
def test_an_ordered_lattice_gives_up_by_default_and_a_traced_failure_is_no_state():
    model = lattice.Ising((64, 64), 0.6)
    with pytest.raises(mc.SamplingError, match="did not coalesce"):
        model.draw_exact(0)
    draw, succeeded = jax.jit(lambda key: model.try_draw_exact(key, 16))(0)
    assert not succeeded and model(draw) == -np.inf


def run_example(capsys, **options):
    path = pathlib.Path(__file__).parents[1] / "examples" / "ising_transition.py"
    example = runpy.run_path(str(path))
    example["main"](**options)
    return example, capsys.readouterr().out


@slow
def test_the_example_finds_the_critical_point(capsys, tmp_path):
    pytest.importorskip("matplotlib")
    _, text = run_example(capsys, path=tmp_path / "transition.png")
    beta, error = map(float, re.findall(r"cross at (\S+) ± (\S+);", text)[-1])
    assert error < 1e-3 and abs(beta - ORACLES["ising_onsager_yang"]["K_c"]) < LIMIT * error
    assert (tmp_path / "transition.png").stat().st_size > 10_000


@pytest.mark.slow
def test_the_example_at_a_small_size(capsys):
    example, text = run_example(capsys, sides=(8,), draws=2000)
    energy, error = map(float, re.search(r"0\.300 +(\S+) ± (\S+)", text).groups())
    kaufman, yang = ORACLES["ising_kaufman"], ORACLES["ising_onsager_yang"]
    assert abs(energy - kaufman["L8"]["energy_per_site"][0]) < LIMIT * error
    infinite = example["onsager_energy"](np.array([0.3, 0.5]))
    np.testing.assert_allclose(infinite, kaufman["L128"]["energy_per_site"][::3])
    np.testing.assert_allclose(example["yang_magnetization"](np.array(yang["K"])), yang["m"])


@slow
@pytest.mark.parametrize(
    ("side", "kernel"),
    [
        (32768, None),
        (2048, lattice.MetropolisSweep()),
        (63, None),
        (64, lattice.SwendsenWang()),
        (64, lattice.RandomSite()),
    ],
    ids=repr,
)
def test_a_whole_run_lowers_for_cuda(side, kernel):
    def run(beta, spins):
        model = lattice.Ising((side, side), beta)
        return mc.sample(0, model, spins, kernel, chains=1, record=model.measure).draws

    traced = jax.jit(run).trace(0.4, jax.ShapeDtypeStruct((side, side), jnp.int8))
    assert "stablehlo.while" in traced.lower(lowering_platforms=("cuda",)).as_text()
