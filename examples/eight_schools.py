"""How much does coaching raise test scores? A hierarchical model of eight schools (Rubin, 1981)."""

import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import cauchy, norm

import jaxmc as mc

effects = np.array([28.0, 8.0, -3.0, 7.0, -1.0, 1.0, 18.0, 12.0])
errors = np.array([15.0, 10.0, 16.0, 11.0, 9.0, 11.0, 10.0, 18.0])


def logdensity(p, effects, errors):
    theta = p["mu"] + p["tau"] * p["z"]
    prior = norm.logpdf(p["mu"], 0, 5) + cauchy.logpdf(p["tau"], 0, 5)
    return prior + jnp.sum(norm.logpdf(p["z"]) + norm.logpdf(effects, theta, errors))


result = mc.sample(
    0,
    logdensity,
    {"mu": 0.0, "tau": 1.0, "z": np.zeros(8)},
    args=(effects, errors),
    constraints={"tau": mc.constraints.positive},
)
print(result.summary())
print("The exact means, by quadrature, are 4.397 for mu and 3.598 for tau.")
