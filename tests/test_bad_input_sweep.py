"""Each kind of bad input, for each kernel of real values that it can reach."""

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate

import jaxmc as mc
from tests.helpers import assert_mean, causes, normal, quietly

pytestmark = pytest.mark.slow


def jump(key, position):
    leaves, structure = jax.tree.flatten(position)
    pairs = zip(jax.random.split(key, len(leaves)), leaves, strict=True)
    return structure.unflatten([x + 1.5 * jax.random.normal(k, x.shape, "f") for k, x in pairs])


def no_preference(to, frm):
    return 0.0


EDGES = np.array([1.0, 3.0])
TUNED = {
    "default": None,
    "RandomWalk": mc.RandomWalk(),
    "CoordinateWalk": mc.CoordinateWalk(),
    "HitAndRun": mc.HitAndRun(),
    "MultipleTry": mc.MultipleTry(),
    "Slice": mc.Slice(),
    "MALA": mc.MALA(),
    "HMC": mc.HMC(),
    "MAMS": mc.MAMS(),
    "NUTS": mc.NUTS(),
    "WALNUTS": mc.WALNUTS(),
    "Compose": mc.Compose(mc.RandomWalk(), mc.MALA()),
    "Mixture": mc.Mixture(mc.Slice(), mc.HMC()),
    "Gibbs": mc.Gibbs({"a": mc.MALA(), "b": mc.RandomWalk()}),
    "ParallelTempering": mc.ParallelTempering(),
    "SimulatedTempering": mc.SimulatedTempering(),
    "EvolutionaryMC": mc.EvolutionaryMC(),
    "Stretch": mc.Stretch(),
    "Snooker": mc.Snooker(),
    "ConjugateGradientMC": mc.ConjugateGradientMC(),
    "DynamicWeighting": mc.DynamicWeighting(),
    "TemperedDynamicWeighting": mc.TemperedDynamicWeighting(),
    "SAMC": mc.SAMC(edges=EDGES),
    "Multicanonical": mc.Multicanonical(edges=EDGES),
}
KERNELS = TUNED | {
    "MetropolisHastings": mc.MetropolisHastings(jump),
    "MultipleTryHastings": mc.MultipleTryHastings(jump, no_preference),
    "EllipticalSlice": mc.EllipticalSlice(0.0, 9.0),
}
SCALES = np.array([1e-6, 1e6], np.float32)
DENSITIES = {
    "cone": lambda x: -jnp.linalg.norm(x),
    "where trap": lambda x: jnp.where(x[0] > 0, -jnp.sqrt(x[0]), 0) + normal(x),
    "bare log": lambda x: jnp.log(x[0]) - x[0] + normal(x[1]),
    "infinite": lambda x: jnp.where(x[0] > 1.5, jnp.inf, normal(x)),
    "flat": lambda x: 0 * x[0],
    "scales": lambda x: normal(x / SCALES),
    "huge constant": lambda x: 1e8 + normal(x),
}


def any_density(p, number):
    """One program for all of them, so that a kernel is compiled once."""
    return jax.lax.switch(number, list(DENSITIES.values()), jnp.stack([p["a"], p["b"]]))


@pytest.fixture(scope="module", params=KERNELS)
def name(request):
    yield request.param
    jax.clear_caches()


@pytest.fixture
def run(name):
    # A few draws hold most of the dynamic weights, so the same precision takes many more.
    enough = 120_000 if "DynamicWeighting" in name else 6000

    def sample(density, start=(1.0, 1.0), draws=enough):
        position = dict(zip("ab", np.asarray(start, "f").T, strict=True))
        position = mc.PerChain(position) if np.ndim(start) == 2 else position
        number = np.int32(list(DENSITIES).index(density))
        return quietly(0, any_density, position, KERNELS[name], args=(number,), draws=draws)

    return sample


def assert_right(result, exact, fn, error):
    assert_mean(result, exact, fn)
    assert np.all(result.mcse(fn) < error)


def expect_bias(request, applies):
    reason = "Estimates from dynamic weights are biased; see docs/weighting.md."
    request.applymarker(pytest.mark.xfail(applies, reason=reason, strict=True))


def test_a_start_without_a_finite_density(run):
    with pytest.raises(mc.SamplingError, match="-inf"):
        run("bare log", (0.0, 0.0))
    with pytest.raises(mc.SamplingError, match=r"(?i)chain 2.*NaN"):
        run("bare log", [[1, 0], [2, 0], [-1, 0], [1, 1]])


def test_a_nan_gradient_at_the_start(run, name, request):
    expect_bias(request, name == "DynamicWeighting")
    assert_right(run("cone", (0.0, 0.0)), 2, lambda p: jnp.hypot(p["a"], p["b"]), 0.1)


