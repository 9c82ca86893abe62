"""Flat-histogram methods against exact answers, and against Wang-Landau in Numba.

A time is that of a whole call of `sample`, warm-up and checks included, once it is compiled.
A name may end in a list of seeds, as in `32:0,1`.
"""

import json
import pathlib
import warnings

import jax.numpy as jnp
import numpy as np
from scipy import special

import jaxmc as mc
from benchmarks.report import table, timed
from examples import flat_landscape

ORACLES = json.loads((pathlib.Path(__file__).parents[1] / "tests" / "oracles.json").read_text())
SEEDS, DRAWS = range(5), 100
# By side, the steps after warm-up. On side 16 they take 10 s.
ISING_STEPS = {16: 12_400, 32: 8000}
SHORT_STEPS = [800, 1500]
LANDSCAPE_STEPS = 220_000
BASELINE_UPDATES = [10**8, 4 * 10**8]


def _error(log_g, side):
    """The mean absolute error in log g, over the levels that exist."""
    exact = np.array(ORACLES[f"ising_log_dos_{side}x{side}"]["log_g"], float)
    log_g, exact = (x[~np.isnan(exact)] for x in (np.asarray(log_g, float), exact))
    return np.abs(special.log_softmax(log_g) - special.log_softmax(exact)).mean()


def _ising(side, seed, steps, **options):
    """The seconds, the updates and the error of one run."""
    model = mc.lattice.Ising((side, side), 0.0)
    kernel = mc.WangLandau(edges=np.arange(-2 * model.size, 2 * model.size, 4), by=model.bond_sum)
    options |= {"draws": DRAWS, "thin": max(steps // DRAWS, 1), "record": model.bond_sum}
    seconds, result = timed(
        lambda: mc.sample(seed, model, np.ones(model.shape, np.int8), kernel, **options)
    )
    steps = np.asarray(result.state.learning.steps, float).sum() * result.state.size
    updates = steps * result.kernel.kernel.sweeps * model.size
    return seconds, updates, _error(result.estimates["log_bin_mass"], side)


def _rows(label, runs):
    seconds, updates, errors = np.transpose(runs)
    speed = 1e9 * seconds.sum() / updates.sum()
    each = " ".join(f"{error:.4f}" for error in errors)
    return [label, updates.mean(), seconds.mean(), speed, errors.mean(), each]


def _show(title, rows):
    table(title, ["Method", "Updates", "Seconds", "ns an update", "Mean error", "By seed"], rows)


def density_of_states(side, seeds):
    _ising(side, 0, 1, warmup=8)
    runs = [_ising(side, seed, ISING_STEPS[side]) for seed in seeds]
    _show(f"Ising log g, side {side}", [_rows("jaxmc, defaults", runs)])


def short_runs(seeds):
    _ising(16, 0, 1, warmup=0)
    runs = {n: [_ising(16, seed, n, warmup=0) for seed in seeds] for n in SHORT_STEPS}
    _show("Ising log g, side 16", [_rows(f"jaxmc, {n} steps", found) for n, found in runs.items()])


def baseline(seeds):
    from benchmarks.flat_baseline import Walker

    Walker(16, 0).run(10)
    runs = {(updates, mirrored): [] for updates in BASELINE_UPDATES for mirrored in (False, True)}
    for seed in seeds:
        walker, seconds = Walker(16, seed), 0
        for updates in BASELINE_UPDATES:
            seconds += timed(walker.run, updates)[0]
            for mirrored, log_g in enumerate([walker.log_g, walker.log_g + walker.log_g[::-1]]):
                error = _error(log_g / (1 + mirrored), 16)
                runs[updates, mirrored].append((seconds, updates, error))
    labels = ["Numba", "Numba, g(E) = g(-E)"]
    _show("Ising log g, side 16", [_rows(labels[key[1]], found) for key, found in runs.items()])


def landscape(seeds):
    exact, kernel = ORACLES["samc_multimodal"], mc.SAMC(edges=flat_landscape.EDGES)

    def run(seed, thin):
        return mc.sample(seed, flat_landscape.logdensity, jnp.zeros(2), kernel, thin=thin)

    run(0, 1)
    rows = []
    for seed in seeds:
        seconds, result = timed(run, seed, LANDSCAPE_STEPS // 1000)
        steps = np.asarray(result.state.learning.steps, float).sum() * result.state.size
        gap = np.abs(np.exp(result.estimates["log_bin_mass"]) - exact["bin_mass"]).sum() / 2
        miss = abs(float(result.mean(flat_landscape.energy)) - exact["mean_H"])
        rows.append([seconds, 1e9 * seconds / steps, gap, miss])
    header = ["Seed", "Seconds", "ns a step", "Total variation", "Error in E H"]
    table(
        "SAMC on the landscape",
        header,
        [[k, *row] for k, row in zip([*seeds, "mean"], [*rows, np.mean(rows, 0)], strict=True)],
    )


def main(names):
    parts = {
        "16": lambda seeds: density_of_states(16, seeds),
        "32": lambda seeds: density_of_states(32, seeds),
        "short": short_runs,
        "numba": baseline,
        "landscape": landscape,
    }
    for name, _, seeds in (name.partition(":") for name in names or parts):
        with warnings.catch_warnings(action="ignore", category=mc.SamplingWarning):
            parts[name]([int(seed) for seed in seeds.split(",")] if seeds else SEEDS)
