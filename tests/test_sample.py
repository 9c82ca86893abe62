"""The interface of `sample` and `Result`."""

import collections
import io
import sys

import arviz as az
import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import pytest

import jaxmc as mc
from jaxmc.run import host
from tests.helpers import assert_mean, assert_skewed, causes, normal, quietly, skewed

Pair = collections.namedtuple("Pair", ["left", "right"])
START = np.zeros(2)


def assert_same(a, b):
    jax.tree.map(np.testing.assert_array_equal, a, b)


@pytest.fixture(scope="module")
def result():
    def logdensity(p):
        return skewed(p["x"]) + normal(p["deep"]["scale"])

    start = {"x": START, "deep": {"scale": 1.0, "empty": np.zeros(0)}}
    constraints = {"deep": {"scale": mc.constraints.positive}}
    return mc.sample(0, logdensity, start, mc.NUTS(target_acceptance=0.95), constraints=constraints)


def test_result_fields(result):
    shapes = {"x": (4, 1000, 2), "deep": {"scale": (4, 1000), "empty": (4, 1000, 0)}}
    assert jax.tree.map(np.shape, result.draws) == shapes
    assert (
        result.valid
        and result.problems == []
        and result.log_weights is None
        and not result.estimates
    )
    assert_same(result.state.position, jax.tree.map(lambda x: x[:, -1], result.draws))
    assert result.num_gradients > result.info.num_gradients.sum() + 4 * 300
    assert_mean(result, (2 / np.pi) ** 0.5, lambda p: p["deep"]["scale"])
    np.testing.assert_allclose(
        jax.jit(lambda r: r.mcse()["x"])(result), result.mcse()["x"], rtol=1e-3
    )


def test_summary(result):
    summary = result.summary()
    assert list(summary) == ["deep.scale", "x[0]", "x[1]"]
    row, draws = summary["x[1]"], result.draws["x"][..., 1].astype(float)
    expected = [
        draws.mean(),
        draws.std(ddof=1),
        np.quantile(draws, 0.95),
        az.ess(draws),
        az.rhat(draws),
    ]
    np.testing.assert_allclose(
        [row[k] for k in ("mean", "sd", "95%", "ess_bulk", "rhat")], expected
    )
    assert str(summary).splitlines()[3].split()[:2] == ["x[1]", f"{draws.mean():.3f}"]


def test_arviz_reads_the_export(result):
    matplotlib.use("agg")
    data = result.to_arviz(dims={"x": ["side"]}, coords={"side": ["a", "b"]})
    assert list(az.summary(data).index) == ["deep.scale", "x[a]", "x[b]"]
    wanted = {"lp", "acceptance_rate", "diverging", "energy", "n_steps", "tree_depth", "step_size"}
    assert wanted <= set(data.sample_stats.data_vars)
    bfmi = az.bfmi(data)
    assert np.all(np.asarray(bfmi if isinstance(bfmi, np.ndarray) else bfmi["energy"]) > 0.5)
    assert az.plot_trace(data, var_names=["x", "deep.scale"]) is not None


def test_a_missing_arviz_says_how_to_install_it(result, monkeypatch):
    monkeypatch.setitem(sys.modules, "arviz", None)
    with pytest.raises(ImportError, match="pip install arviz"):
        result.to_arviz()


def test_all_kinds_of_key_give_the_same_draws():
    first, *others = (
        quietly(key, skewed, START, draws=50).draws
        for key in (7, np.int64(7), jax.random.key(7), jax.random.PRNGKey(7))
    )
    for draws in others:
        assert_same(draws, first)
    assert not np.isin(quietly(8, skewed, START, draws=50).draws, first).any()
    assert not np.isin(first[0], first[1:]).any()


@pytest.mark.parametrize("kernel", [mc.RandomWalk(), mc.NUTS()], ids=["RandomWalk", "NUTS"])
def test_draws_depend_on_neither_chunks_nor_thinning(kernel, monkeypatch):
    every = quietly(0, skewed, START, kernel, warmup=100, draws=1400)
    monkeypatch.setattr(host, "_CHUNK_SECONDS", 1e-9)
    thinned = quietly(0, skewed, START, kernel, warmup=100, draws=200, thin=7)
    assert_same(
        (thinned.draws, thinned.info), jax.tree.map(lambda x: x[:, 6::7], (every.draws, every.info))
    )
    assert thinned.num_gradients == every.num_gradients


def test_record_stores_a_function_of_the_position():
    recorded = quietly(
        0, skewed, START, draws=50, record=lambda x: {"up": x[0] > 0, "twice": 2 * x}
    )
    np.testing.assert_array_equal(recorded.draws["twice"][:, -1], 2 * recorded.state.position)
    np.testing.assert_array_equal(recorded.draws["up"], recorded.draws["twice"][..., 0] > 0)


