"""A probability near 1e-10: that ten squared standard normals add up to more than 68.

python examples/flat_tail.py [--plot tail.png]
"""

import argparse

import jax.numpy as jnp
import numpy as np
from scipy import stats

import jaxmc as mc

SIZE = 10
EDGES = np.arange(8.0, 69.0, 3.0)


def total(x):
    return jnp.sum(x**2)


def plot(result, path):
    import matplotlib.pyplot as plt

    figure, axis = plt.subplots(figsize=(6, 4), layout="constrained")
    beyond = np.cumsum(np.exp(result.estimates["log_bin_mass"])[::-1])[::-1][1:]
    axis.semilogy(EDGES, stats.chi2.sf(EDGES, SIZE), "k", linewidth=1, label="exact")
    axis.semilogy(EDGES, beyond, "o", markersize=4, label="multicanonical")
    axis.axhline(1 / result.draws.size, color="grey", linestyle=":", label="1 / number of draws")
    axis.set(xlabel="threshold", ylabel="probability that the sum exceeds it")
    axis.legend(frameon=False)
    figure.savefig(path, dpi=120)


def main(thin=50, path=None):
    kernel = mc.Multicanonical(edges=EDGES, by=total)
    result = mc.sample(0, lambda x: -total(x) / 2, jnp.zeros(SIZE), kernel, thin=thin, record=total)

    def is_rare(value):
        return value > EDGES[-1]

    exact, mass = stats.chi2.sf(EDGES[-1], SIZE), np.exp(result.estimates["log_bin_mass"][-1])
    error = mass * result.estimates["log_bin_mass_mcse"][-1]
    print(f"mass of the last bin  {mass:.3e} ± {error:.1e}   exact {exact:.3e}")
    print(f"weighted draws        {result.mean(is_rare):.3e} ± {result.mcse(is_rare):.1e}")
    if path:
        plot(result, path)
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", help="where to save the figure; needs Matplotlib")
    main(path=parser.parse_args().plot)
