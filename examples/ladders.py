"""Tempering, populations and dynamic weights on normals, each answer beside its exact value."""

import warnings

import jax.numpy as jnp
import numpy as np

import jaxmc as mc


def show(what, result, fn, exact):
    print(f"  {what:44}{result.mean(fn):10.5f} +- {result.mcse(fn):.5f}   exact {exact:.5f}")


def bell(x):
    return -((x - 2) ** 2)


temperatures = np.array([10.0, 5.0, 1.0])
log_constants = np.log(np.pi * temperatures) / 2

print("Simulated tempering with exact constants spends equal time on each rung")
kernel = mc.SimulatedTempering(
    mc.RandomWalk(2.0), betas=1 / temperatures, log_constants=log_constants
)
result = mc.sample(0, bell, 0.0, kernel, warmup=0, draws=20_000)
visits = result.replace(draws=result.info.extras["rung"], log_weights=None)
show("Share of the hottest", visits, lambda rung: rung == 0, 1 / 3)
show("Variance on the coldest", result, lambda x: (x - 2) ** 2, 0.5)

print("\nParallel tempering of a 2-D normal at temperatures 3 and 1")
kernel = mc.ParallelTempering(mc.RandomWalk(), betas=[1 / 3, 1])
result = mc.sample(1, lambda x: -x @ x / 2, np.zeros(2), kernel, draws=20_000)
rungs = result.replace(draws=result.info.extras["slopes"])  # each rung's log density
show("Swap rate", rungs, lambda s: jnp.minimum(1, jnp.exp((s[0] - s[1]) * 2 / 3)), 0.5)

print("\nSnooker moves in a population on a 3-D normal")
result = mc.sample(2, lambda x: -x @ x / 2, np.zeros(3), mc.Snooker(), draws=4000)
show("Variance (0.57 without the Jacobian)", result, lambda x: x @ x / 3, 1)

print("\nDynamic weights between three rungs, whose variances are T / 2")
proposal = np.array([[3, 3, 0], [2, 2, 2], [0, 3, 3]]) / 6
kernel = mc.TemperedDynamicWeighting(
    mc.RandomWalk(), betas=1 / temperatures, rung_proposal=proposal
)
result = mc.sample(0, bell, 0.0, kernel, draws=50_000, thin=10)
for rung, temperature in enumerate(temperatures):
    extras = result.info.extras
    there = np.where(extras["rung"] == rung, extras["log_weight"], -np.inf)
    at_rung = result.replace(log_weights=there)
    show(f"T = {temperature:g}", at_rung, lambda x: (x - 2) ** 2, temperature / 2)

print("\nWeighted moves alone are no way to find the mean of 2: their weights degenerate")
with warnings.catch_warnings(action="ignore", category=mc.SamplingWarning):
    kernel = mc.DynamicWeighting(mc.RandomWalk(0.2), None)
    result = mc.sample(3, bell, 0.0, kernel, warmup=0, draws=5000)
print(f"  The estimate is {result.mean():.2f}. {result.problems[0]}")
