"""Two chains that are geometrically ergodic but not uniformly so, simulated beside exact values."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

import jaxmc as mc
from jaxmc import direct, markov

DRAWS = 100_000


def show(what, value, error, exact):
    print(f"  {what:44}{value:9.5f} +- {error:.5f}   exact {exact:.5f}")


print("Metropolis on Exp(1) with U(-1, 1) steps, and V = exp(x / 2)")
kernel = mc.MetropolisHastings(lambda key, x: x + jax.random.uniform(key, minval=-1, maxval=1))


def exponential(x):
    return jnp.where(x > 0, -x, -jnp.inf)


def step(key, x):
    return kernel.step(key, exponential, kernel.init(exponential, x))


points = np.array([0.213, 0.5, 1.0, 5.0, 50.0])  # the offset is largest at the first
found = markov.estimate_drift(
    0,
    lambda key, x: step(key, x)[0].position,
    lambda x: jnp.exp(x / 2),
    points,
    points < 1,
    draws=DRAWS,
)
rate = 2 * (1 - np.exp(-0.5)) + np.exp(-1) / 2
for i in (2, 3, 4):
    show(f"PV / V at {points[i]:g}", found.ratio[i], found.mcse[i], rate)
show("offset on [0, 1)", found.offset, np.hypot(found.mcse[0], found.mcse[-1]), 0.1125)
print("  The drift condition", "holds." if found.holds else "fails.")
print("  Yet from x it takes x - 1 steps to reach [0, 1], so the worst distance stays at 1.")
keys = jax.random.split(jax.random.key(1), DRAWS)
starts = np.random.default_rng(1).exponential(size=DRAWS)
accepted = direct.average(jax.jit(jax.vmap(step))(keys, starts)[1].accepted)
show("acceptance rate", accepted.value, accepted.mcse, 1 - np.exp(-1))

print("\nGibbs on a bivariate normal with correlation 0.9, and V = 1 + x^2")
rho = 0.9


def sweep(key, x):
    """The first coordinate after the second is redrawn, and then itself."""
    noise = (1 - rho**2) ** 0.5 * jax.random.normal(key, (2,))
    return rho * (rho * x + noise[0]) + noise[1]


points = np.array([0.0, 2.0, 50.0])
found = markov.estimate_drift(2, sweep, lambda x: 1 + x**2, points, points < 2, draws=DRAWS)
for x, ratio, error in zip(points, found.ratio, found.mcse, strict=True):
    show(f"PV / V at {x:g}", ratio, error, rho**4 + 2 * (1 - rho**4) / (1 + x**2))
print("  The drift condition", "holds." if found.holds else "fails.")
sweep_all = jax.jit(jax.vmap(sweep))
for start, sweeps, exact in ((3, 1, 0.879746), (3, 10, 0.145266), (3, 20, 0.01769), (1000, 20, 1)):
    x = np.full(DRAWS, start, np.float32)
    for key in jax.random.split(jax.random.key(3), sweeps):
        x = sweep_all(jax.random.split(key, DRAWS), x)
    decay = rho ** (2 * sweeps)
    overlap = stats.norm.pdf(x) / stats.norm.pdf(x, decay * start, (1 - decay**2) ** 0.5)
    distance = direct.average(np.maximum(1 - overlap, 0))
    show(f"distance {sweeps} sweeps after {start}", distance.value, distance.mcse, exact)
