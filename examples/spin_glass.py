"""A two-dimensional ±J spin glass, cooled by parallel tempering over the bit-packed sweep.

The lattice is narrow enough for a transfer matrix to give its exact free energy.
"""

import itertools

import numpy as np

import jaxmc as mc

BETA = 2.0


def exact_log_z(couplings, beta):
    rows = np.array(list(itertools.product([-1, 1], repeat=couplings.shape[2])))
    product, log_scale = np.eye(len(rows)), 0.0
    for down, across in zip(*couplings, strict=True):
        within = rows * np.roll(rows, -1, 1) @ across
        product = product @ np.exp(beta * (within[:, None] + rows * down @ rows.T))
        log_scale += np.log(product.max())
        product /= product.max()
    return log_scale + np.log(np.trace(product))


def main(shape=(32, 8), draws=10_000):
    couplings = np.random.default_rng(0).choice([-1, 1], (2, *shape))
    model = mc.lattice.Ising(shape, BETA, couplings=couplings)
    result = mc.sample(
        0, model, np.ones(shape), mc.ParallelTempering(), draws=draws, thin=4, record=model.energy
    )
    found = result.estimates
    below, log_z, above = (exact_log_z(couplings, BETA + step) for step in (-1e-4, 0, 1e-4))
    energy = (below - above) / 2e-4 / model.size
    print(f"energy per site: {result.mean():.5f} ± {result.mcse():.5f}, exact {energy:.5f}")
    print(
        f"log Z: {found['log_evidence']:.2f} ± {found['log_evidence_mcse']:.2f}, exact {log_z:.2f}"
    )
    print(f"{len(found['betas'])} rungs, {found['round_trips']} round trips")
    return result, energy, log_z


if __name__ == "__main__":
    main()
