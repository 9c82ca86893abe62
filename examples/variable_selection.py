"""Which predictors belong in a regression: evolutionary Monte Carlo against enumeration.

Under Zellner's g-prior the slopes and the noise integrate out, which leaves a density on one bit
for each predictor. Some predictors are near copies of others, so good models differ in two bits.
"""

import itertools

import jax.numpy as jnp
import numpy as np
from scipy import special

import jaxmc as mc

ROWS, SIZE = 60, 12

rng = np.random.default_rng(0)
x = rng.normal(size=(ROWS, SIZE))
x[:, 1:6:2] = x[:, 0:6:2] + 0.2 * rng.normal(size=(ROWS, 3))
y = x[:, [0, 2, 5, 8]] @ [1.0, -0.8, 0.7, 0.3] + rng.normal(size=ROWS)
correlations = np.corrcoef(x, y, rowvar=False)


def logdensity(on, gram, cross, xp=jnp):
    """The log Bayes factor against the empty model, with g equal to the number of rows."""
    gram = xp.where(xp.outer(on, on), gram, xp.eye(SIZE))
    explained = (on * cross) @ xp.linalg.solve(gram, on * cross)
    fit = (ROWS - 1) * xp.log1p(ROWS * (1 - explained))
    return ((ROWS - 1 - on.sum()) * xp.log1p(ROWS) - fit) / 2


args = (correlations[:-1, :-1], correlations[:-1, -1])
kernel = mc.EvolutionaryMC(mc.Mutation(), members=8, crossover=(1, "uniform"))
result = mc.sample(0, logdensity, np.zeros(SIZE, bool), kernel, args=args, draws=4000)

models = np.array(list(itertools.product([False, True], repeat=SIZE)))
log_factors = np.array([logdensity(on, *args, xp=np) for on in models])
inclusion, log_evidence = special.softmax(log_factors) @ models, special.logsumexp(log_factors)

print(f"{'predictor':12}{'included':>10}{'error':>8}{'exact':>8}")
for number, row in enumerate(zip(result.mean(), result.mcse(), inclusion, strict=True)):
    print("{:<12}{:10.3f}{:8.3f}{:8.3f}".format(number, *row))
found, error = (result.estimates[name] for name in ("log_evidence", "log_evidence_mcse"))
print(f"{'log evidence':12}{found:10.3f}{error:8.3f}{log_evidence:8.3f}")
