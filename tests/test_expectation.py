"""Derivatives of expectations against exact values. Location families would hide a bias."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from scipy import special

import jaxmc as mc
from jaxmc.diagnostics.weighted import Weighting
from jaxmc.run import sensitivity
from tests.helpers import ORACLES, normal, skewed

BATCHES = 50
AT = np.array([1.5, 0.7, 2.0], np.float32)


def density(p, theta):
    """A scale, a mixture weight, and a bound of the support."""
    scale, weight, bound = theta
    parts = jnp.array([norm.logpdf(p["m"], 1.5), norm.logpdf(p["m"], -1)])
    mixture = jax.nn.logsumexp(parts + jnp.log(jnp.array([weight, 1 - weight])))
    return 3 * p["s"] - jnp.exp(p["s"]) / scale + mixture + jnp.log(p["b"] / bound)


def moments(p):
    return jnp.array([jnp.exp(p["s"]), p["m"] ** 2, p["b"] ** 2])


def exact_moments(theta):
    return jnp.array([3 * theta[0], 2 + 1.25 * theta[1], theta[2] ** 2 / 2])


def options(theta):
    bounds = {"b": mc.constraints.interval(0, theta[2])}
    return {"args": (theta,), "constraints": bounds}


START = {"s": 0.0, "m": 0.0, "b": 1.0}


def orders(function):
    """The value, the Jacobian and the Hessian, from one run."""

    def first(theta):
        jacobian, value = jax.jacfwd(lambda t: (function(t),) * 2, has_aux=True)(theta)
        return jacobian, (value, jacobian)

    return lambda theta: jax.jacfwd(first, has_aux=True)(theta)


def assert_batches(found, expected):
    for batches, exact in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        error = batches.std(0, ddof=1) / len(batches) ** 0.5
        assert (abs(batches.mean(0) - exact) <= 4 * error + 1e-5).all(), (batches.mean(0), exact)
        assert error.max() < 0.1


@pytest.mark.slow
@pytest.mark.parametrize(
    "kernel",
    [
        mc.RandomWalk(),
        mc.MALA(),
        mc.NUTS(),
        mc.ParallelTempering(mc.MALA(), hottest=0.3, rungs=3),
        mc.SimulatedTempering(mc.MALA(), hottest=0.3, rungs=3),
        mc.Stretch(members=8),
        mc.SAMC(edges=np.linspace(1, 10, 7), walkers=4),
    ],
    ids=lambda kernel: type(kernel).__name__,
)
def test_first_and_second_derivatives(kernel):
    def estimate(theta):
        return mc.expectation(
            0, moments, density, START, kernel, draws=100_000, batches=BATCHES, **options(theta)
        )

    assert_batches(jax.jit(orders(estimate))(AT), orders(exact_moments)(AT))


@pytest.mark.slow
@pytest.mark.parametrize(
    "kernel",
    [
        mc.DynamicWeighting(
            mc.MetropolisHastings(lambda key, x: jax.random.randint(key, (), 0, 4))
        ),
        mc.TemperedDynamicWeighting(mc.Enumerate(4), betas=[0.3, 0.6, 1]),
        mc.WangLandau(mc.Enumerate(4), edges=[0.5, 1.5, 2.5], by=lambda x: x, walkers=4),
        mc.Multicanonical(mc.Enumerate(4), edges=[0.5, 1.5, 2.5], by=lambda x: x, walkers=4),
    ],
    ids=lambda kernel: type(kernel).__name__,
)
def test_derivatives_from_weighted_draws(kernel):
    energies = jnp.array([0.0, 2.0, 0.5, 3.0])

    def estimate(beta):
        target = lambda x: -beta * energies[x]  # noqa: E731
        return mc.expectation(0, lambda x: x, target, 0, kernel, draws=200_000, batches=BATCHES)

    def exact(beta):
        return jax.nn.softmax(-beta * energies) @ jnp.arange(4.0)

    assert_batches(jax.jit(orders(estimate))(0.8), orders(exact)(0.8))


@pytest.mark.slow
def test_two_modes_give_the_right_derivative_or_nan():
    def mean(weight, gap=6.0, **options):
        def logdensity(x):
            return jnp.logaddexp(
                jnp.log(weight) + normal(x - gap), jnp.log1p(-weight) + normal(x + gap)
            )

        return mc.expectation(0, lambda x: x, logdensity, 0.0, draws=10_000, **options)

    values, slopes = jax.jvp(lambda weight: mean(weight, batches=BATCHES), (0.8,), (1.0,))
    assert_batches(values, 3.6)
    assert_batches(slopes, 12.0)

    with pytest.warns(mc.SamplingWarning, match="NaN.*ModeJumps"):
        found = jax.jit(jax.vmap(jax.value_and_grad(mean), (None, 0)))(0.8, np.array([6.0, 0.5]))
        jax.effects_barrier()
    assert np.isnan(found).tolist() == [[True, False]] * 2


@pytest.mark.slow
def test_a_bare_grad_warns_and_raises():
    def mean(shift):
        kernel = mc.RandomWalk(1e-3)
        return mc.expectation(0, jnp.sin, lambda x: normal(x - shift), 0.0, kernel, warmup=0)

    with pytest.warns(mc.SamplingWarning, match="R-hat"):
        jax.grad(mean)(3.0)
    with pytest.raises(mc.SamplingError, match="NaN"):
        jax.grad(mean)(np.nan)
    with pytest.raises(TypeError, match="position alone"):
        mc.expectation(0, lambda x, y: x, lambda x, y: normal(x), 0.0, args=(1.0,))


@pytest.mark.slow
def test_closures_in_reverse_mode_and_a_run_that_is_not_valid(monkeypatch):
    monkeypatch.setattr(sensitivity, "_GROUP_ENTRIES", 2**14)

    def estimate(scale):
        fn, target = (lambda x: scale * x**2), (lambda x: normal(x / scale))
        settings = {"warmup": 0, "draws": 20_000, "batches": BATCHES}
        return mc.expectation(0, fn, target, 0.0, mc.RandomWalk(2.4), **settings)

    slopes = jax.jit(jax.vmap(jax.jacrev(estimate)))(np.array([1.0, np.nan]))
    assert_batches(slopes[0], 3.0)
    assert np.isnan(slopes[1]).all()


@pytest.mark.slow
def test_the_derivative_of_the_ising_energy_is_kaufmans_specific_heat():
    def energy(beta):
        model = mc.lattice.Ising((8, 8), beta)
        return mc.expectation(
            0, model.energy, model, np.ones((8, 8)), draws=50_000, batches=BATCHES
        )

    heat = -(0.4**2) * jax.jit(jax.jacfwd(energy))(0.4)
    assert_batches(heat, ORACLES["ising_kaufman"]["L8"]["specific_heat_per_site"][1])


@pytest.mark.slow
def test_the_derivative_of_the_evidence():
    prior = mc.Reference(lambda x: norm.logpdf(x, 0, 3), lambda key: 3 * jax.random.normal(key))

    def log_gamma(shape, key):
        result = mc.smc(key, lambda x: shape * x - jnp.exp(x), 0.0, mc.MALA(), reference=prior)
        return result.estimates["log_evidence"]

    slopes = jax.jit(jax.vmap(jax.grad(log_gamma), (None, 0)))(2.5, np.arange(BATCHES))
    assert_batches(slopes, special.digamma(2.5))


@pytest.mark.slow
def test_memory_does_not_grow_as_draws_times_parameters():
    def estimate(weights):
        def target(x):
            return -(x**2) * jnp.mean(jnp.exp(weights * jnp.tanh(x)))

        return mc.expectation(0, jnp.square, target, 0.0, mc.RandomWalk(1.0), warmup=0, draws=5000)

    compiled = jax.jit(jax.grad(estimate)).lower(np.zeros(100_000, "f")).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 20_000 * 100_000 * 4 / 50


def test_a_record_or_too_many_batches_is_refused():
    with pytest.raises(ValueError, match="takes no record"):
        mc.expectation(0, jnp.square, normal, 0.0, record=jnp.square)
    with pytest.raises(ValueError, match="batches must be"):
        mc.expectation(0, jnp.square, normal, 0.0, draws=10, batches=11)


def test_a_step_that_moves_has_a_nan_derivative():
    draws = np.linspace(0.05, 0.95, 10, dtype="f").reshape(2, 5)

    def means(bound, level):
        def fn(x):
            smooth = jax.nn.leaky_relu(x - level) + jax.nn.logsumexp(jnp.array([x, level]))
            return x < 0.5, jnp.where(x < level, 1.0, 0.0), smooth, x * (level > 0)

        target = mc.Target(lambda x: 0.0, constraints=mc.constraints.interval(0, bound))
        change, weighting = sensitivity.Sensitivity.at(target, draws), Weighting()
        return [change.mean(weighting, x) for x in change.values(fn, draws, weighting)]

    for argument, expected in enumerate([[True, True, False, False], [False, True, False, False]]):
        assert np.isnan(jax.jit(jax.jacfwd(means, argument))(1.0, 0.5)).tolist() == expected


@pytest.mark.slow
def test_a_probability_under_a_moving_bound_is_not_given_a_slope_of_zero():
    def probability(bound):
        limits = mc.constraints.interval(0, bound)
        kernel, target = mc.RandomWalk(2.0), lambda x: 0.0
        return mc.expectation(
            0, lambda x: x < 0.5, target, 0.5, kernel, warmup=0, constraints=limits
        )

    value, slope = jax.jit(jax.value_and_grad(probability))(1.0)
    assert np.isfinite(value) and np.isnan(slope)


@pytest.mark.slow
def test_a_target_may_refuse_derivatives():
    class Partial(mc.Target):
        why_no_derivative = "Its value lacks a term."

    def estimate(scale):
        target = Partial(lambda x: normal(x / scale))
        return mc.expectation(0, jnp.square, target, 0.0, mc.RandomWalk(2.4), warmup=0)

    assert np.isfinite(jax.jit(estimate)(1.0))
    with pytest.raises(mc.SamplingError, match=r"cannot be differentiated\. Its value lacks"):
        jax.eval_shape(jax.grad(jax.jit(estimate)), 1.0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "build",
    [
        mc.RandomWalk,
        mc.MALA,
        lambda size: mc.HMC(size, 3),
        lambda size: mc.ParallelTempering(mc.MALA(size), betas=[0.3, 1]),
    ],
    ids=["RandomWalk", "MALA", "HMC", "ParallelTempering"],
)
def test_a_bare_step_is_differentiable_along_its_path(build, x64):
    def spread(theta):
        kernel, target = build(theta[0]), lambda x: skewed(x / theta[1])

        def chain(key):
            def step(state, key):
                return kernel.step(key, target, state)[0], None

            start = kernel.init(target, np.ones(2))
            return jax.lax.scan(step, start, jax.random.split(key, 3))[0].position

        return jnp.sum(jax.vmap(chain)(jax.random.split(jax.random.key(0), 4)) ** 2)

    at, both = np.array([0.4, 1.2]), jax.jit(jax.value_and_grad(spread))
    differences = [(both(at + h)[0] - both(at - h)[0]) / 2e-6 for h in 1e-6 * np.eye(2)]
    assert abs(differences[0]) > 0.1
    np.testing.assert_allclose(both(at)[1], differences, rtol=1e-5, atol=1e-7)
