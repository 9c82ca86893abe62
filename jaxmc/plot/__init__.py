"""Pictures that ArviZ does not draw. They need the `plot` extra.

Each function draws on the Matplotlib `Axes` that it is given, or on a new figure, and returns it.
"""

from jaxmc.plot.histograms import bin_masses, density_of_states, visits
from jaxmc.plot.ladders import ladder, round_trips, rungs
from jaxmc.plot.states import lattice, tour
from jaxmc.plot.traces import weights

__all__ = [
    "bin_masses",
    "density_of_states",
    "ladder",
    "lattice",
    "round_trips",
    "rungs",
    "tour",
    "visits",
    "weights",
]
