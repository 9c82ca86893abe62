"""The fused back end against vmapped BlackJAX and against jaxmc's XLA path. It needs a GPU."""

import functools
import itertools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxmc as mc
from benchmarks.report import best_time, table, timed
from jaxmc.run import backend, fused

CHAINS, THIN, FITS = (1024, 65_536), 10, 10_000
MODELS = ("eight schools", "logistic 100 x 5", "autoregression 20")
KERNELS = {
    "RandomWalk": mc.RandomWalk(metric="diagonal"),
    "HMC": mc.HMC(num_steps=8, jitter=0.0, metric="diagonal"),
    "NUTS": mc.NUTS(metric="diagonal", min_length=0.0),
}
# Draws kept of all chains together, and at most of each.
KEPT, MOST_DRAWS = 2**22, {"RandomWalk": 4096, "HMC": 1024, "NUTS": 128}
# BlackJAX's run is this many times shorter. It is one program, so its rate does not depend on that.
PEER_SHORTENING = {"RandomWalk": 2, "HMC": 8, "NUTS": 32}
GRID = {"size": (5, 20, 50), "rows": (10, 100, 1000, 10_000), "chains": (32, 1024, 65_536)}
LEAST_SECONDS = 0.3
# The sizes at which the tests run this file on a CPU.
TINY = {
    "CHAINS": (64,),
    "FITS": 2,
    "KEPT": 256,
    "MODELS": MODELS[1:2],
    "GRID": {"size": (2,), "rows": (40,), "chains": (3,)},
    "LEAST_SECONDS": 0.0,
}

EFFECTS = np.float32([28, 8, -3, 7, -1, 1, 18, 12])
ERRORS = np.float32([15, 10, 16, 11, 9, 11, 10, 18])


def schools(x, effects=EFFECTS):
    tau, z = jnp.exp(x[1]), x[2:]
    misfit = (effects - 5 * x[0] - tau * z) / ERRORS
    return x[1] - jnp.log(1 + (tau / 5) ** 2) - (x[0] ** 2 + jnp.sum(z**2 + misfit**2)) / 2


def logistic(rows, size):
    rng = np.random.default_rng(0)
    design = rng.normal(size=(rows, size))
    signs = np.sign(design @ rng.normal(size=size) / size**0.5 + rng.logistic(size=rows))
    signed = jnp.asarray(design * signs[:, None], jnp.float32)
    return lambda x: jax.nn.log_sigmoid(signed @ x).sum() - x @ x / 2


def autoregression(x):
    """Its shocks have Student's t distribution with 7 degrees of freedom."""
    return -(x[0] ** 2) / 2 - 4 * jnp.sum(jnp.log(1 + (x[1:] - 0.7 * x[:-1]) ** 2 / 7))


def _model(name):
    known = {"eight schools": (schools, 10), "autoregression 20": (autoregression, 20)}
    return known.get(name) or (logistic(100, 5), 5)


def _sample(*args, **options):
    with warnings.catch_warnings(action="ignore", category=mc.SamplingWarning):
        return mc.sample(0, *args, progress=False, **options)


def _tuned(logdensity, size, kernel):
    """Settings that both sides use, and a function that gives starts drawn from the target."""
    options = {"chains": min(CHAINS), "draws": 1, "backend": "xla"}
    result = _sample(logdensity, np.zeros(size, np.float32), kernel, **options)
    return result.kernel, lambda chains: np.resize(result.draws[:, 0], (chains, size))


def _blackjax(logdensity, kernel, draws):
    import blackjax

    step_size, scale = float(kernel.step_size), jnp.asarray(kernel.metric.scale)
    if isinstance(kernel, mc.RandomWalk):
        peer = blackjax.normal_random_walk(logdensity, step_size * scale)
    elif isinstance(kernel, mc.HMC):
        peer = blackjax.hmc(logdensity, step_size, scale**2, kernel.num_steps)
    else:
        peer = blackjax.nuts(logdensity, step_size, scale**2)

    def step(states, key):
        return jax.vmap(peer.step)(jax.random.split(key, len(states.position)), states)[0], None

    def row(states, keys):
        states = lax.scan(step, states, keys)[0]
        return states, states.position

    def run(starts):
        keys = jax.random.split(jax.random.key(0), (draws, THIN))
        return lax.scan(row, jax.vmap(peer.init)(starts), keys)[1].swapaxes(0, 1)

    return jax.jit(run)


def _through_sample(logdensity, kernel, draws, name):
    options = {"warmup": 0, "draws": draws, "thin": THIN, "backend": name}
    return lambda starts: _sample(logdensity, mc.PerChain(starts), kernel, **options).draws


def _seconds(run, starts):
    return best_time(lambda: jax.block_until_ready(run(starts)))


def _agree(draws, others):
    """Whether the chains' last draws have the same first two moments."""
    sides = [np.asarray(x[:, -1], float) for x in (draws, others)]
    a, b = (np.hstack([x, (x - sides[1].mean(0)) ** 2]) for x in sides)
    return np.all(np.abs(a.mean(0) - b.mean(0)) < 4.5 * np.sqrt((a.var(0) + b.var(0)) / len(a)))


