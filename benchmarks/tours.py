"""The build-up ladder against annealing, on TSPLIB problems in $JAXMC_DATA/tsplib.

python -m benchmarks tours                    all, and 2,000 random cities
python -m benchmarks tours eil101 random      only these
"""

import os
import pathlib

import jax
import numpy as np

from benchmarks.report import table, timed
from jaxmc import tours
from jaxmc.tours.model import distance_matrix

OPTIMA = {
    "ulysses22": 7013,
    "gr24": 1272,
    "berlin52": 7542,
    "kroA100": 21282,
    "eil101": 629,
    "pcb442": 50778,
    "att532": 27686,
}
RANDOM_CITIES = 2000


def problem(name):
    """The distances, or `None` without the file, and the optimum if it is known."""
    if name == "random":
        cities = np.random.default_rng(0).random((RANDOM_CITIES, 2))
        return distance_matrix(cities, None), None
    path = pathlib.Path(os.environ.get("JAXMC_DATA", ""), "tsplib", f"{name}.tsp")
    return (tours.read_tsplib(path).distances if path.exists() else None), OPTIMA[name]


def main(names):
    rows = []
    for name in names or [*OPTIMA, "random"]:
        distances, optimum = problem(name)
        if distances is None:
            print(f"Skipping {name}: set JAXMC_DATA to a folder with tsplib/{name}.tsp.")
            continue

        def run(distances=distances, **options):
            return timed(lambda: tours.solve(0, distances=distances, **options).length)

        jax.clear_caches()
        seconds, by_ladder = run()
        # Two short runs, the first of which compiles, show what effort fills the same time.
        first, second = (run(method="anneal", effort=0.1)[0] for _ in range(2))
        compiling = max(first - second, 0)
        effort = max(0.1 * (seconds - compiling) / second, 0.1)
        annealing, by_annealing = run(method="anneal", effort=effort)
        shown = [
            f"{x:.2f}" if optimum is None else f"{x:.0f} (+{x / optimum - 1:.2%})"
            for x in (by_ladder, by_annealing)
        ]
        rows.append([name, optimum or "", shown[0], seconds, shown[1], annealing + compiling])
    header = ["Problem", "Optimum", "Ladder", "Seconds", "Annealing", "Seconds"]
    table("Tour lengths after the same local search; times include compilation", header, rows)
