"""Simulated annealing finds the bottom of a rough landscape (Liang, Liu and Carroll, 2007)."""

import jax.numpy as jnp
import numpy as np

import jaxmc as mc

LOWEST, PLACE = -8.124656, [1.04453, -1.00839]  # and its mirror image, at -x[0]


def energy(x):
    a, b = x
    first = (a * jnp.sin(20 * b) + b * jnp.sin(20 * a)) ** 2 * jnp.cosh(a * jnp.sin(10 * a))
    second = (a * jnp.cos(10 * b) - b * jnp.sin(10 * a)) ** 2 * jnp.cosh(b * jnp.cos(20 * b))
    return -first - second


best = mc.anneal(
    0, lambda x: -energy(x), np.zeros(2), constraints=mc.constraints.interval(-1.1, 1.1)
)
print(f"lowest energy {-best.log_density:10.5f}   exact {LOWEST:.5f}")
print(f"|x[0]|        {abs(best.position[0]):10.5f}   exact {PLACE[0]:.5f}")
print(f"x[1]          {best.position[1]:10.5f}   exact {PLACE[1]:.5f}")
agreeing = (best.log_densities > best.log_density - 1e-3).sum()
print(f"{agreeing} of {len(best.log_densities)} chains came within 0.001 of it.")
