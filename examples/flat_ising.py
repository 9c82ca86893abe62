"""The Ising density of states from one run, and from it the thermodynamics at every temperature.

python examples/flat_ising.py [--side 16] [--plot density.png]
"""

import argparse

import numpy as np
from scipy import special

import jaxmc as mc

BETAS = np.array([0.2, 0.3, 0.4, np.arcsinh(1) / 2, 0.5, 0.7])


def kaufman_log_z(side, beta):
    """The exact log partition function of a periodic square lattice (Kaufman, 1949)."""
    beta, turns = np.asarray(beta)[..., None], np.arange(2 * side)
    gamma = np.arccosh(np.cosh(2 * beta) / np.tanh(2 * beta) - np.cos(np.pi * turns / side) + 1e-15)
    gamma[..., :1] = 2 * beta + np.log(np.tanh(beta))
    factors = np.stack(
        [2 * f(side * gamma[..., first::2] / 2) for f in (np.cosh, np.sinh) for first in (0, 1)]
    )
    with np.errstate(divide="ignore"):
        total = special.logsumexp(np.log(abs(factors)).sum(-1), 0, np.sign(factors).prod(-1))
    return total - np.log(2) + side**2 / 2 * np.log(2 * np.sinh(2 * beta[..., 0]))


def exact_heat(side, beta, step=1e-3):
    below, here, above = (kaufman_log_z(side, beta + shift) for shift in (-step, 0, step))
    return beta**2 * (below - 2 * here + above) / step**2


def plot(model, bonds, log_g, path):
    import matplotlib.pyplot as plt

    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
    left.plot(-bonds / model.size, log_g, ".", markersize=3)
    left.set(title="Density of states", xlabel="energy for each site", ylabel="log g")
    betas = np.linspace(0.1, 0.9, 161)
    heat = mc.diagnostics.thermodynamics(log_g, -bonds, betas).specific_heat
    right.plot(betas, exact_heat(model.shape[0], betas) / model.size, "k", lw=1, label="Kaufman")
    right.plot(betas[::3], heat[::3] / model.size, "o", markersize=3, label="Wang-Landau")
    right.set(title="Specific heat for each site", xlabel="beta")
    right.legend(frameon=False)
    figure.savefig(path, dpi=120)


def main(side=16, thin=4, path=None):
    model = mc.lattice.Ising((side, side), beta=0.0)
    bonds = np.arange(-2 * model.size, 2 * model.size + 1, 4)
    kernel = mc.WangLandau(edges=bonds[:-1], by=model.bond_sum)
    start = np.ones(model.shape, np.int8)
    result = mc.sample(0, model, start, kernel, thin=thin, record=model.bond_sum)

    log_g = result.estimates["log_bin_mass"] + model.log_count
    found = mc.diagnostics.thermodynamics(log_g, -bonds, BETAS)
    print(f"ground states  {np.exp(log_g[-1]):.4f}   exact 2")
    print("".join(f"{x:>10}" for x in ("beta", "log Z", "exact", "heat", "exact", "entropy")))
    exact = kaufman_log_z(side, BETAS), exact_heat(side, BETAS)
    rows = zip(
        BETAS,
        found.log_normalizer,
        exact[0],
        found.specific_heat,
        exact[1],
        found.entropy,
        strict=True,
    )
    for row in rows:
        print("".join(f"{x:10.3f}" for x in row))
    if path:
        plot(model, bonds, log_g, path)
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--side", type=int, default=16, help="an even number")
    parser.add_argument("--plot", help="where to save the figure; needs Matplotlib")
    arguments = parser.parse_args()
    main(arguments.side, path=arguments.plot)
