"""Wang-Landau on three states, with chosen visit frequencies, and its generalised form.

python examples/flat_three_states.py [--plot three_states.png]
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np

import jaxmc as mc

TARGET = np.array([0.5, 0.4, 0.1])
PROPOSAL = np.array([[0.5, 0.5, 0.0], [0.3, 0.5, 0.2], [0.0, 0.6, 0.4]])
# States 0 and 1 share a bin, so under the bias they keep their ratio of 5 to 4.
BIASED = np.array([4 / 9, 16 / 45, 1 / 5])


def logdensity(state):
    return jnp.log(TARGET)[state]


def propose(key, state):
    return jnp.sum(jax.random.uniform(key) > jnp.cumsum(PROPOSAL, 1)[state, :2])


def log_q(to, frm):
    return jnp.log(PROPOSAL)[frm, to]


def label(state):
    return state


def plot(visited, weighted, path):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(1, 2, figsize=(8, 3.2), sharey=True, layout="constrained")
    panels = [("Visits under the bias", visited, BIASED), ("Weighted draws", weighted, TARGET)]
    for axis, (title, found, exact) in zip(axes, panels, strict=True):
        axis.bar(range(3), found, 0.6, label="estimate")
        axis.plot(exact, "k_", markersize=50, label="exact")
        axis.set(title=title, xlabel="state", xticks=range(3))
    axes[0].set_ylabel("probability")
    axes[1].legend(frameon=False, markerscale=0.4)
    figure.savefig(path, dpi=120)


def main(draws=5000, path=None):
    moves = mc.MetropolisHastings(propose, log_q)
    kernel = mc.WangLandau(moves, edges=[1], by=label, frequencies=[0.8, 0.2])
    result = mc.sample(0, logdensity, 0, kernel, draws=draws)

    theta = np.mean(result.state.learning.log_constants, 0)
    visited = np.bincount(result.draws.ravel()) / result.draws.size
    weighted = result.mean(lambda state: state == jnp.arange(3))
    print(f"theta[0] - theta[1]  {theta[0] - theta[1]:.4f}   exact {np.log(2.25):.4f}")
    with np.printoptions(precision=4):
        print("bin masses          ", np.exp(result.estimates["log_bin_mass"]), "  exact [0.9 0.1]")
        print("visits              ", visited, "  exact", BIASED)
        print("weighted draws      ", weighted, "  exact", TARGET)
    if path:
        plot(visited, weighted, path)
    return result


def generalized(draws=5000):
    """With one bin for each state, any `rho` recovers the target."""
    moves, results = mc.MetropolisHastings(propose, log_q), []
    for rho in (0.0, 0.5, 1.0):
        kernel = mc.GeneralizedWangLandau(moves, edges=[0, 1], by=label, rho=rho)
        results.append(mc.sample(0, logdensity, 0, kernel, draws=draws))
        masses = np.exp(results[-1].estimates["log_bin_mass"])
        print(f"generalised, rho {rho} ", masses.round(4), "  exact", TARGET)
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", help="where to save the figure; needs Matplotlib")
    main(path=parser.parse_args().plot)
    generalized()
