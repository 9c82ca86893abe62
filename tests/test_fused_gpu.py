"""The Pallas kernel: lowered for CUDA and interpreted anywhere, and run where there is a GPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmc as mc
from jaxmc.run import fused
from jaxmc.run.advance import advance
from jaxmc.run.fused import launch
from jaxmc.run.fused.support import LEAST_JAX
from tests import test_fused_arrays as arrays
from tests import test_fused_numbers as numbers
from tests.cases import ON_SKEWED, SKEWED
from tests.fused_cases import (
    EFFECTS,
    POSITIVE_TAU,
    REQUIRED,
    SCHOOLS,
    assert_reference_posterior,
    assert_same_chunk,
    case_arguments,
    chunk_arguments,
    launched,
    on_threads,
    schools,
    schools_starts,
)
from tests.helpers import LIMIT, assert_skewed, quietly, skewed, skewed_misfit

pytestmark = pytest.mark.skipif(
    jax.__version_info__ < LEAST_JAX, reason="the kernel needs the Mosaic GPU of JAX 0.11.2"
)
on_gpu = pytest.mark.skipif(bool(fused.why_not_here()), reason=str(fused.why_not_here()))
KERNELS = {
    "RandomWalk": mc.RandomWalk(0.5),
    "MALA": mc.MALA(0.5),
    "HMC": mc.HMC(0.3, 8),
    "NUTS": mc.NUTS(0.3),
    "Slice": mc.Slice(2.0),
    "ParallelTempering": mc.ParallelTempering(mc.RandomWalk(0.5), betas=[0.3, 0.6, 1.0]),
}


def launches(function, *args):
    """How many Mosaic GPU kernels are in the function when it is lowered for CUDA."""
    text = jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()
    return text.count("stablehlo.custom_call @mosaic_gpu")


@pytest.mark.parametrize("name", KERNELS)
def test_a_chunk_lowers_to_one_kernel(name):
    args = chunk_arguments(KERNELS[name], SCHOOLS, schools_starts(130))
    assert launches(fused.advance, *args) == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", REQUIRED)
def test_other_kernels_lower(name):
    assert launches(fused.advance, *case_arguments(name, 5)) == 1


def test_every_operation_lowers():
    def on_numbers(x, i, *_):
        floats = [row[0](x[0]) for row in numbers.FUNCTIONS.values()]
        floats += [jnp.round(x[0]), x[0] % x[1], jnp.nextafter(x[0], x[1]), jax.lax.erf(x[0])]
        integers = [
            op(k, k + 1)
            for k in (i, i.astype("u4"), x[0].astype("u4"), x[0].astype("i4"))
            for op in (jnp.floor_divide, jnp.mod, jnp.right_shift, jnp.maximum, jnp.less)
        ]
        return floats, integers, jax.lax.clz(i), abs(i), -i, ~(i > 0)

    def all_of(*args):
        tables = arrays.MOVES | arrays.ARITHMETIC | arrays.CONTROL
        return [function(*args) for function in (*tables.values(), on_numbers)]

    args = [arrays.X, arrays.PLACES], [arrays.MATRIX, arrays.GROUPS]
    assert launches(functools.partial(launched, all_of), *args) == 1


def fit_schools(backend, key, y, **options):
    options |= {"args": (y, EFFECTS[1]), "constraints": POSITIVE_TAU, "backend": backend}
    start = {"mu": 0.0, "tau": 1.0, "z": np.zeros(8)}
    return mc.sample(key, schools, start, mc.NUTS(), **options)


def test_a_vmap_of_whole_runs_lowers_to_one_kernel(monkeypatch):
    monkeypatch.setattr(fused, "why_not_here", lambda: None)
    fits = jax.vmap(lambda key, y: fit_schools("fused", key, y).draws)
    assert launches(fits, np.arange(50), np.zeros((50, 8), "f")) == 1


def test_the_kernel_in_interpret_mode_gives_the_draws_of_xla(monkeypatch):
    """That mode cannot tell a block's threads apart, so here a block is one thread."""
    from jax.experimental.pallas import mosaic_gpu

    from jaxmc.run.fused import mosaic

    class Interpreted:
        bind = staticmethod(mosaic.run_on_gpu)

    monkeypatch.setattr(launch, "threads", Interpreted)
    monkeypatch.setattr(mosaic, "BLOCK", 1)
    monkeypatch.setattr(mosaic, "thread_in_block", lambda: 0)
    monkeypatch.setattr(mosaic, "store_own", lambda place, value: place.set(value))

    def two_fits(loop, job, *args):
        return jax.vmap(lambda seed: loop(job.replace(seed=seed), *args))(
            jnp.stack([job.seed, ~job.seed])
        )

    args = chunk_arguments(mc.NUTS(0.6, max_depth=8), skewed, SKEWED[:2], steps=2, thin=1)
    with mosaic_gpu.force_gpu_interpret_mode():
        found = jax.block_until_ready(jax.jit(functools.partial(two_fits, fused.advance))(*args))
    assert_same_chunk(found, jax.jit(functools.partial(two_fits, advance))(*args))


