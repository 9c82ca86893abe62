"""SAMC on a rough landscape in two dimensions (Liang, Liu and Carroll, 2007), against quadrature.

python examples/flat_landscape.py [--plot landscape.png]
"""

import argparse

import jax.numpy as jnp
import numpy as np

import jaxmc as mc

SIDE = 1.1
EDGES = np.linspace(-8, -0.2, 40)


def energy(x, xp=jnp):
    a, b = x
    first = (a * xp.sin(20 * b) + b * xp.sin(20 * a)) ** 2 * xp.cosh(a * xp.sin(10 * a))
    second = (a * xp.cos(10 * b) - b * xp.sin(10 * a)) ** 2 * xp.cosh(b * xp.cos(20 * b))
    return -first - second


def logdensity(x):
    return jnp.where((jnp.abs(x) <= SIDE).all(), -energy(x), -jnp.inf)


def on_grid(cells=2000):
    """The energy at the middle of each cell."""
    middles = SIDE * ((2 * np.arange(cells) + 1) / cells - 1)
    return energy((middles, middles[:, None]), np)


def plot(result, grid, exact, path):
    import matplotlib.pyplot as plt

    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    image = left.imshow(grid[::4, ::4], extent=[-SIDE, SIDE] * 2, origin="lower", cmap="Blues_r")
    left.plot(*result.draws[:, ::100].reshape(-1, 2).T, ".", color="C1", markersize=1.5)
    left.set(title="Draws under the bias", xlabel="$x_1$", ylabel="$x_2$")
    figure.colorbar(image, label="energy")
    middles = np.append(EDGES, 0) - 0.1
    masses, errors = np.exp(result.estimates["log_bin_mass"]), result.estimates["log_bin_mass_mcse"]
    right.step(middles, exact, "k", where="mid", linewidth=1, label="quadrature")
    right.errorbar(middles, masses, 2 * masses * errors, fmt=".", label="SAMC, ± 2 errors")
    right.plot(middles, result.estimates["visit_frequencies"], "C1", label="visits")
    right.set(title="Mass of each bin", xlabel="energy", ylim=(0, None))
    right.legend(frameon=False)
    figure.savefig(path, dpi=120)


def main(thin=100, cells=2000, path=None):
    result = mc.sample(0, logdensity, jnp.zeros(2), mc.SAMC(edges=EDGES), thin=thin)

    grid = on_grid(cells)
    chances = np.exp(-grid) / np.exp(-grid).sum()
    exact = np.bincount(np.searchsorted(EDGES, grid.ravel()), chances.ravel())
    masses, mean = np.exp(result.estimates["log_bin_mass"]), np.sum(chances * grid)
    print(
        f"mean energy      {result.mean(energy):.4f} ± {result.mcse(energy):.4f}   exact {mean:.4f}"
    )
    print(f"lowest energy    {energy(result.draws.T, np).min():.4f}   exact {grid.min():.4f}")
    print(f"lowest bin       {masses[0]:.4f}   exact {exact[0]:.4f}")
    print(f"total variation  {np.abs(masses - exact).sum() / 2:.4f}")
    if path:
        plot(result, grid, exact, path)
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", help="where to save the figure; needs Matplotlib")
    main(path=parser.parse_args().plot)
