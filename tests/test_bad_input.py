"""Inputs that must give a right answer or an error that names the cause."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate

import jaxmc as mc
from tests.helpers import assert_mean, causes, normal, quietly

GRADIENT_KERNELS = [mc.MALA(), mc.HMC(), mc.NUTS()]
REAL_KERNELS = [mc.RandomWalk(), *GRADIENT_KERNELS]
PROPOSAL = mc.MetropolisHastings(lambda key, x: x + 2 * jax.random.normal(key, x.shape))
positive = mc.constraints.positive


def every(kernels):
    return pytest.mark.parametrize("kernel", kernels, ids=lambda kernel: type(kernel).__name__)


@every([mc.RandomWalk(), mc.NUTS(), PROPOSAL])
def test_a_start_without_a_finite_density_raises(kernel):
    with pytest.raises(mc.SamplingError, match="start of chain 0 is -inf"):
        mc.sample(0, jnp.log, 0.0, kernel)
    with pytest.raises(mc.SamplingError, match="start of chain 2 is NaN"):
        mc.sample(0, jnp.log, mc.PerChain(np.array([1.0, 1.0, -1.0, 1.0])), kernel)


def cone(p):
    return -jnp.linalg.norm(p["x"])


@every(GRADIENT_KERNELS)
def test_a_nan_gradient_at_an_exact_start_raises(kernel):
    with pytest.raises(mc.SamplingError, match=r"gradient in 'x'.*chain 1"):
        mc.sample(0, cone, mc.PerChain({"x": np.array([[1.0, 1], [0, 0]])}), kernel)


def test_a_nan_gradient_at_one_point_does_not_stop_dispersed_starts():
    assert_mean(mc.sample(0, cone, {"x": np.zeros(3)}), 3, lambda p: -cone(p))


@every(GRADIENT_KERNELS)
def test_the_where_trap_is_sampled_rightly_and_explained(kernel):
    with pytest.warns(mc.SamplingWarning, match="jnp.where"):
        result = mc.sample(
            0, lambda x: jnp.where(x > 0, -jnp.sqrt(x), 0) - x**2 / 2, 1.0, kernel, draws=5000
        )
    left, right = (
        (np.pi / 2) ** 0.5,
        integrate.quad(lambda x: np.exp(-(x**0.5) - x**2 / 2), 0, 20)[0],
    )
    assert_mean(result, left / (left + right), lambda x: x < 0)
    assert result.mcse(lambda x: x < 0) < 0.015


@every([*REAL_KERNELS, PROPOSAL])
def test_nan_proposals_reject_and_a_constraint_is_suggested(kernel):
    with pytest.warns(mc.SamplingWarning, match="NaN log density.*constraint"):
        result = mc.sample(0, lambda x: jnp.log(x) - x, 1.0, kernel, draws=5000)
    assert_mean(result, 2)
    assert result.mcse() < 0.05


@every([*REAL_KERNELS, PROPOSAL])
@pytest.mark.slow
def test_an_infinite_density_raises(kernel):
    with pytest.raises(mc.SamplingError, match=r"\+inf") as caught:
        mc.sample(0, lambda x: jnp.where(x > 1.5, jnp.inf, normal(x)), 0.0, kernel)
    result = caught.value.result
    assert (
        not result.valid and np.isnan(result.draws).all() and np.isnan(result.mean(lambda x: x > 0))
    )


@every(REAL_KERNELS)
def test_a_flat_density_raises(kernel):
    with pytest.raises(mc.SamplingError, match=r"'x'.*improper"):
        mc.sample(0, lambda x: 0.0, np.zeros(2), kernel)


@pytest.mark.parametrize(
    ("logdensity", "constraints"),
    [
        (lambda p: normal(p["a"]), None),
        (lambda p: normal(p["a"]), {"b": positive}),
        (lambda p: normal(p["a"]) + p["b"], None),
        (lambda p: normal(p["a"]) - normal(p["b"]), None),
        (lambda p: normal(p["a"]) + jax.nn.log_sigmoid(p["b"]), None),
    ],
    ids=["unused", "unused and positive", "linear", "wrong sign", "separated"],
)
@pytest.mark.slow
def test_one_improper_parameter_is_named(logdensity, constraints):
    with pytest.raises(mc.SamplingError, match=r"'b'.*improper"):
        mc.sample(0, logdensity, {"a": np.zeros(2), "b": 1.0}, constraints=constraints)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("of_b", "constraint", "kernel"),
    [
        (lambda b: -jnp.log(b) - b**2, positive, None),
        (lambda b: -2 * jnp.log(b) - b**2, positive, mc.RandomWalk()),
        (lambda b: 3 * jnp.log(b) - jnp.log1p(-b), mc.constraints.interval(0, 1), None),
        (lambda b: -jnp.log(b) - b, positive, mc.Gibbs({"a": mc.MALA(), "b": mc.Slice()})),
    ],
    ids=["1 / b", "1 / b**2", "Haldane", "in Gibbs"],
)
def test_a_density_that_is_improper_at_a_bound_is_named(of_b, constraint, kernel):
    def logdensity(p):
        return normal(p["a"]) + of_b(p["b"])

    with pytest.raises(mc.SamplingError, match=r"'b'.*improper"):
        quietly(0, logdensity, {"a": np.zeros(2), "b": 0.5}, kernel, constraints={"b": constraint})


@pytest.mark.slow
def test_mass_near_a_bound_is_not_called_improper():
    def logdensity(p):
        tiny = normal(jnp.log(p["tiny"]) + 74) - jnp.log(p["tiny"])  # at the middle probe
        return tiny - 0.85 * jnp.log(p["gamma"]) - p["gamma"] - jnp.log1p(-p["beta"]) / 2

    start = {"tiny": 1e-30, "gamma": 1.0, "beta": 0.5}
    constraints = {"tiny": positive, "gamma": positive, "beta": mc.constraints.interval(0, 1)}
    result = quietly(0, logdensity, start, constraints=constraints, draws=4000)
    exact = np.array([-74, 0.15, 2 / 3])
    assert_mean(result, exact, lambda p: jnp.stack([jnp.log(p["tiny"]), p["gamma"], p["beta"]]))


@pytest.mark.slow
def test_wide_heavy_tails_are_not_called_improper():
    result = quietly(0, lambda x: -jnp.log1p((x / 1e5) ** 2), 0.0, draws=4000)
    assert_mean(result, 0.5, lambda x: abs(x) < 1e5)


def test_what_a_density_may_return():
    assert_mean(mc.sample(0, lambda x: -(x**2) / 2, np.zeros(1)), 1, jnp.square)
    with pytest.raises(mc.SamplingError, match=r"shape \(3,\).*summed"):
        mc.sample(0, lambda x: -(x**2) / 2, np.zeros(3))
    with pytest.raises(mc.SamplingError, match="NoneType"):
        mc.sample(0, lambda x: None, 0.0)
    with pytest.raises(mc.SamplingError, match=r"log_q.*summed"):
        mc.sample(0, normal, np.zeros(2), PROPOSAL.replace(log_q=lambda to, frm: to - frm))


@every([*REAL_KERNELS, PROPOSAL])
def test_an_integer_start_becomes_float(kernel):
    assert kernel.init(normal, 0).position.dtype == np.float32


def test_an_integer_start_is_sampled_as_a_real():
    assert_mean(mc.sample(0, normal, {"mu": 0}), 1, lambda p: p["mu"] ** 2)


@pytest.mark.parametrize(
    ("position", "constraints", "message"),
    [
        ({"tau": -1.0}, {"tau": positive}, "'tau' violates its constraint"),
        ({"tau": 0.0}, {"tau": positive}, "'tau' violates its constraint"),
        ({"tau": 1.0}, {"tua": positive}, "'tua'.*Did you mean 'tau'"),
        ({"tau": 1.0}, {"tau": "positive"}, "constraint on 'tau' is 'positive'"),
        ({"tau": 1.0}, {"tau": mc.constraints.simplex}, "'tau'.*needs a vector"),
        ({"tau": 1.0}, {"tau": mc.constraints.interval(0, np.ones(3) * 2)}, "'tau'.*bounds"),
        ({"tau": np.nan}, None, "'tau' is NaN"),
        ({"tau": "one"}, None, "'tau'.*str"),
        ({"tau": 1j}, None, "'tau'.*complex"),
        ({}, None, "no numbers"),
        (mc.PerChain({"a": np.ones(2), "b": np.ones(3)}), None, "PerChain"),
        (mc.PerChain(1.0), None, "PerChain"),
    ],
)
def test_bad_starts_and_constraints_are_named(position, constraints, message):
    with pytest.raises(mc.SamplingError, match=message):
        mc.sample(0, normal, position, constraints=constraints)


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        *((name, value) for name in ("draws", "chains", "thin") for value in (0, -1, 2.5)),
        ("warmup", -1),
        ("kernel", mc.NUTS),
        ("args", np.ones(3)),
        ("args", ("text",)),
        ("record", 3),
        ("key", 0.5),
        ("key", None),
        ("target", 3),
        ("thin", 2**31),
    ],
)
def test_bad_arguments_are_named(argument, value):
    with pytest.raises(ValueError, match=argument):
        mc.sample(**{"key": 0, "target": normal, "position": 0.0} | {argument: value})


@pytest.mark.parametrize(
    ("build", "setting", "value"),
    [
        *((type(k), "step_size", v) for k in REAL_KERNELS for v in (0, -0.1, np.nan, np.inf)),
        (mc.MALA, "step_size", np.ones(2)),
        (mc.HMC, "num_steps", 0),
        (mc.HMC, "num_steps", 2.5),
        (mc.HMC, "jitter", 1.5),
        (mc.NUTS, "max_depth", 0),
        (mc.NUTS, "target_acceptance", 1.0),
        (mc.NUTS, "metric", "full"),
        (mc.NUTS, "metric", np.eye(2)),
        (mc.NUTS, "metric", mc.DiagonalMetric(np.ones(3))),
        (mc.MetropolisHastings, "propose", 0.5),
        (mc.Hastings, "gamma", 0.5),
    ],
)
def test_bad_settings_are_named(build, setting, value):
    with pytest.raises(ValueError, match=setting):
        mc.sample(0, normal, np.zeros(2), build(**{setting: value}))


@pytest.mark.parametrize(
    "metric",
    [
        lambda: mc.DiagonalMetric(np.array([1.0, 0.0])),
        lambda: mc.DenseMetric(np.ones((2, 2))),
        lambda: mc.LowRankMetric(np.ones(2), np.eye(2), np.array([1.0, np.nan])),
    ],
)
def test_a_singular_metric_is_refused(metric):
    with pytest.raises(ValueError, match="metric must be finite and invertible"):
        mc.MALA(metric=metric())


def test_a_proposal_of_the_wrong_shape_is_refused():
    with pytest.raises(mc.SamplingError, match="proposal has the shapes"):
        mc.sample(0, normal, np.zeros(2), mc.MetropolisHastings(lambda key, x: x.sum()))


@pytest.mark.slow
def test_nan_in_one_of_many_data_sets_spoils_that_member_alone():
    data = np.random.default_rng(0).normal(np.arange(100)[:, None], size=(100, 4))
    data[37, 2] = np.nan

    def fit(key, y):
        return mc.sample(
            key, lambda mu, y: normal(y - mu), 0.0, args=(y,), draws=500, progress=True
        )

    result = jax.jit(jax.vmap(fit))(jax.random.split(jax.random.key(0), 100), data)
    good = np.arange(100) != 37
    np.testing.assert_array_equal(result.valid, good)
    assert np.isnan(result.draws[37]).all() and np.isnan(result.mean()[37])
    assert_mean(jax.tree.map(lambda x: x[good], result), data[good].mean(1))
    assert [p.member for p in result.problems if p.cause == "bad_start_density"] == [(37,)]
    assert result.summary()["x"]["mean"].shape == result.num_gradients.shape == (100,)
    exported = result.to_arviz(log_likelihood={"y": np.zeros((4, 500, 3))})
    assert exported.posterior["x"].shape == (4, 500, 100)
    assert exported.log_likelihood["y"].shape == (4, 500, 3)


@pytest.mark.slow
def test_under_jit_an_improper_density_is_not_valid():
    result = jax.jit(lambda: mc.sample(0, lambda x: 0.0, 0.0, mc.MALA(), draws=20))()
    assert not result.valid and np.isnan(result.draws).all() and causes(result) == ["improper"]


@every(REAL_KERNELS)
def test_scales_twelve_orders_apart(kernel):
    sd = np.array([1e-6, 1e6], np.float32)
    result = mc.sample(0, lambda x: normal(x / sd), np.zeros(2), kernel, draws=5000)
    assert_mean(result, 1, lambda x: (x / sd) ** 2)
    np.testing.assert_allclose(result.draws.std((0, 1)), sd, rtol=0.1)


@every([mc.RandomWalk(), mc.NUTS(), PROPOSAL])
def test_a_huge_constant_in_float32_raises(kernel):
    with pytest.raises(mc.SamplingError, match=r"rounding.*swamps.*float64"):
        mc.sample(0, lambda x: 1e8 + normal(x), 0.0, kernel)


@every([*REAL_KERNELS, PROPOSAL])
def test_float32_stays_float32_with_x64_enabled(kernel, x64):
    result = quietly(
        0,
        lambda x, y: normal(x - y),
        np.ones(2, "f"),
        kernel,
        args=(np.ones(2),),
        constraints=positive,
    )
    floats = {x.dtype for x in jax.tree.leaves((result.draws, result.state)) if x.dtype.kind == "f"}
    assert floats == {np.dtype("f")}


def test_draws_beyond_memory_are_refused_at_once(compilations):
    with pytest.raises(mc.SamplingError, match=r"GiB.*thin=.*record="):
        mc.sample(0, normal, np.zeros(10**6), draws=10**7)
    assert not compilations


def test_chains_that_cannot_move_are_reported():
    with pytest.warns(mc.SamplingWarning, match="never change"):
        assert "stuck" in causes(mc.sample(0, normal, 0.0, mc.RandomWalk(1e9), warmup=0))
    apart = quietly(0, normal, mc.PerChain(np.arange(4.0)), mc.RandomWalk(1e9), warmup=0)
    assert {"rhat", "low_ess"} <= set(causes(apart))


def test_a_nan_in_one_recorded_value_is_reported_for_it_alone():
    with pytest.warns(mc.SamplingWarning):
        result = mc.sample(0, normal, 0.0, record=lambda x: {"root": jnp.sqrt(x + 2.5), "x": x})
    assert [(p.cause, p.parameter) for p in result.problems] == [("non_finite_draws", "root")]
    assert np.isnan(result.summary()["root"]["rhat"]) and result.summary()["x"]["rhat"] < 1.01


@pytest.mark.slow
def test_a_funnel_does_not_pass_as_healthy():
    def funnel(x):
        return normal(x[0] / 3) + normal(x[1:] * jnp.exp(-x[0] / 2)) - 4.5 * x[0]

    with pytest.warns(mc.SamplingWarning):
        mc.sample(0, funnel, np.zeros(10))


def test_first_slips_are_named():
    with pytest.raises(ValueError, match="key must be"):
        mc.sample(normal, 0.0, mc.NUTS())
    for density in (lambda x: np.exp(np.asarray(x)), lambda x: x if x > 0 else -x):
        with pytest.raises(TypeError, match=r"jax\.numpy.*jnp\.where"):
            mc.sample(0, density, 0.0)


@every([mc.NUTS(), mc.RandomWalk(), mc.ParallelTempering(mc.MALA())])
def test_a_real_valued_kernel_is_refused_on_spins(kernel):
    with pytest.raises(mc.SamplingError, match="Ising are discrete"):
        mc.sample(0, mc.lattice.Ising((4, 4), 0.3), np.ones((4, 4), np.int8), kernel)