@on_gpu
def test_operations_on_a_gpu(monkeypatch):
    def on_device(*args, **options):
        return jax.device_get(on_threads(*args, **options, strictly=False))

    for module in (arrays, numbers):
        monkeypatch.setattr(module, "on_threads", on_device)
    for name in numbers.FUNCTIONS:  # a GPU's own exp, sin and atan2 are off by up to three
        assert np.abs(numbers.roundings(name)).max() < 8, name
    for dtype in (np.int32, np.uint32):
        numbers.test_integers_come_out_as_in_xla(dtype)
    for table in (arrays.MOVES, arrays.ARITHMETIC, arrays.CONTROL):
        arrays.test_operations_agree_with_xla(table)
    arrays.test_densities_and_their_gradients_agree_with_xla(arrays.COMMON)
    arrays.test_constraints_and_their_gradients_agree_with_xla()


@on_gpu
@pytest.mark.parametrize("chains", [1, 130, 1000])
@pytest.mark.parametrize("name", KERNELS)
def test_a_chunk_on_a_gpu_is_the_same_as_from_xla(name, chains):
    args = chunk_arguments(KERNELS[name], SCHOOLS, schools_starts(chains))
    assert_same_chunk(jax.jit(fused.advance)(*args), jax.jit(advance)(*args), share=0.99)


@on_gpu
@pytest.mark.parametrize("name", ON_SKEWED)
def test_a_gpu_keeps_the_target(name):
    starts = SKEWED[:16_001]
    options = {"warmup": 0, "draws": 1, "thin": 20, "backend": "fused"}
    draws = quietly(1, skewed, mc.PerChain(starts), ON_SKEWED[name], **options).draws[:, 0]
    assert (draws != starts).any(1).mean() > 0.8
    assert skewed_misfit(draws) < LIMIT


@on_gpu
@pytest.mark.parametrize("chains", [5, 1000])
def test_a_gpu_tunes_itself_and_finds_the_moments(chains):
    assert_skewed(quietly(0, skewed, np.zeros(2), chains=chains, backend="fused"))


@on_gpu
@pytest.mark.parametrize("name", ["eight_schools", "low_dim_gauss_mix", "garch11", "arK"])
def test_reference_posterior_on_a_gpu(name):
    assert_reference_posterior(name)


@on_gpu
def test_a_vmap_of_whole_runs_on_a_gpu():
    def means(backend):
        def fit(key, y):
            result = fit_schools(backend, key, y)
            return result.mean()["mu"], result.mcse()["mu"]

        return jax.jit(jax.vmap(fit))(np.arange(50), EFFECTS[0] + np.arange(50.0)[:, None] / 5)

    (found, error), (expected, other_error) = means("fused"), means("xla")
    assert np.all(np.abs(found - expected) < LIMIT * np.hypot(error, other_error))
