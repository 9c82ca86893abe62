"""The Ising experiment of Liang and Wong (1999) at full size.

python -m benchmarks weighted          all three lattices
python -m benchmarks weighted 32 64    only these sides
"""

import numpy as np

from benchmarks.report import table, timed
from examples.dynamic_weighting import SPONTANEOUS, experiment

PUBLISHED_SWEEPS = {128: "776,547"}


def main(names):
    rows = []
    for side in map(int, names or (32, 64, 128)):
        seconds, runs = timed(experiment, side)
        sizes, changes = [run.mean_size() for run in runs], [run.sign_changes for run in runs]
        rows.append(
            [
                f"{side}²",
                f"{np.mean(sizes):.4f}",
                f"{min(sizes):.4f} to {max(sizes):.4f}",
                f"{min(changes)} to {max(changes)}",
                np.mean([run.sweeps for run in runs]),
                PUBLISHED_SWEEPS.get(side, ""),
                seconds,
            ]
        )
    table(
        f"Five runs of 10,000 configurations at K = 0.5, where |m| is {SPONTANEOUS:.4f}",
        [
            "Lattice",
            "Mean size of m",
            "Range",
            "Sign changes",
            "Sweeps a run",
            "Published",
            "Seconds",
        ],
        rows,
    )
