"""The Ising experiment of Liang and Wong (1999): both signs of an ordered lattice in one run.

python examples/dynamic_weighting.py                      32 x 32, five runs
python examples/dynamic_weighting.py --side 128 --plot signs.png
"""

import argparse
import warnings
from typing import NamedTuple

import numpy as np

import jaxmc as mc
from jaxmc.diagnostics.truncation import stratified_truncation

RUNS, COLDEST = 5, 0.5
SPONTANEOUS = (1 - np.sinh(2 * COLDEST) ** -4) ** (1 / 8)  # Onsager and Yang's infinite lattice


class Run(NamedTuple):
    """The configurations at the coldest rung, and the sweeps that it took to collect them."""

    magnetizations: np.ndarray
    log_weights: np.ndarray
    sweeps: int

    @property
    def sign_changes(self):
        return int((np.diff(np.sign(self.magnetizations)) != 0).sum())

    def mean_size(self, trim=0.01):
        """The estimate of `E|m|`, without the first twentieth of the draws."""
        dropped = len(self.log_weights) // 20
        sizes = np.abs(self.magnetizations[dropped:])
        logs = stratified_truncation(sizes, self.log_weights[dropped:], trim=trim)
        return np.average(sizes, weights=np.exp(logs - logs.max()))


def experiment(side, configurations=10_000, seed=0):
    """Five runs on couplings from 0.4 to 0.5, until each has enough configurations at 0.5."""
    model = mc.lattice.Ising((side, side), COLDEST)
    betas = np.linspace(0.4, COLDEST, 1 + max(5 * side // 32, 2)) / COLDEST
    kernel = mc.TemperedDynamicWeighting(betas=betas, cap=1e6)
    start, warmup, stretches = np.ones(model.shape, np.int8), 16 * side, []
    options = {"chains": RUNS, "draws": 5 * configurations, "record": model.magnetization}
    while not stretches or np.isfinite(np.hstack(stretches)[..., 1]).sum(1).min() < configurations:
        # A stretch is too short to be judged by itself.
        with warnings.catch_warnings(action="ignore", category=mc.SamplingWarning):
            key = 1000 * seed + len(stretches)
            result = mc.sample(key, model, start, kernel, warmup=warmup, **options)
        kernel, start, warmup = result.kernel, mc.PerChain(result.state.start), 0
        stretches.append(np.stack([result.draws, result.log_weights], -1))

    runs = []
    for steps in np.hstack(stretches):
        cold = np.flatnonzero(np.isfinite(steps[:, 1]))[:configurations]
        runs.append(Run(*steps[cold].T, sweeps=cold[-1] + 1))
    return runs


def plot(runs, path):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(len(runs), sharex=True, figsize=(8, 7), layout="constrained")
    for run, axis in zip(runs, axes, strict=True):
        axis.plot(run.magnetizations, linewidth=0.5)
        axis.set(ylim=(-1, 1), ylabel="m")
    axes[-1].set_xlabel(f"configuration at K = {COLDEST}")
    figure.savefig(path)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--side", type=int, default=32)
    parser.add_argument("--configurations", type=int, default=10_000)
    parser.add_argument("--plot", help="a file for the plot of each run's magnetisation")
    options = parser.parse_args(arguments)

    runs = experiment(options.side, options.configurations)
    print(f"{'sweeps':>10} {'sign changes':>13} {'E|m|':>8} {'raw weights':>12} {'unweighted':>11}")
    for run in runs:
        print(
            f"{run.sweeps:10,} {run.sign_changes:13} {run.mean_size():8.4f} "
            f"{run.mean_size(trim=0):12.4f} {np.abs(run.magnetizations).mean():11.4f}"
        )
    mean = np.mean([run.mean_size() for run in runs])
    print(f"Mean of E|m|: {mean:.4f}; on an infinite lattice: {SPONTANEOUS:.4f}")
    if options.plot:
        plot(runs, options.plot)
    return runs


if __name__ == "__main__":
    main()
