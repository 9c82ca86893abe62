"""The stretch move against vectorised emcee, in effective draws per second.

emcee starts from draws of the target, pays for no burn-in, and gets the `a` that jaxmc tuned and
the better of two ensemble sizes. jaxmc starts from zeros with its defaults and pays for its warm-
up, once compiled. Both keep every tenth step in float64. A run whose means disagree with a long run
of NUTS counts as zero.
"""

import functools
import warnings

import jax.numpy as jnp
import numpy as np

import jaxmc as mc
from benchmarks.report import best_time, table, timed

THIN, DRAWS, PEER_DRAWS, WALKERS, LIMIT = 10, 4000, 800, (64, 512), 5.0


def _normal(size):
    """Correlations of 0.9 between neighbours."""
    precision = np.linalg.inv(0.9 ** np.abs(np.subtract.outer(*[np.arange(size)] * 2)))
    return size, lambda xp, x: -xp.sum((x - 1) @ precision * (x - 1), -1) / 2


def _schools():
    y, sigma = np.array([[28, 8, -3, 7, -1, 1, 18, 12.0], [15, 10, 16, 11, 9, 11, 10, 18]])

    def logdensity(xp, x):
        mu, log_tau, z = x[..., :1], x[..., 1:2], x[..., 2:]
        tau = xp.exp(log_tau)
        prior = log_tau - xp.log1p((tau / 5) ** 2) - (mu / 5) ** 2 / 2
        return prior[..., 0] - xp.sum(z**2 + ((y - mu - tau * z) / sigma) ** 2, -1) / 2

    return 10, logdensity


def _logistic(rows, size):
    rng = np.random.default_rng(0)
    design = rng.normal(size=(rows, size))
    signed = design * np.sign(design.sum(1) / size**0.5 + rng.logistic(size=rows))[:, None]
    return size, lambda xp, x: -xp.log1p(xp.exp(-x @ signed.T)).sum(-1) - xp.sum(x**2, -1) / 2


TARGETS = {
    "normal, 2-D": _normal(2),
    "normal, 10-D": _normal(10),
    "eight schools, 10-D": _schools(),
    "logistic regression, 100 x 5": _logistic(100, 5),
}


def _ess(draws, truth):
    """From `[chain, member, draw, d]`, the harmonic mean ESS of the coordinates."""
    series = draws.mean(1)
    error = mc.diagnostics.mcse(series)
    misses = np.abs(series.mean((0, 1)) - truth.mean()) / np.hypot(error, truth.mcse())
    return 1 / np.mean(error**2 / draws.var((0, 1, 2))) if misses.max() < LIMIT else 0.0


def _jaxmc(size, logdensity, truth):
    def run():
        with warnings.catch_warnings(action="ignore", category=mc.SamplingWarning):
            return mc.sample(0, logdensity, np.zeros(size), mc.Stretch(), draws=DRAWS, thin=THIN)

    seconds, result = best_time(run)
    draws = result.draws.reshape(4, -1, DRAWS, size)
    speeds = np.array([_ess(draws, truth), draws[..., 0].size * THIN]) / seconds
    return speeds, float(result.kernel.scale)


def _emcee(size, logdensity, truth, walkers, scale):
    import emcee

    rows = truth.draws.reshape(-1, size)
    start = rows[np.random.default_rng(0).choice(len(rows), walkers, replace=False)]
    move = emcee.moves.StretchMove(a=scale)
    sampler = emcee.EnsembleSampler(walkers, size, logdensity, moves=move, vectorize=True)
    state = emcee.State(start, random_state=np.random.RandomState(0).get_state())
    seconds = timed(lambda: sampler.run_mcmc(state, PEER_DRAWS, thin_by=THIN))[0]
    draws = sampler.get_chain().swapaxes(0, 1)[None]
    return np.array([_ess(draws, truth), draws[..., 0].size * THIN]) / seconds


def main(names):
    rows = []
    for name, (size, logdensity) in TARGETS.items():
        if names and not any(part in name for part in names):
            continue
        in_jax, in_numpy = (functools.partial(logdensity, xp) for xp in (jnp, np))
        with warnings.catch_warnings(action="ignore"):
            truth = mc.sample(0, in_jax, np.zeros(size), draws=20_000, thin=2)
            ours, scale = _jaxmc(size, in_jax, truth)
            peers = [_emcee(size, in_numpy, truth, walkers, scale) for walkers in WALKERS]
        best = np.max(peers, 0)
        rows.append([name, ours[0], best[0], *(ours / best)])
    header = ["Target", "jaxmc", "emcee", "Ratio", "Ratio of moves per second"]
    table("The stretch move: effective draws per second", header, rows)
