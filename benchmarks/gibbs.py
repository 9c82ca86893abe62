"""NUTS within Gibbs against NumPyro's `DiscreteHMCGibbs`, in effective draws per second.

The model is a regression in which a bit switches each predictor on. Both sides run 4 chains with
their default warm-up, as compiled code, and are checked against enumeration of the bits.
"""

import itertools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special, stats

import jaxmc as mc
from benchmarks.report import table, timed
from benchmarks.samplers import CHAINS, WARMUP

DRAWS, SEEDS, PRIOR_SD = 5000, range(3), 0.3


def _data(rows, size):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, size))
    return x.astype("f"), (x @ np.linspace(0, 3, size) / rows**0.5 + rng.normal(size=rows)).astype(
        "f"
    )


def _exact_inclusion(x, y):
    bits = np.array(list(itertools.product([0, 1], repeat=x.shape[1])))
    log_masses = []
    for on in bits.astype(bool):
        precision = x[:, on].T @ x[:, on] + np.eye(on.sum()) / PRIOR_SD**2
        fit = x[:, on].T @ y @ np.linalg.solve(precision, x[:, on].T @ y)
        log_masses.append((fit - np.linalg.slogdet(precision * PRIOR_SD**2)[1]) / 2)
    return special.softmax(log_masses) @ bits


def _jaxmc(x, y):
    def logdensity(p, x, y):
        misfit = y - x @ (p["on"] * p["slope"])
        return -(jnp.sum(misfit**2) + jnp.sum((p["slope"] / PRIOR_SD) ** 2)) / 2

    kernel = mc.Gibbs({"on": mc.BitFlip(), "slope": mc.NUTS()})
    start = {"on": np.zeros(x.shape[1], int), "slope": np.zeros(x.shape[1])}

    def run(seed):
        with warnings.catch_warnings(action="ignore", category=mc.SamplingWarning):
            return mc.sample(seed, logdensity, start, kernel, args=(x, y), draws=DRAWS).draws

    return run


def _numpyro(x, y, modified, parallel):
    import numpyro
    import numpyro.distributions as dist
    from numpyro.infer import NUTS, DiscreteHMCGibbs

    def model(x, y):
        on = numpyro.sample("on", dist.Bernoulli(0.5).expand(x.shape[1:]))
        slope = numpyro.sample("slope", dist.Normal(0, PRIOR_SD).expand(x.shape[1:]))
        numpyro.sample("y", dist.Normal(x @ (on * slope), 1), obs=y)

    kernel = DiscreteHMCGibbs(NUTS(model), modified=modified)

    def chain(state, x, y):
        def step(state, _):
            state = kernel.sample(state, (x, y), {})
            return state, state.z

        draws = jax.lax.scan(step, state, length=WARMUP + DRAWS)[1]
        return jax.tree.map(lambda rows: rows[WARMUP:], draws)

    # Finding starts is left out of NumPyro's time, because it compiles anew at every call.
    starts = [kernel.init(jax.random.key(c), WARMUP, None, (x, y), {}) for c in range(CHAINS)]
    starts, axes = jax.tree.map(lambda *leaves: jnp.stack(leaves), *starts), (0, None, None)
    chains = jax.pmap(chain, in_axes=axes) if parallel else jax.jit(jax.vmap(chain, axes))

    def run(seed):
        keys = jax.random.split(jax.random.key(seed), CHAINS)
        return jax.device_get(chains(starts._replace(rng_key=keys), x, y))

    return run


def _speed(run, exact):
    """The median of the smallest bulk ESS per second; zero for a run whose answer is wrong."""
    run(0)
    speeds = []
    for seed in SEEDS:
        seconds, draws = timed(run, seed)
        misses = np.abs(draws["on"].mean((0, 1)) - exact) / mc.diagnostics.mcse(draws["on"])
        ess = min(np.nanmin(leaf) for leaf in jax.tree.leaves(mc.diagnostics.ess(draws)))
        speeds.append(ess / seconds if np.nanmax(misses) < stats.norm.isf(1e-6) else 0)
    return np.median(speeds)


def main(names):
    rows = []
    for shape in ((50, 4), (500, 12)):
        x, y = _data(*shape)
        exact = _exact_inclusion(x.astype(float), y.astype(float))
        settings = itertools.product((False, True), repeat=2)
        peer = max(_speed(_numpyro(x, y, *setting), exact) for setting in settings)
        ours = _speed(_jaxmc(x, y), exact)
        rows.append([*shape, ours, peer, ours / peer])
    header = ["Rows", "Predictors", "jaxmc", "NumPyro", "Ratio"]
    table("NUTS within Gibbs: smallest bulk ESS per second, once compiled", header, rows)
