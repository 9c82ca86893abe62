"""A fresh process, with no compilation cache, to a printed summary of eight schools."""

import os
import pathlib
import subprocess
import sys

from benchmarks.report import table, timed

DATA = """
import jax, jax.numpy as jnp, numpy as np
y = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
sigma = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
"""

# Vectorised chains and no progress bar start fastest.
NUMPYRO = """
import numpyro, numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

def model():
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    tau = numpyro.sample("tau", dist.HalfCauchy(5))
    z = numpyro.sample("z", dist.Normal(0, 1).expand([8]))
    numpyro.sample("y", dist.Normal(mu + tau * z, sigma), obs=y)

mcmc = MCMC(NUTS(model), num_warmup=1000, num_samples=1000, num_chains=4,
            chain_method="vectorized", progress_bar=False)
mcmc.run(jax.random.key(0))
mcmc.print_summary()
"""

# One program for the whole run.
BLACKJAX = """
import blackjax
from jax.scipy.stats import cauchy, norm

def logdensity(x):
    mu, tau, z = x[0], jnp.exp(x[1]), x[2:]
    prior = norm.logpdf(mu, 0, 5) + cauchy.logpdf(tau, 0, 5) + x[1]
    return prior + jnp.sum(norm.logpdf(z) + norm.logpdf(y, mu + tau * z, sigma))

def chain(seed):
    first, second = jax.random.split(jax.random.key(seed))
    warmup = blackjax.window_adaptation(blackjax.nuts, logdensity)
    (state, settings), _ = warmup.run(first, jnp.zeros(10), 1000)
    def step(state, key):
        state = blackjax.nuts(logdensity, **settings).step(key, state)[0]
        return state, state.position
    return jax.lax.scan(step, state, jax.random.split(second, 1000))[1]

draws = np.asarray(jax.jit(lambda seeds: jax.lax.map(chain, seeds))(np.arange(4)))
print(draws.mean((0, 1)), draws.std((0, 1)))
"""

BLACKJAX_DIAGNOSTICS = """
from blackjax.diagnostics import effective_sample_size, potential_scale_reduction
print(jax.jit(lambda x: (effective_sample_size(x), potential_scale_reduction(x)))(draws))
"""

IMPORT = """
import time, jax
began = time.perf_counter()
import jaxmc
print(time.perf_counter() - began)
"""


def main(names):
    example = pathlib.Path(__file__).parents[1] / "examples" / "eight_schools.py"
    commands = {
        "jaxmc": [example],
        "NumPyro": ["-c", DATA + NUMPYRO],
        "BlackJAX": ["-c", DATA + BLACKJAX + BLACKJAX_DIAGNOSTICS],
        "BlackJAX, with no R-hat or ESS": ["-c", DATA + BLACKJAX],
    }
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}

    def run(command):
        subprocess.run([sys.executable, *command], check=True, capture_output=True, env=environment)

    rounds = [
        {name: timed(run, command)[0] for name, command in commands.items()} for _ in range(3)
    ]
    best = {name: min(times[name] for times in rounds) for name in commands}
    rows = [[name, seconds, seconds / best["jaxmc"]] for name, seconds in best.items()]
    table(
        "Seconds from a fresh process to a summary, best of 3",
        ["Library", "Seconds", "Ratio"],
        rows,
    )
    seconds = min(float(subprocess.check_output([sys.executable, "-c", IMPORT])) for _ in range(3))
    print(f"\n`import jaxmc` adds {seconds:.2f} s to `import jax`.")
