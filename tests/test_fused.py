"""The fused back end without a GPU: the same draws as XLA, and the choice between the two."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmc as mc
from jaxmc.core.tuner import Tuner
from jaxmc.run import backend, fused
from jaxmc.run.advance import advance
from jaxmc.run.batch import Job
from jaxmc.run.fused import launch, special, support
from tests.cases import CASES, ON_SKEWED, SKEWED
from tests.fused_cases import (
    EFFECTS,
    POSITIVE_TAU,
    REQUIRED,
    SCHOOLS,
    StrictThreads,
    assert_reference_posterior,
    assert_same_chunk,
    case_arguments,
    cheaply,
    chunk_arguments,
    launched,
    mapped_program,
    schools,
    schools_starts,
)
from tests.helpers import LIMIT, assert_skewed, normal, quietly, skewed, skewed_misfit

slow = pytest.mark.slow
START = {"mu": 0.0, "tau": 1.0, "z": np.zeros(8)}


@pytest.fixture
def anywhere(monkeypatch):
    """Lets the back end run on this device: on a CPU, its threads take turns in plain JAX."""
    monkeypatch.setattr(fused, "why_not_here", lambda: None)


@pytest.fixture
def strictly(monkeypatch):
    monkeypatch.setattr(launch, "threads", StrictThreads)


def fused_chunk(*args):
    return cheaply(lambda *args: fused.advance(*args), *args)  # a new function is traced anew


@pytest.mark.parametrize(
    "name", [name if name == "Compose" else pytest.param(name, marks=slow) for name in CASES]
)
def test_a_chunk_is_the_same_as_from_xla(name, strictly):
    args = job, tuner, states, *_ = case_arguments(name, 21)
    if name not in REQUIRED and (obstacle := fused.survey(job, tuner.kernel, states).obstacle):
        pytest.skip(obstacle)
    assert_same_chunk(fused_chunk(*args), cheaply(advance, *args))


def test_nuts_in_plain_jax_with_a_record_and_a_chunk_that_starts_and_ends_within_rows():
    kernel = mc.NUTS(0.3, max_depth=8)
    *args, start, stop = chunk_arguments(kernel, skewed, SKEWED[:3], 9, 3, lambda x: x[0] > x)
    args = (*args, start + 1, stop - 1)
    found, expected = fused_chunk(*args), cheaply(advance, *args)
    assert_same_chunk(found, expected)
    assert len(np.unique(found.rows[1].tree_depth)) > 1


@slow
@pytest.mark.parametrize(
    "kernel", [mc.RandomWalk(0.5), mc.HMC(0.3, 8), mc.NUTS(0.3), mc.Slice(2.0)]
)
def test_eight_schools_in_plain_jax(kernel):
    args = chunk_arguments(kernel, SCHOOLS, schools_starts(130))
    assert_same_chunk(fused_chunk(*args), cheaply(advance, *args), share=0.99)


@slow
def test_nuts_on_a_ladder(strictly):
    args = chunk_arguments(mc.ParallelTempering(mc.NUTS(0.5), betas=[0.5, 1]), skewed, SKEWED[:9])
    assert_same_chunk(fused_chunk(*args), cheaply(advance, *args))


@slow
def test_a_wrong_decomposition_would_be_noticed(strictly, monkeypatch):
    monkeypatch.setattr(special, "_log1p_rest", lambda x: 0 * x - 0.5)
    args = chunk_arguments(mc.HMC(0.3, 8), SCHOOLS, schools_starts(21))
    with pytest.raises(AssertionError):
        assert_same_chunk(fused_chunk(*args), cheaply(advance, *args))


def test_nested_vmaps_share_one_launch(strictly):
    def scaled(x, a, b):
        return launched(lambda x, a, b, c: x * a + b @ c, [x], [a, b, jnp.arange(2.0)])[0]

    x, a, b = np.float32([1, 2, 3]), np.float32([2, 3, 4, 5]), np.eye(5, 2, dtype="f")
    both = jax.vmap(jax.vmap(scaled, (None, 0, None)), (None, None, 0))
    np.testing.assert_allclose(cheaply(both, x, a, b), x * a[:, None] + b[:, 1:, None])
    assert str(jax.make_jaxpr(both)(x, a, b)).count("pure_callback") == 1


def test_programs_are_equal_if_they_do_the_same():
    x = np.ones((3, 2), "f")
    first, again, other = (mapped_program(lambda x, c=c: x * c, [x], [])[0] for c in (2, 2, 3))
    assert first == again != other
    assert hash(first) == hash(again)


def test_sample_tunes_and_draws_as_with_xla(anywhere):
    found, expected = (
        quietly(
            0, skewed, mc.PerChain(SKEWED[:5]), kernel, warmup=12, draws=9, thin=2, backend=name
        )
        for kernel in [mc.RandomWalk(metric=ON_SKEWED["MALA"].metric)]
        for name in ("fused", "xla")
    )
    assert (found.backend.name, expected.backend.name) == ("fused", "xla")
    assert_same_chunk(*((r.draws, r.info, r.kernel, r.state) for r in (found, expected)))


@slow
@pytest.mark.parametrize("name", ["RandomWalk", "MALA", "HMC", "NUTS", "Slice", "Gibbs by index"])
def test_sample_keeps_the_target(name, anywhere):
    starts = SKEWED[:16_001]
    options = {"warmup": 0, "draws": 1, "thin": 20, "backend": "fused"}
    draws = quietly(1, skewed, mc.PerChain(starts), ON_SKEWED[name], **options).draws[:, 0]
    assert (draws != starts).any(1).mean() > 0.8
    assert skewed_misfit(draws) < LIMIT


@slow
@pytest.mark.parametrize(
    ("kernel", "chains"),
    [
        (None, 5),
        (None, 300),
        (mc.RandomWalk(), 9),
        (mc.HMC(), 9),
        (mc.ParallelTempering(mc.MALA(), rungs=3), 9),
    ],
)
def test_sample_tunes_itself_and_finds_the_moments(kernel, chains, anywhere):
    assert_skewed(quietly(0, skewed, np.zeros(2), kernel, chains=chains, backend="fused"))


@slow
@pytest.mark.parametrize("name", ["eight_schools", "low_dim_gauss_mix", "garch11", "arK"])
def test_reference_posterior(name, anywhere):
    assert_reference_posterior(name)


@slow
def test_each_fit_of_a_vmap_has_its_own_key_data_and_settings(anywhere):
    def fit(name, key, y, acceptance):
        kernel = mc.HMC(num_steps=3, target_acceptance=acceptance, metric=mc.DiagonalMetric(ones))
        starts = mc.PerChain(schools_starts(3))
        options = {"warmup": 5, "draws": 3, "constraints": POSITIVE_TAU, "backend": name}
        result = mc.sample(key, schools, starts, kernel, args=(y, EFFECTS[1]), **options)
        return result.draws, result.kernel.step_size, result.num_gradients

    ones, keys = np.ones(10, "f"), jax.random.split(jax.random.key(0), 3)
    batch = (keys, EFFECTS[0] * np.float32([[1], [-2], [3]]), np.float32([0.6, 0.8, 0.9]))
    found, expected = (
        jax.jit(jax.vmap(lambda *args, name=name: fit(name, *args)))(*batch)
        for name in ("fused", "xla")
    )
    assert_same_chunk(found, expected)


def choice(wish, density=normal, size=2, kernel=None, chains=4, steps=1000, dtype="f"):
    kernel, target = kernel or mc.RandomWalk(1.0), mc.Target(density)
    starts = jax.ShapeDtypeStruct((chains, size), dtype)
    states = jax.eval_shape(jax.vmap(lambda x: kernel.init(target, x)), starts)
    job = Job(np.zeros(2, np.uint32), target, None, 8)
    return backend.choose_backend(wish, job, Tuner(kernel), states, steps)


def test_it_is_no_default_until_it_has_run_on_a_gpu(anywhere):
    assert choice(None).name == "xla"
    assert "has not run on a GPU" in choice(None).reason
    assert choice("fused").name == "fused"


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="it is about a CPU")
def test_forcing_it_on_a_cpu_raises():
    with pytest.raises(ValueError, match=r"backend='fused'.* needs an NVIDIA GPU"):
        choice("fused")


def test_the_device_and_the_version_are_checked(monkeypatch):
    class Gpu:
        platform, device_kind, platform_version = "gpu", "GPU", "PJRT C API\ncuda 13000"
        client, compute_capability = property(lambda self: self), "9.0"

    monkeypatch.setattr(jax, "devices", lambda _: [Gpu()])
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 2))
    assert fused.why_not_here() is None
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    assert "JAX 0.11.2" in fused.why_not_here()
    Gpu.compute_capability = "8.0"
    assert "compute capability" in fused.why_not_here()
    Gpu.platform_version = "rocm"
    assert "NVIDIA" in fused.why_not_here()


def with_data(length):
    return lambda x: normal(x) - jnp.sum(jnp.abs(x[0] - np.ones(length, "f")))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (
            {"density": lambda x: jnp.sort(x)[0]},
            "cannot run this: the step uses the operation `sort`",
        ),
        ({"size": 65}, "65 entries on one axis"),
        ({"size": 33}, "more than 32 entries"),
        ({"density": with_data(10_000)}, "too many data"),
        ({"density": with_data(10_000), "chains": 20_000}, None),
        ({"steps": 10}, None),
    ],
)
def test_the_automatic_choice(options, reason, anywhere, monkeypatch):
    monkeypatch.setattr(backend, "FUSED_BY_DEFAULT", True)
    chosen = choice(None, **options)
    assert chosen.name == ("xla" if reason else "fused")
    assert (reason or "small enough") in chosen.reason


def test_a_large_program_is_chosen_only_if_the_run_repays_it(anywhere, monkeypatch):
    monkeypatch.setattr(backend, "FUSED_BY_DEFAULT", True)
    monkeypatch.setattr(fused, "survey", lambda *_: fused.Survey(None, 10_000, 10_000, 2))
    assert "too short" in choice(None, steps=1000).reason
    assert choice(None, steps=10**7).name == "fused"


def test_forcing_it_past_a_limit_raises(anywhere, monkeypatch):
    with jax.enable_x64(), pytest.raises(ValueError, match=r"(float|int)64"):
        choice("fused", dtype=float)
    monkeypatch.setitem(support.LIMITS, "operations in the step", 100)
    with pytest.raises(ValueError, match="operations in the step, and the limit is 100"):
        choice("fused")


def test_a_huge_step_is_given_up_early(anywhere):
    with pytest.raises(ValueError, match="too many operations"):
        choice("fused", lambda x: jnp.sum(jnp.sin(jnp.einsum("a,b,c,d,e->abcde", *[x] * 5))), 30)


def test_xla_takes_over_from_a_kernel_that_threads_cannot_run():
    job, *args = chunk_arguments(mc.RandomWalk(1.0), lambda x: -jnp.sort(x * x)[1], SKEWED[:2])
    loop = backend.loop_of(job.replace(backend=backend.Backend("fused", "")))
    with pytest.warns(mc.SamplingWarning, match="`sort`. XLA takes the remaining steps"):
        assert jax.eval_shape(loop, job, *args).rows[0].draws.shape == (2, 2, 2)


@slow
def test_the_benchmark_runs_at_a_tiny_size(anywhere, monkeypatch, capsys):
    pytest.importorskip("blackjax")
    from benchmarks import fused as benchmark

    for name, size in benchmark.TINY.items():
        monkeypatch.setattr(benchmark, name, size)
    benchmark.main([])
    printed = capsys.readouterr().out
    assert printed.count("| --- |\n") == len(benchmark.PARTS)
    assert "wrong" not in printed


@slow
def test_it_is_imported_only_when_used():
    code = """
import sys, jaxmc
jaxmc.sample(0, lambda x: -x * x, 0.0, jaxmc.RandomWalk())
assert not {"jaxmc.run.fused", "jax.experimental.pallas"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
