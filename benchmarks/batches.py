"""Many chains at fixed settings, on whatever device is present, in float32."""

import warnings
from unittest import mock

import blackjax
import jax
import jax.numpy as jnp
import numpy as np

import jaxmc as mc
from benchmarks import steps
from benchmarks.report import best_time, table
from jaxmc.run import pacing

ON_CPU = jax.default_backend() == "cpu"
RNG = np.random.default_rng(0)
FEATURES = RNG.normal(size=(1000, 25)).astype(np.float32)
SIGNS = np.sign(FEATURES @ RNG.normal(0, 0.3, 25) + RNG.logistic(size=1000)).astype(np.float32)


def logistic(weights):
    scores = jnp.matmul(FEATURES, weights, precision="highest")
    return jnp.sum(jax.nn.log_sigmoid(SIGNS * scores)) - jnp.sum(weights**2) / 2


def heavy_tailed(weights):
    """A regression whose trajectories vary in length, through a Cauchy prior on spare weights."""
    return logistic(weights[:25]) - jnp.sum(jnp.log1p((weights[25:] / 0.2) ** 2) * 2)


MODELS = {"Eight schools": (steps.logdensity, 10, 0.3), "Logistic": (logistic, 25, 0.04)}


def _run(logdensity, starts, kernel, draws, **options):
    with warnings.catch_warnings(action="ignore", category=mc.SamplingWarning):
        return mc.sample(
            0, logdensity, mc.PerChain(starts), kernel, warmup=0, draws=draws, **options
        )


def _settled(logdensity, size, step_size, chains):
    starts = RNG.normal(0, 0.1, (chains, size)).astype(np.float32)
    return np.asarray(_run(logdensity, starts, mc.HMC(step_size, 8), 15).state.position)


def _draws_rows():
    chains = 1024
    for model in MODELS:
        density, size, step = MODELS[model]
        starts, ones = _settled(density, size, step, chains), jnp.ones(size)
        pairs = {
            "RandomWalk": (mc.RandomWalk(step), blackjax.normal_random_walk(density, step * ones)),
            "MALA": (mc.MALA(step), blackjax.mala(density, step**2 / 2)),
            "HMC": (mc.HMC(step, 8), blackjax.hmc(density, step, ones, 8)),
            "NUTS": (mc.NUTS(step), blackjax.nuts(density, step, ones)),
        }
        for name, (ours, theirs) in pairs.items():
            count = 4000 if name in ("RandomWalk", "MALA") else 1000
            count //= (2 if size == 10 else 10) if ON_CPU else 1
            fewer = count // (1 if ON_CPU else 8 if name == "NUTS" else 2)  # its rate is steady
            peer = best_time(steps.scanned(theirs.init, theirs.step, lambda _: 1, fewer), starts)[0]
            own = best_time(_run, density, starts, ours, count)[0]
            rates = fewer * chains / peer, count * chains / own
            yield [model, name, *rates, rates[1] / rates[0]]


def draws():
    title = f"Draws per second of 1,024 chains on {jax.devices()[0].device_kind}"
    table(title, ["Target", "Kernel", "BlackJAX", "`sample`", "Ratio"], _draws_rows())


def ticks():
    rows = []
    for chains in (16, 256):
        starts = _settled(heavy_tailed, 27, 0.04, chains)
        call = (heavy_tailed, starts, mc.NUTS(0.04), (1600 if ON_CPU else 64000) // chains + 30)
        with mock.patch.object(pacing, "paced", lambda job, *_: job.replace(tile=1024)):
            waiting = best_time(_run, *call)[0]
        free, result = best_time(_run, *call)
        lengths = result.info.num_gradients
        rows.append([chains, lengths.max(0).mean() / lengths.mean(), waiting, free, waiting / free])
    header = ["Chains", "Longest trajectory over the mean", "Waiting", "Free", "Ratio"]
    table("Seconds of NUTS on a regression with heavy tails", header, rows)


def devices(names):
    starts, rows = _settled(logistic, 25, 0.04, 64), []
    for count in sorted({1, jax.device_count()}):
        mesh = jax.sharding.Mesh(jax.devices()[:count], ("chains",))
        seconds = best_time(lambda m: _run(logistic, starts, mc.NUTS(0.04), 200, mesh=m), mesh)[0]
        rows.append([count, seconds])
    table("Seconds of NUTS on a logistic regression, 64 chains", ["Devices", "Seconds"], rows)


def main(names):
    parts = {part.__name__: part for part in (draws, ticks)}
    for name in names or parts:
        parts[name]()
