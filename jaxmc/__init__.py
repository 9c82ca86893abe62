"""Fast Monte Carlo sampling in JAX."""

from jaxmc import constraints, diagnostics
from jaxmc.core.accept import Barker, Hastings, Metropolis, accept_or_reject
from jaxmc.core.errors import SamplingError, SamplingWarning
from jaxmc.core.info import Fault, Info
from jaxmc.core.kernel import Kernel
from jaxmc.core.metric import DenseMetric, DiagonalMetric, LowRankMetric, Metric
from jaxmc.core.random import Noise, NoiseShape
from jaxmc.core.target import Point, Target
from jaxmc.kernels.euclidean import EuclideanKernel
from jaxmc.kernels.gradient.hmc import HMC
from jaxmc.kernels.gradient.mala import MALA
from jaxmc.kernels.gradient.nuts import NUTS
from jaxmc.kernels.metropolis.hastings import Independence, MetropolisHastings
from jaxmc.kernels.metropolis.random_walk import RandomWalk
from jaxmc.run.inputs import PerChain
from jaxmc.run.problems import Problem
from jaxmc.run.result import Result
from jaxmc.run.sample import sample
from jaxmc.run.summary import Summary

__all__ = [
    "HMC",
    "MALA",
    "NUTS",
    "Barker",
    "DenseMetric",
    "DiagonalMetric",
    "EuclideanKernel",
    "Fault",
    "Hastings",
    "Independence",
    "Info",
    "Kernel",
    "LowRankMetric",
    "Metric",
    "Metropolis",
    "MetropolisHastings",
    "Noise",
    "NoiseShape",
    "PerChain",
    "Point",
    "Problem",
    "RandomWalk",
    "Result",
    "SamplingError",
    "SamplingWarning",
    "Summary",
    "Target",
    "accept_or_reject",
    "constraints",
    "diagnostics",
    "sample",
]
