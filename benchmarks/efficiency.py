"""Effective draws per gradient and per second, with each library's default settings."""

import jax
import numpy as np

import jaxmc as mc
from benchmarks import models, samplers
from benchmarks.report import geometric_mean, table, timed

SEEDS = range(5)
PEERS = {
    "NumPyro": samplers.numpyro_chain,
    "BlackJAX": samplers.blackjax_chain,
    "BlackJAX low-rank": samplers.blackjax_low_rank_chain,
}


def _measure(model, run, seeds):
    """For each seed: ESS per 1,000 gradients, ESS per second, and the three errors."""
    rows = []
    for seed in seeds:
        seconds, (draws, gradients) = timed(run, seed)
        errors = models.errors(model, draws) if model.reference else (np.nan,) * 3
        reported = models.reference_draws(model, draws) if model.reference else draws
        ess = min(np.min(x) for x in jax.tree.leaves(mc.diagnostics.ess(reported)))
        rows.append((1000 * ess / gradients, ess / seconds, *errors))
    return np.array(rows)


def _compiled(model, run):
    run(0)
    return _measure(model, run, SEEDS)


def _speed_when_right(rows):
    """The median over the runs that found the posterior, which is generous to a peer."""
    right = rows[(rows[:, 3] < 0.25) & (rows[:, 4] < 1.05)]
    return np.median(right[:, 1]) if len(right) else 0.0


def posteriors(names):
    errors, per_gradient, per_second = [], [], []
    for name in names or models.POSTERIORS:
        model = models.posterior(name)
        if model is None:
            print(f"\nSkipped the posteriors: {models.NO_DATA}.")
            return
        ours = _compiled(model, samplers.jaxmc_default(model))
        theirs = [
            [_compiled(model, samplers.peer(chain, model, parallel)) for parallel in (True, False)]
            for chain in PEERS.values()
        ]
        errors.append([name, *(f"{x:.3f}" for x in ours[:, 2:].max(0))])
        mine, numpyro = np.median(ours[:, 0]), np.median(theirs[0][0][:, 0])
        per_gradient.append([name, mine, numpyro, mine / numpyro])
        speeds = [max(map(_speed_when_right, modes)) for modes in theirs]
        mine = np.median(ours[:, 1])
        per_second.append([name, mine, *(x or "wrong" for x in speeds), mine / max(speeds)])
        jax.clear_caches()

    for rows in (per_gradient, per_second):
        rows.append(
            ["Geometric mean", *[""] * (len(rows[0]) - 2), geometric_mean([r[-1] for r in rows])]
        )
    table(
        "jaxmc's worst errors over 5 seeds",
        ["Posterior", "Mean, in MCSE", "Sd, relative", "R-hat"],
        errors,
    )
    table(
        "Smallest bulk ESS per 1,000 gradients",
        ["Posterior", "jaxmc", "NumPyro", "Ratio"],
        per_gradient,
    )
    table(
        "Smallest bulk ESS per second, once compiled",
        ["Posterior", "jaxmc", *PEERS, "Ratio to best"],
        per_second,
    )


def large(names):
    """One seed, in float32, since NumPyro needs millions of gradients on some of these."""
    rows = []
    for name in names or models.LARGE:
        model = models.LARGE[name]()
        runs = (samplers.jaxmc_default(model), samplers.peer(samplers.numpyro_chain, model, True))
        ours, theirs = (_measure(model, run, [0])[0] for run in runs)
        rows.append([name, ours[0], theirs[0], ours[0] / theirs[0]])
    header = ["Target", "jaxmc", "NumPyro", "Ratio"]
    table("Smallest bulk ESS per 1,000 gradients, in many dimensions", header, rows)
