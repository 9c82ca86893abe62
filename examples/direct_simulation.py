"""Independent draws and what can be estimated from them, each beside its exact value."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import binom, expon

from jaxmc import direct


def show(what, estimate, exact):
    print(f"{what:44}{estimate.value:10.5f} +- {estimate.mcse:.5f}   exact {exact:.5f}")


print("Minimal standard generator")
print(f"{'state 10,000 from 1':44}{direct.minimal_standard(1, 10_000)[-1]}   exact 1043618065")

print("\nIntegration")
show("area of the unit disc", direct.integrate(0, lambda x: x @ x < 1, [-1, -1], [1, 1]), np.pi)
show("exp(-x) over the half-line", direct.integrate(1, lambda x: jnp.exp(-x), 0, np.inf), 1)

print("\nInverse CDF, found numerically: Exp(2)")
quantile = direct.quantile_function(lambda x: -jnp.expm1(-2 * x), lower=0)
waits = direct.inverse_cdf(2, quantile, draws=10_000).draws
show("E X^2", direct.average(waits, jnp.square), 0.5)

print("\nAccept-reject: Bin(3, 0.2) from Bin(3, 0.5)")
accepted = direct.accept_reject(
    3,
    lambda k: binom.logpmf(k, 3, 0.2),
    lambda key: jax.random.bernoulli(key, 0.5, (3,)).sum(),
    lambda k: binom.logpmf(k, 3, 0.5),
    np.log(4.096),
    draws=10_000,
)
show("P(X is 0)", direct.average(accepted.draws == 0), 0.512)
show("tries for each draw", direct.average(accepted.tries), 4.096)

print("\nImportance sampling: Exp(2) from Exp(1)")
weighted = direct.importance(
    4, lambda x: expon.logpdf(x, scale=0.5), jax.random.exponential, expon.logpdf
)
show("E X^2, plain", weighted.integral(jnp.square), 0.5)
show("E X^2, self-normalised", weighted.expectation(jnp.square), 0.5)
show("log of the normaliser", weighted.log_evidence, 0)
print(f"The effective sample size is {weighted.ess:.0f}, of an expected 7500.")