@pytest.mark.parametrize("warmup", [0, 1, 19])
@pytest.mark.parametrize("draws", [1, 5])
def test_tiny_runs(warmup, draws):
    with pytest.warns(mc.SamplingWarning):
        result = mc.sample(0, normal, 0.5, warmup=warmup, draws=draws, chains=1)
    assert result.draws.shape == (1, draws) and np.isfinite(result.draws).all()
    assert np.isnan(result.summary()["x"]["rhat"]) == (draws == 1)
    assert "Problem" in str(result.summary())


@pytest.mark.parametrize(
    ("position", "names"),
    [
        (0.5, ["x"]),
        ([0.0, np.ones((1, 1))], ["x.0", "x.1[0, 0]"]),
        (Pair(np.zeros(0), {"a": 1}), ["right.a"]),
    ],
)
@pytest.mark.parametrize("kind", ["real", "proposal"])
def test_any_pytree_comes_back_with_its_structure(position, names, kind):
    def propose(key, x):
        return jax.tree.map(lambda leaf: leaf + jax.random.normal(key), x)

    kernel = mc.MALA() if kind == "real" else mc.MetropolisHastings(propose)
    result = quietly(0, normal, position, kernel, warmup=0, draws=20)
    assert (
        jax.tree.structure(result.draws)
        == jax.tree.structure(result.mean())
        == jax.tree.structure(position)
    )
    assert list(result.summary()) == names
    assert len(az.summary(result.to_arviz())) == len(names)


def test_without_warmup_chains_start_as_given_with_the_kernel_as_given():
    starts, kernel = np.arange(6.0).reshape(3, 2), mc.RandomWalk(1e-4)
    result = quietly(0, normal, mc.PerChain(starts), kernel, warmup=0, draws=1)
    np.testing.assert_allclose(result.draws[:, 0], starts, atol=1e-3)
    assert result.kernel is kernel


def test_a_run_goes_on_from_its_kernel_and_state():
    first = quietly(0, skewed, START)
    second = quietly(1, skewed, mc.PerChain(first.state.position), first.kernel, warmup=0)
    assert_skewed(second)
    assert second.num_gradients == 4 + second.info.num_gradients.sum()


def test_a_target_object_carries_its_data_and_constraints():
    target = mc.Target(lambda x, rate: -rate * x, (4.0,), mc.constraints.positive)
    assert_mean(quietly(0, target, 1.0), 0.25)
    with pytest.raises(ValueError, match="args is given twice"):
        mc.sample(0, target, 1.0, args=(1.0,))


@pytest.mark.slow
def test_num_gradients_is_the_number_evaluated():
    calls = []

    @jax.custom_jvp
    def counted(x):
        return normal(x)

    @counted.defjvp
    def rule(primals, tangents):
        jax.debug.callback(lambda x: calls.append(1), primals[0])
        return normal(primals[0]), -primals[0] @ tangents[0]

    for kernel in (mc.RandomWalk(), mc.HMC(), mc.NUTS()):
        calls.clear()
        result = quietly(0, counted, START, kernel, chains=1, warmup=40, draws=10)
        jax.effects_barrier()
        assert result.num_gradients == len(calls)


@pytest.mark.parametrize(
    "kernel", [mc.RandomWalk(), mc.HMC(), None], ids=["RandomWalk", "HMC", "default"]
)
def test_under_jit(kernel):
    result = jax.jit(lambda key: mc.sample(key, skewed, START, kernel, draws=4000, thin=2))(0)
    assert result.valid and set(causes(result)) <= {"divergences"}
    assert_skewed(result)


def test_vmap_over_a_value_that_only_the_proposal_sees():
    def acceptance(width):
        kernel = mc.MetropolisHastings(lambda key, x: x + width * jax.random.normal(key))
        return mc.sample(0, normal, 0.0, kernel, chains=8, draws=5000).info.accepted

    widths = np.array([0.5, 4.0])
    accepted = np.moveaxis(jax.vmap(acceptance)(widths), 0, -1)
    misses = abs(accepted.mean((0, 1)) - 2 / np.pi * np.arctan(2 / widths))
    assert np.all(misses < 4.5 * mc.diagnostics.mcse(accepted))


@pytest.mark.parametrize("differentiate", [jax.grad, jax.jacfwd])
def test_the_derivative_of_draws_is_nan_not_a_biased_number(differentiate):
    def second_moment(scale):
        result = quietly(0, lambda x: normal(x / scale), 0.0, mc.MALA(1.0), warmup=0, draws=50)
        return jnp.mean(result.draws**2)

    assert np.isnan(differentiate(second_moment)(1.0))


def test_progress(monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream := io.StringIO())
    silent = quietly(0, skewed, START, draws=50)
    assert not stream.getvalue()
    assert_same(quietly(0, skewed, START, draws=50, progress=True).draws, silent.draws)
    assert "350/350" in stream.getvalue()
