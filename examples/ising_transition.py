"""The Ising transition against Onsager's solution, and its place from crossing Binder cumulants.

python examples/ising_transition.py [--plot transition.png]
"""

import argparse
import itertools

import jax
import numpy as np
from scipy import optimize, special

import jaxmc as mc

CRITICAL = np.arcsinh(1) / 2
NEAR = np.linspace(0.425, 0.455, 7)
BETAS = np.concatenate([[0.3, 0.34, 0.38, 0.41], NEAR, [0.47, 0.5, 0.55, 0.6]])


def onsager_energy(beta):
    modulus = 2 * np.tanh(2 * beta) / np.cosh(2 * beta)
    elliptic = 2 / np.pi * special.ellipk(modulus**2)
    return -(1 + (2 * np.tanh(2 * beta) ** 2 - 1) * elliptic) / np.tanh(2 * beta)


def yang_magnetization(beta):
    return np.maximum(1 - np.sinh(2 * beta) ** -4, 0) ** (1 / 8)


def simulate(side, draws):
    """The observables at all temperatures, from one run under `vmap`."""

    def run(key, beta):
        model = mc.lattice.Ising((side, side), beta)
        # Near the transition, a lattice takes about side ** 2 sweeps to forget a state.
        lengths = {"warmup": 20 * side**2, "draws": draws, "thin": max(8, side**2 // 32)}
        return model, mc.sample(key, model, np.ones(model.shape), record=model.measure, **lengths)

    keys = jax.random.split(jax.random.key(side), len(BETAS))
    return mc.lattice.observables(*jax.vmap(run)(keys, BETAS))


def crossing(small, large):
    """Where two sizes have the same Binder cumulant, with an error from a parametric bootstrap."""
    near = np.isin(BETAS, NEAR)
    gap = (large.value - small.value)[near]
    error = np.hypot(large.mcse, small.mcse)[near]

    def root(gap):
        curve = np.polynomial.Polynomial.fit(NEAR, gap, 3, w=1 / error)
        return optimize.brentq(curve, NEAR[0], NEAR[-1])

    replicas = np.random.default_rng(0).normal(gap, error, (200, len(NEAR)))
    return root(gap), np.std([root(replica) for replica in replicas])


def plot(found, path):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(1, 3, figsize=(13, 4), layout="constrained")
    panels = {
        "energy": "Energy per site",
        "abs_magnetization": "|m|",
        "binder_cumulant": "Binder cumulant",
    }
    fine = np.linspace(BETAS[0], BETAS[-1], 2000)
    axes[0].plot(fine, onsager_energy(fine), "k", linewidth=1, label="Onsager, L = ∞")
    axes[1].plot(fine, yang_magnetization(fine), "k", linewidth=1, label="Yang, L = ∞")
    for axis, (name, title) in zip(axes, panels.items(), strict=True):
        is_zoomed = name == "binder_cumulant"
        shown, style = (np.isin(BETAS, NEAR), ".-") if is_zoomed else (slice(None), ".")
        for side, observables in found.items():
            value, error = getattr(observables, name)
            axis.errorbar(BETAS[shown], value[shown], error[shown], fmt=style, label=f"L = {side}")
        axis.axvline(CRITICAL, color="grey", linestyle=":", label="Exact $β_c$")
        axis.set(xlabel="β", ylabel=title)
        axis.legend(frameon=False)
    figure.savefig(path, dpi=120)


def main(sides=(8, 16, 32), draws=10_000, path=None):
    found = {side: simulate(side, draws) for side in sides}
    largest = found[sides[-1]]
    print(f"L = {sides[-1]} beside the infinite lattice, from which it differs near the transition")
    print(f"{'beta':>6}{'energy':>20}{'Onsager':>10}{'|m|':>20}{'Yang':>10}")
    for beta, e, de, m, dm in zip(BETAS, *largest.energy, *largest.abs_magnetization, strict=True):
        print(
            f"{beta:6.3f}{e:10.5f} ± {de:.5f}{onsager_energy(beta):10.5f}"
            f"{m:10.5f} ± {dm:.5f}{yang_magnetization(beta):10.5f}"
        )
    for small, large in itertools.pairwise(sides):
        beta, error = crossing(found[small].binder_cumulant, found[large].binder_cumulant)
        print(f"L = {small} and {large} cross at {beta:.5f} ± {error:.5f}; exact {CRITICAL:.5f}")
    if path:
        plot(found, path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", help="where to save the figure; needs Matplotlib")
    main(path=parser.parse_args().plot)