def _draws_rows():
    for model, name in itertools.product(MODELS, KERNELS):
        logdensity, size = _model(model)
        kernel, starts_of = _tuned(logdensity, size, KERNELS[name])
        for chains in CHAINS:
            count, starts = min(KEPT // chains, MOST_DRAWS[name]), starts_of(chains)
            fewer = -(-count // PEER_SHORTENING[name])
            seconds, theirs = _seconds(_blackjax(logdensity, kernel, fewer), starts)
            peer = seconds * count / fewer
            row = [model, name, chains, chains * count * THIN / peer]
            ours, xla = (_through_sample(logdensity, kernel, count, x) for x in ("fused", "xla"))
            for run in (ours, jax.jit(ours), jax.jit(xla)):
                seconds, found = _seconds(run, starts)
                row.append(peer / seconds if _agree(found, theirs) else "wrong")
            yield row


def draws():
    header = ["Model", "Kernel", "Chains", "BlackJAX", "Fused", "Fused in `jit`", "XLA in `jit`"]
    title = (
        "Steps per second of BlackJAX, and `sample` as a multiple of that; every tenth is kept. "
        "Outside `jit`, `sample` also copies the draws to the host and checks them."
    )
    table(title, header, _draws_rows())


def _step_seconds(logdensity, kernel, starts, name):
    """The cost of one more step, from runs that are long enough to show it."""

    def seconds(steps):
        options = {"warmup": 0, "draws": 1, "thin": steps, "backend": name}
        return timed(
            functools.partial(_sample, logdensity, mc.PerChain(starts), kernel, **options)
        )[0]

    base, steps = best_time(seconds, 1)[1], 4
    while (extra := seconds(1 + steps) - base) <= max(LEAST_SECONDS, base):
        steps *= 4
    return extra / steps


def tempering():
    kernel, rows = mc.ParallelTempering(mc.RandomWalk(0.6), betas=np.geomspace(0.2, 1, 4)), []
    for chains in CHAINS:
        starts = np.zeros((chains, 10), np.float32)
        ours, xla = (_step_seconds(schools, kernel, starts, name) for name in ("fused", "xla"))
        rows.append([chains, 1e6 * ours, 1e6 * xla, xla / ours])
    title = "Microseconds for a step of `ParallelTempering`, four random walks on eight schools"
    table(title, ["Chains", "Fused", "XLA", "Ratio"], rows)


def fits():
    effects = (EFFECTS + ERRORS * np.random.default_rng(0).normal(size=(FITS, 8))).astype("f")

    def fit(name, key, effects):
        start, kernel = np.zeros(10, np.float32), mc.NUTS()
        result = mc.sample(key, schools, start, kernel, args=(effects,), draws=250, backend=name)
        return result.draws, result.valid

    rows = []
    for name in ("fused", "xla"):
        run = jax.jit(jax.vmap(functools.partial(fit, name), (0, 0)))
        seconds, (found, valid) = _seconds(functools.partial(run, np.arange(FITS)), effects)
        ess = [mc.diagnostics.ess(x).min() for x in np.asarray(found[:100])]
        rows.append([name, seconds, float(valid.mean()), float(FITS * np.mean(ess) / seconds)])
    title = f"{FITS:,} fits of eight schools in one `vmap`: 4 chains, warm-up and 250 draws"
    table(title, ["Back end", "Seconds", "Valid", "Least ESS per second"], rows)


def compiling():
    def first_call(logdensity, kernel, starts, name):
        jax.clear_caches()
        run = _through_sample(logdensity, kernel, 4, name)
        return timed(run, starts)[0]

    rows, fixed = [], (mc.RandomWalk(0.3), mc.HMC(0.1, 8), mc.NUTS(0.1))
    for model, kernel in itertools.product(MODELS, fixed):
        logdensity, size = _model(model)
        args = (logdensity, kernel, np.zeros((min(CHAINS), size), np.float32))
        ours, xla = (first_call(*args, name) for name in ("fused", "xla"))
        rows.append([model, type(kernel).__name__, ours, xla, ours / xla, _automatic(*args, 40)])
    header = ["Model", "Kernel", "Fused", "XLA", "Ratio", "Automatic choice"]
    table("Seconds for a first call of 40 steps, which is mostly compilation", header, rows)


def _automatic(logdensity, kernel, starts, steps):
    """What `backend=None` would take if the fused back end were a default."""
    run = functools.partial(_sample, logdensity, kernel=kernel, warmup=0, draws=1, thin=steps)
    before, backend.FUSED_BY_DEFAULT = backend.FUSED_BY_DEFAULT, True
    try:
        return jax.eval_shape(lambda x: run(mc.PerChain(x)).backend, starts).name
    finally:
        backend.FUSED_BY_DEFAULT = before


def where():
    rows = []
    for size, length in itertools.product(GRID["size"], GRID["rows"]):
        row, logdensity = [size, length], logistic(length, size)
        for chains in GRID["chains"]:
            args = (logdensity, mc.HMC(0.5 / length**0.5, 8), np.zeros((chains, size), np.float32))
            ours, xla = (_step_seconds(*args, name) for name in ("fused", "xla"))
            row.append(f"{xla / ours:.2g} ({_automatic(*args, 10**6)})")
        rows.append(row)
    title = "XLA's time over the fused one for HMC on logistic regression, and the automatic choice"
    table(title, ["Dimension", "Data", *(f"{n:,} chains" for n in GRID["chains"])], rows)


PARTS = {part.__name__: part for part in (draws, tempering, fits, compiling, where)}


def main(names):
    if obstacle := fused.why_not_here():
        print(f"\nThe fused back end cannot be timed here: {obstacle}.")
        return
    print(f"\n{jax.devices()[0].device_kind}, JAX {jax.__version__}")
    for name in names or PARTS:
        PARTS[name]()