def test_the_where_trap(run, name):
    if name == "WALNUTS":
        pytest.skip("Without a gradient it halves every step to the limit, which takes minutes.")
    left = (np.pi / 2) ** 0.5
    right = integrate.quad(lambda x: np.exp(-(x**0.5) - x**2 / 2), 0, 20)[0]
    assert_right(run("where trap"), left / (left + right), lambda p: p["a"] < 0, 0.03)


def test_a_bare_log(run, name, request):
    result = run("bare log")
    assert "nan_density" in causes(result)
    expect_bias(request, name == "TemperedDynamicWeighting")
    assert_right(result, 2, lambda p: p["a"], 0.1)


def test_an_infinite_density(run):
    with pytest.raises(mc.SamplingError, match=r"\+inf"):
        run("infinite")


def test_a_flat_density(run, name):
    if name not in TUNED:  # with a fixed step, chains only drift apart
        assert "rhat" in causes(run("flat"))
        return
    with pytest.raises(mc.SamplingError, match="improper"):
        run("flat", draws=100)


def test_scales_twelve_orders_apart(run, name):
    result = run("scales", (0.0, 0.0))
    if name not in TUNED:
        assert result.problems
        return
    np.testing.assert_allclose(np.sqrt([*result.variance().values()]), SCALES, 0.1)


def test_a_huge_constant(run):
    with pytest.raises(mc.SamplingError, match=r"rounding.*float64"):
        run("huge constant", draws=100)


def test_what_is_refused_before_any_step(name, compilations):
    def sample(density=normal, **options):
        return mc.sample(0, density, {"a": 1.0, "b": np.ones(2)}, KERNELS[name], **options)

    with pytest.raises(mc.SamplingError, match="summed"):
        sample(lambda p: -(p["b"] ** 2))
    with pytest.raises(mc.SamplingError, match="'c'"):
        sample(constraints={"c": mc.constraints.positive})
    with pytest.raises(mc.SamplingError, match=r"GiB.*stream="):
        sample(draws=10**9, chains=1000)
    assert len(compilations) < 10  # a few scalar operations at most
    with pytest.raises(mc.SamplingError, match=r"'a' violates"):
        sample(constraints={"a": mc.constraints.less_than(0)})


def test_odd_positions_tiny_runs_and_new_data(name, compilations, x64):
    def density(p, y):
        return normal(jax.tree.map(lambda x: x - y - shift, p)).reshape(1)

    def sample(key=0, y=0.0, **options):
        options = {"args": (np.float32(y),), "chains": 1, "warmup": 19, "draws": 5} | options
        return quietly(key, density, start, KERNELS[name], **options)

    shift = np.zeros(1, "f")
    start = {"a": 0.5, "b": {"empty": np.zeros(0, "f"), "count": 1, "z": np.ones((1, 2), "f")}}
    for warmup, draws in ((0, 1), (1, 1), (19, 5)):
        result = sample(warmup=warmup, draws=draws)
        assert jax.tree.structure(result.draws) == jax.tree.structure(start)
        for x in jax.tree.leaves((result.draws, result.state.position)):
            assert x.dtype == np.float32 and np.isfinite(x).all()
        assert list(result.summary()) == ["a", "b.count", "b.z[0, 0]", "b.z[0, 1]"]
        assert draws > 1 or np.isnan(result.summary()["a"]["rhat"])
    if result.log_weights is None:
        assert len(az.summary(result.to_arviz())) == 4

    compilations.clear()
    np.testing.assert_array_equal(sample(jax.random.PRNGKey(0)).draws["a"], result.draws["a"])
    moved = sample(y=0.25).draws["a"]
    shift = shift + 0.25
    np.testing.assert_allclose(sample().draws["a"], moved, atol=0.05)
    assert not [program for program in compilations if "loop" in program or "call" in program]
    assert (moved != result.draws["a"]).any()
    assert result.problems


def test_nan_in_one_of_several_data_sets(name):
    def fit(y):
        start, density = {"a": 0.0, "b": 0.0}, lambda p, y: normal((p["a"] - y, p["b"]))
        return mc.sample(0, density, start, KERNELS[name], args=(y,), draws=2000, progress=True)

    data = np.array([1.0, np.nan, -2.0], "f")
    result = jax.jit(jax.vmap(fit))(data)
    assert result.valid.tolist() == [True, False, True] and np.isnan(result.draws["a"][1]).all()
    assert_mean(jax.tree.map(lambda x: x[::2], result), data[::2], lambda p: p["a"])
    assert (1,) in [p.member for p in result.problems if p.cause == "bad_start_density"]
