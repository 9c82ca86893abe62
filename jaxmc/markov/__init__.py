"""Exact analysis of Markov chains on finite spaces, and a drift check for any space.

A transition matrix has the current state as its row. It may be a list, or a NumPy, JAX or sparse
SciPy array. The work is done on the host in float64, whatever JAX's settings, and gives NumPy
arrays. A question without an answer raises `ValueError`.
"""

from jaxmc.markov.algebra import compose, mixture
from jaxmc.markov.convergence import doeblin, mixing_time, total_variation
from jaxmc.markov.equilibrium import asymptotic_variance, is_reversible, stationary
from jaxmc.markov.graph import CommunicatingClass, communicating_classes, is_irreducible, period
from jaxmc.markov.independence import independence_eigenvalues, independence_eigenvectors
from jaxmc.markov.lyapunov import Drift, drift, estimate_drift
from jaxmc.markov.samplers import gibbs, log_ratios, metropolis_hastings
from jaxmc.markov.spectral import spectral_gap, spectrum

__all__ = [
    "CommunicatingClass",
    "Drift",
    "asymptotic_variance",
    "communicating_classes",
    "compose",
    "doeblin",
    "drift",
    "estimate_drift",
    "gibbs",
    "independence_eigenvalues",
    "independence_eigenvectors",
    "is_irreducible",
    "is_reversible",
    "log_ratios",
    "metropolis_hastings",
    "mixing_time",
    "mixture",
    "period",
    "spectral_gap",
    "spectrum",
    "stationary",
    "total_variation",
]
