"""Chains that do not wait for each other give the draws of chains that do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmc as mc
from jaxmc.core.program import equations
from jaxmc.core.ticking import Pace
from jaxmc.run import host, loop, pacing
from jaxmc.tuning.default import DefaultTuner
from tests.cases import CASES
from tests.helpers import assert_mean, assert_skewed, normal, quietly, skewed

slow = pytest.mark.slow
SCALES = np.array([0.3, 1.0, 4.0])


def uneven(x, scales=SCALES):
    return skewed(x[:2] / scales[:2]) + normal(x[2:] / scales[2])


def at_pace(monkeypatch, pace, ticks):
    """Chains that keep together take that many steps in a block instead."""
    counts = {"unrolled" if pace is Pace.TOGETHER else "ticks": ticks}
    if counts.get("unrolled", 1) > 1:
        counts["may_mark"] = False  # as on a GPU
    monkeypatch.setattr(pacing, "paced", lambda job, *_: job.replace(pace=pace, **counts))


def assert_same(result, expected):
    parts = [(r.draws, r.info, r.evidence.counts, r.kernel, r.state) for r in (result, expected)]
    for ours, theirs in zip(*map(jax.tree.leaves, parts), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize(
    ("kernel", "pace", "ticks", "chains"),
    [
        (mc.NUTS(max_depth=4), Pace.FREE, 4, 9),
        pytest.param(mc.NUTS(), Pace.FREE, 1, 3, marks=slow),
        pytest.param(mc.NUTS(max_depth=4), Pace.FLAT, 4, 9, marks=slow),
        pytest.param(mc.NUTS(min_length=3.0), Pace.FLAT, 3, 2, marks=slow),
        pytest.param(mc.Slice(), Pace.FREE, 4, 9, marks=slow),
        pytest.param(mc.Slice(along="directions"), Pace.FLAT, 4, 3, marks=slow),
        pytest.param(mc.HMC(), Pace.TOGETHER, 3, 9, marks=slow),
        pytest.param(mc.RandomWalk(), Pace.TOGETHER, 8, 3, marks=slow),
        pytest.param(mc.Compose(mc.MALA(), mc.RandomWalk()), Pace.TOGETHER, 2, 9, marks=slow),
        pytest.param(mc.Stretch(members=8), Pace.TOGETHER, 4, 2, marks=slow),
        pytest.param(mc.ParallelTempering(mc.MALA(), rungs=3), Pace.TOGETHER, 2, 1, marks=slow),
        pytest.param(mc.SAMC(mc.RandomWalk(), edges=[2.0, 4.0]), Pace.TOGETHER, 2, 2, marks=slow),
    ],
    ids=lambda x: type(x).__name__ if isinstance(x, mc.Kernel) else str(x),
)
def test_the_pace_changes_no_draw(kernel, pace, ticks, chains, monkeypatch, x64):
    def run():
        return quietly(0, uneven, np.zeros(3), kernel, chains=chains, warmup=24, draws=7, thin=3)

    at_pace(monkeypatch, Pace.TOGETHER, 1)
    expected = run()
    at_pace(monkeypatch, pace, ticks)
    result = run()
    assert_same(result, expected)
    monkeypatch.setattr(host, "_CHUNK_SECONDS", 0)  # chunks of one step, which end within rows
    np.testing.assert_array_equal(run().draws, result.draws)


@slow
def test_the_pace_follows_a_kernel_that_warm_up_wraps(monkeypatch):
    """`ModeJumps` has no ticks. Here the second mode counts only once warm-up is under way."""
    monkeypatch.setattr(pacing, "is_cpu", lambda: False)
    monkeypatch.setattr(DefaultTuner, "revised", lambda self, *args: (late(self), args[3]))

    def late(tuner):
        seen = tuner.sighting
        return tuner.replace(sighting=seen._replace(has_rival=np.False_, doubtful=seen.summits))

    def logdensity(x):
        return jnp.logaddexp(np.log(0.7) + normal(x - 20), np.log(0.3) + normal(x + 20))

    result = quietly(0, logdensity, np.ones(2))
    assert isinstance(result.kernel, mc.ModeJumps)
    assert_mean(result, 0.7, lambda x: x[0] > 0)


@slow
def test_the_pace_of_a_gpu_is_right(monkeypatch):
    monkeypatch.setattr(pacing, "is_cpu", lambda: False)
    assert_skewed(quietly(0, skewed, np.zeros(2), mc.NUTS(), chains=16))


@pytest.mark.parametrize("kernel", [mc.NUTS(), pytest.param(mc.MALA(), marks=slow)], ids=type)
def test_a_gpu_reads_one_condition_for_a_block_of_ticks(kernel, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    seen, right = [], loop._on_devices

    def spy(*args):
        seen.append(jax.make_jaxpr(right)(*args))
        return right(*args)

    monkeypatch.setattr(loop, "_on_devices", spy)
    jax.eval_shape(lambda key: mc.sample(key, uneven, np.zeros(3), kernel, warmup=0), 0)
    names = [equation.primitive.name for equation in equations(seen[0].jaxpr)]
    assert (names.count("while"), names.count("cond")) == (1, 0)


@slow
@pytest.mark.parametrize("name", CASES)
def test_every_kernel_has_a_loop_for_a_gpu(name, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    kernel, target, starts = CASES[name]
    first = mc.PerChain(jax.tree.map(lambda x: x[:1], starts))
    run = jax.jit(lambda key: mc.sample(key, target, first, kernel, warmup=20, draws=5).valid)
    assert "stablehlo.while" in run.trace(0).lower(lowering_platforms=("cuda",)).as_text()


def calls_of_the_density(run):
    """How many batched calls `run(logdensity)` makes, and its result."""
    calls = []

    def logdensity(x, scales):
        jax.debug.callback(lambda: calls.append(1))  # no argument, so once for the whole batch
        return uneven(x, scales)

    result = jax.block_until_ready(run(logdensity))
    jax.effects_barrier()
    return len(calls), result


@slow
def test_under_vmap_no_run_waits_at_each_step(monkeypatch):
    monkeypatch.setattr(pacing, "_runs_best_alone", lambda job: False)
    scales = np.random.default_rng(0).uniform(0.5, 3, (32, 3)).astype("f")

    def fit(logdensity, key, scales):
        return mc.sample(
            key, logdensity, np.zeros(3), mc.NUTS(0.15), args=(scales,), warmup=0, draws=200
        )

    calls, result = calls_of_the_density(
        lambda logdensity: jax.vmap(lambda *data: fit(logdensity, *data))(jnp.arange(32), scales)
    )
    gradients = np.asarray(result.info.num_gradients)
    own_needs = (-(-gradients // 4) * 4).sum(-1).max()
    assert own_needs <= calls <= own_needs + 10 < gradients.max((0, 1)).sum()


@slow
@pytest.mark.parametrize("alone", [False, True])
@pytest.mark.parametrize("has_rule", [False, True])
def test_mapped_runs_equal_separate_ones(alone, has_rule, monkeypatch, x64):
    monkeypatch.setattr(pacing, "_runs_best_alone", lambda job: alone)
    jax.clear_caches()
    same = jax.custom_jvp(lambda x: x)
    same.defjvps(lambda tangent, *_: tangent)

    def fit(scales):
        def logdensity(x):
            return uneven(same(x) if has_rule else x, scales)

        return mc.sample(0, logdensity, np.zeros(3), mc.NUTS(), warmup=24, draws=5, thin=2)

    scales = SCALES * np.array([[[1.0], [2.0]], [[0.5], [3.0]]])
    mapped = jax.vmap(jax.vmap(fit))(scales)
    assert_same(jax.tree.map(lambda x: x[1, 0], mapped), jax.jit(fit)(scales[1, 0]))


def test_only_a_costly_density_ticks_freely_on_a_cpu():
    def pace(rows, chains):
        def logdensity(x):
            return normal(jnp.tanh(np.ones((rows, 3), "f") @ x))

        states = jax.eval_shape(
            jax.vmap(lambda x: mc.NUTS().init(logdensity, x)), jnp.zeros((chains, 3))
        )
        job = loop.Job(None, mc.Target(logdensity), None, 1)
        return pacing.paced(job, mc.NUTS().tuner(), states).pace

    if not pacing.is_cpu():
        pytest.skip("an accelerator always ticks freely")
    assert [pace(10, 64), pace(2000, 4), pace(10**5, 1)] == [Pace.TOGETHER] * 3
    assert [pace(2000, 64), pace(10**5, 4)] == [Pace.FREE] * 2
