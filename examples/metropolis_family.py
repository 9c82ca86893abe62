"""Metropolis-Hastings and its relatives on small targets, each answer beside its exact value."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxmc as mc


def show(what, result, fn, exact):
    print(f"  {what:44}{result.mean(fn):10.5f} +- {result.mcse(fn):.5f}   exact {exact:.5f}")


def acceptance(result):
    return result.replace(draws=result.info.acceptance_rate)


print("Three states: the asymptotic variance of the state's number")
target, proposal = [0.5, 0.4, 0.1], [[0.5, 0.5, 0], [0.3, 0.5, 0.2], [0, 0.6, 0.4]]
for rule, exact in ((mc.Metropolis(), 1.71333), (mc.Barker(), 2.92333)):
    matrix = mc.markov.metropolis_hastings(target, proposal, rule)
    variance = mc.markov.asymptotic_variance(matrix, [0, 1, 2])
    print(f"  {type(rule).__name__:44}{variance:10.5f}   exact {exact}")

print("\nTen spins in a row, with J = h = 1 and T = 10")
row = mc.lattice.Ising((10,), beta=0.1, field=1.0, periodic=False)
result = mc.sample(0, row, np.ones(10, np.int8), mc.lattice.RandomSite(), draws=20_000)
show("Mean spin", result, row.magnetization, 0.119027)
show("Energy", result, lambda spins: -row.bond_sum(spins) - row.spin_sum(spins), -2.193436)

print("\nA periodic 4 x 4 lattice at a coupling of 0.4")
square = mc.lattice.Ising((4, 4), beta=0.4)
result = mc.sample(0, square, np.ones((4, 4), np.int8), draws=20_000, record=square.magnetization)
show("Size of the mean spin", result, jnp.abs, 0.764712)

print("\nHit-and-run in the unit ball of five dimensions")


def chord(x, direction):
    middle = -x @ direction / (direction @ direction)
    half = jnp.sqrt(middle**2 + (1 - x @ x) / (direction @ direction))
    return middle - half, middle + half


def ball(x):
    return jnp.where(x @ x <= 1, 0.0, -jnp.inf)


result = mc.sample(1, ball, np.zeros(5), mc.HitAndRun(chord=chord), draws=10_000)
show("Squared radius", result, lambda x: x @ x, 5 / 7)

print("\nMALA with a step of 1 on a standard normal")
result = mc.sample(2, lambda x: -(x**2) / 2, 0.0, mc.MALA(1.0), warmup=0, draws=20_000)
show("Acceptance rate", acceptance(result), None, 0.920833)
show("Variance (4/3 without the accept test)", result, jnp.square, 1)

print("\nExp(2), whose edge a proposal can cross")
wide = mc.Independence(jax.random.exponential, lambda x: -x)
for kernel in (mc.MALA(), mc.MultipleTry(), wide):
    result = mc.sample(3, lambda x: jnp.where(x > 0, -2 * x, -jnp.inf), 1.0, kernel, draws=20_000)
    show(f"{type(kernel).__name__}: variance", result, lambda x: (x - 0.5) ** 2, 0.25)

print("\nHMC with 25 steps of 0.25 on exp(-(x - 2) ** 2)")
kernel = mc.HMC(0.25, 25, jitter=0.0)
result = mc.sample(4, lambda x: -((x - 2) ** 2), 2.5, kernel, warmup=0, draws=40_000)
show("Acceptance rate", acceptance(result), None, 0.994811)
show("Variance", result, lambda x: (x - 2) ** 2, 0.5)
