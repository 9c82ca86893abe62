"""Inference without a normaliser or a likelihood, each answer beside its exact value."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxmc as mc
from jaxmc import direct, lattice


def show(what, value, error, exact):
    print(f"  {what:44}{value:10.5f} +- {error:.5f}   exact {exact:.5f}")


print("Monte Carlo maximum likelihood")
rng, positive = np.random.default_rng(0), mc.constraints.positive
normals, waits = rng.normal(1, 1, 100), rng.exponential(0.5, 100)
fit = mc.maximum_likelihood(
    0, lambda mu: lambda x: -((x - mu) ** 2) / 2, normals, 0.0, stacked=True
)
show("The mean of a normal", fit.estimate, fit.mcse, normals.mean())


def exponential(rate):
    return mc.Target(lambda x: -rate * x, constraints=positive)


fit = mc.maximum_likelihood(1, exponential, waits, 1.0, constraints=positive, stacked=True)
show("The rate of an exponential", fit.estimate, fit.mcse, 1 / waits.mean())

print("\nABC for the mean of 100 normals, observed as 1, within 0.1, under a prior on (0, 2)")


def simulate(key, theta):
    return jnp.mean(theta + jax.random.normal(key, (100,)))


kept = mc.abc_rejection(
    2, lambda key: 2 * jax.random.uniform(key), simulate, 1.0, 0.1, draws=10_000
)
variance = direct.average((kept.draws - 1) ** 2)
show("Variance by rejection", variance.value, variance.mcse, 0.04 / 3)
target = mc.ABC(lambda theta: 0.0, simulate, 1.0, 0.1)
result = mc.sample(3, target, 1.0, constraints=mc.constraints.interval(0, 2), draws=10_000)
show("Variance by MCMC", *(f(lambda x: (x - 1) ** 2) for f in (result.mean, result.mcse)), 0.04 / 3)

print("\nThe coupling of a 4 x 4 Ising lattice with a bond sum of 16, under a prior on (0, 1)")
spins = np.ones((4, 4), np.int8)
spins[0] = -1
target = mc.Intractable(lambda k: 0.0, lambda k: lattice.Ising((4, 4), k), spins)
for kernel in (mc.Exchange(), mc.Moller(), mc.DoubleMH()):
    result = mc.sample(
        4, target, 0.3, kernel, constraints=mc.constraints.interval(0, 1), draws=10_000
    )
    show(f"{type(kernel).__name__}: mean", result.mean(), result.mcse(), 0.327237)

print("\nDouble MH on an open 3 x 3 lattice with a bond sum of 6: too few inner sweeps bias it")
target = mc.Intractable(
    lambda k: 0.0, lambda k: lattice.Ising((3, 3), k, periodic=False), spins[:3, :3]
)
couplings = (np.arange(1000) + 0.5) / 1000
every = 2 * np.indices([2] * 9).reshape(3, 3, -1) - 1
sums = (every[1:] * every[:-1]).sum((0, 1)) + (every[:, 1:] * every[:, :-1]).sum((0, 1))
exact = np.average(couplings, weights=1 / np.exp(np.outer(couplings, sums - 6)).sum(1))
for sweeps in (1, 4, 100):
    kernel = mc.DoubleMH(lattice.RandomSite(heat_bath=True), sweeps, step_size=2.0)
    result = mc.sample(
        4, target, 0.3, kernel, constraints=mc.constraints.interval(0, 1), warmup=0, draws=10_000
    )
    if sweeps < 100:
        print(f"  {f'With {sweeps}':44}{result.mean():10.5f} +- {result.mcse():.5f}")
show(f"With {sweeps}", result.mean(), result.mcse(), exact)

print("\nExact draws of 3 x 3 lattices: the mean bond sum")
keys = jax.random.split(jax.random.key(5), 4000)
models = (
    (lattice.Autologistic((3, 3), 0.1, 0.4, periodic=False), 5.890995),
    (lattice.Potts((3, 3), 3, 1.0), 15.626321),
)
for model, exact in models:
    bonds = direct.average(jax.vmap(model.draw_exact)(keys), model.bond_sum)
    show(type(model).__name__, bonds.value, bonds.mcse, exact)

print("\nAn open 3 x 3 autonormal lattice with a coupling of 0.2")
log_z = lattice.Autonormal((3, 3), 0.2, periodic=False).log_normalizer()
path = np.eye(3, k=1) + np.eye(3, k=-1)
precision = np.eye(9) - 0.2 * (np.kron(path, np.eye(3)) + np.kron(np.eye(3), path))
exact = np.linalg.slogdet(2 * np.pi * np.linalg.inv(precision))[1] / 2
print(f"  {'log Z':44}{log_z:10.4f}   exact {exact:.4f}")
