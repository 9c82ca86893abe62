"""Models on grids and graphs, with their kernels, exact draws and observables."""

from jaxmc.lattice.autonormal import Autonormal
from jaxmc.lattice.graph import Graph
from jaxmc.lattice.ising import Autologistic, Ising
from jaxmc.lattice.observables import Measurement, Observables, observables
from jaxmc.lattice.potts import Potts
from jaxmc.lattice.random_site import RandomSite
from jaxmc.lattice.sweeps import HeatBath, MetropolisSweep
from jaxmc.lattice.swendsen_wang import SwendsenWang

__all__ = [
    "Autologistic",
    "Autonormal",
    "Graph",
    "HeatBath",
    "Ising",
    "Measurement",
    "MetropolisSweep",
    "Observables",
    "Potts",
    "RandomSite",
    "SwendsenWang",
    "observables",
]
