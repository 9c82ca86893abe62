"""The best tour of twelve cities, and the build-up ladder on seven, beside exact answers."""

import functools
import itertools

import numpy as np
from scipy import special

import jaxmc as mc
from jaxmc import tours

X = [7, 73, 30, 44, 23, 40, 92, 87, 27, 40, 3, 9]
Y = [49, 58, 72, 78, 9, 65, 42, 3, 29, 12, 69, 57]
CITIES = np.column_stack([X, Y]).astype(float)
DISTANCES = np.linalg.norm(CITIES[:, None] - CITIES, axis=-1)
TEMPERATURE, SIZES = 20.0, (3, 5, 7)


@functools.cache
def shortest_way_home(city, unseen):
    """Held and Karp's recursion: through all the unseen cities, and then to city 0."""
    ways = (DISTANCES[city, to] + shortest_way_home(to, unseen - {to}) for to in unseen)
    return min(ways, default=DISTANCES[city, 0])


def all_lengths(cities):
    every = np.array([(cities[0], *rest) for rest in itertools.permutations(cities[1:])])
    return DISTANCES[every, np.roll(every, 1, axis=1)].sum(1)


def main(effort=1.0, draws=200_000):
    print("The shortest tour")
    optimum = shortest_way_home(0, frozenset(range(1, len(CITIES))))
    for method in ("ladder", "anneal"):
        tour = tours.solve(0, CITIES, method=method, effort=effort)
        print(f"  {method:24}{tour.length:10.5f}   exact {optimum:.5f}")

    order = np.asarray(tours.build_order(DISTANCES))[: SIZES[-1]]
    print(f"\nTours of the first {SIZES} of the cities {order}, at a temperature of {TEMPERATURE}")
    model = tours.Salesman(CITIES[order], temperature=TEMPERATURE)
    kernel = tours.BuildUp(SIZES, heating=1, tries=32)
    result = mc.sample(0, model, np.arange(len(order)), kernel, draws=draws, record=model.length)
    lengths = all_lengths(order)
    mean = special.softmax(-lengths / TEMPERATURE) @ lengths
    print(f"  {'mean length':24}{result.mean():10.5f} +- {result.mcse():.5f}   exact {mean:.5f}")

    exact = np.array([special.logsumexp(-all_lengths(order[:n]) / TEMPERATURE) for n in SIZES])
    with np.printoptions(precision=3):
        print("  Warm-up's log Z, less the first rung's:", result.kernel.log_constants)
        print("  By enumeration:                        ", exact - exact[0])
    return result, exact


if __name__ == "__main__":
    main()
