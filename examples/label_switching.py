"""A mixture of three normals, whose posterior has one mode for each order of the labels.

NUTS stays in the order that it starts in. Tempering visits all six, equally often.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

import jaxmc as mc

ORDERS = np.array(list(itertools.permutations(range(3))))


def logdensity(p, y):
    prior = norm.logpdf(p["means"], 0, 5).sum() - p["sd"]
    terms = jnp.log(p["weights"]) + norm.logpdf(y[:, None], p["means"], p["sd"])
    return prior + np.log(2) + jax.nn.logsumexp(terms, 1).sum()  # 2 is the flat Dirichlet's height


def order_of_means(p):
    return (jnp.argsort(p["means"]) == ORDERS).all(1)


def main(draws=4000):
    rng = np.random.default_rng(0)
    y = rng.normal(rng.choice([-3.0, 0.0, 4.0], 100, p=[0.2, 0.3, 0.5]), 0.6)
    result = mc.sample(
        0,
        logdensity,
        {"means": np.zeros(3), "sd": 1.0, "weights": np.full(3, 1 / 3)},
        mc.ParallelTempering(),
        args=(y,),
        constraints={"sd": mc.constraints.positive, "weights": mc.constraints.simplex},
        draws=draws,
    )
    shares, errors = result.mean(order_of_means), result.mcse(order_of_means)
    for order, share, error in zip(ORDERS, shares, errors, strict=True):
        print(f"order {order}: {share:.3f} ± {error:.3f}, exact {1 / 6:.3f}")
    print("sorted means:", result.mean(lambda p: jnp.sort(p["means"])).round(2))
    print("log evidence: {log_evidence:.3f} ± {log_evidence_mcse:.3f}".format(**result.estimates))
    return shares, errors


if __name__ == "__main__":
    main()
