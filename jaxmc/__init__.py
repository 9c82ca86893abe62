"""Fast Monte Carlo sampling in JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxmc import constraints, diagnostics
from jaxmc.core.accept import Barker, Hastings, Metropolis, accept_or_reject
from jaxmc.core.errors import Problem, SamplingError, SamplingWarning
from jaxmc.core.info import Fault, Info
from jaxmc.core.kernel import Kernel
from jaxmc.core.layered import Members
from jaxmc.core.metric import DenseMetric, DiagonalMetric, LowRankMetric, Metric
from jaxmc.core.path import Reference
from jaxmc.core.random import Noise, NoiseShape
from jaxmc.core.target import Point, Target
from jaxmc.kernels.euclidean import EuclideanKernel
from jaxmc.kernels.gibbs.algebra import Compose, Mixture
from jaxmc.kernels.gibbs.discrete import BitFlip, Enumerate, IntegerStep
from jaxmc.kernels.gibbs.entrywise import Entrywise
from jaxmc.kernels.gibbs.gibbs import Conditional, Gibbs
from jaxmc.kernels.gradient.hmc import HMC
from jaxmc.kernels.gradient.mala import MALA
from jaxmc.kernels.gradient.nuts import NUTS
from jaxmc.kernels.metropolis.hastings import AuxiliaryHastings, Independence, MetropolisHastings
from jaxmc.kernels.metropolis.hit_and_run import HitAndRun, Polytope
from jaxmc.kernels.metropolis.multiple_try import MultipleTry, MultipleTryHastings
from jaxmc.kernels.metropolis.random_walk import CoordinateWalk, RandomWalk
from jaxmc.kernels.slice.elliptical import EllipticalSlice
from jaxmc.kernels.slice.exact import ExactSlice
from jaxmc.kernels.slice.line import Slice
from jaxmc.run.inputs import PerChain
from jaxmc.run.result import Result
from jaxmc.run.sample import sample
from jaxmc.run.summary import Summary

if TYPE_CHECKING:
    from jaxmc import direct, imputation, interop, lattice, markov, plot, testing, tours
    from jaxmc.core.struct import static
    from jaxmc.estimate.abc import abc_rejection
    from jaxmc.estimate.anneal import Optimum, anneal
    from jaxmc.estimate.expectation import expectation
    from jaxmc.estimate.likelihood import maximum_likelihood
    from jaxmc.estimate.persistent import PersistentChains
    from jaxmc.estimate.pseudo_likelihood import maximum_pseudo_likelihood
    from jaxmc.estimate.smc import smc
    from jaxmc.kernels.flat.multicanonical import Multicanonical
    from jaxmc.kernels.flat.stochastic import SAMC, GeneralizedWangLandau, WangLandau
    from jaxmc.kernels.gradient.mams import MAMS
    from jaxmc.kernels.gradient.walnuts import WALNUTS
    from jaxmc.kernels.intractable.abc import ABC, ABCMetropolis
    from jaxmc.kernels.intractable.double import DoubleMH
    from jaxmc.kernels.intractable.exchange import Exchange, Moller
    from jaxmc.kernels.intractable.target import Intractable
    from jaxmc.kernels.jumps import ModeJumps
    from jaxmc.kernels.population.conjugate import ConjugateGradientMC
    from jaxmc.kernels.population.evolutionary import EvolutionaryMC
    from jaxmc.kernels.population.mutation import Mutation
    from jaxmc.kernels.population.sample_mh import SampleMH
    from jaxmc.kernels.population.snooker import Snooker
    from jaxmc.kernels.population.stretch import Stretch
    from jaxmc.kernels.tempering.parallel import ParallelTempering
    from jaxmc.kernels.tempering.simulated import AtRung, SimulatedTempering
    from jaxmc.kernels.weighted.dynamic import DynamicWeighting
    from jaxmc.kernels.weighted.tempered import TemperedDynamicWeighting
    from jaxmc.run.checkpoint.results import load

__all__ = [
    "ABC",
    "HMC",
    "MALA",
    "MAMS",
    "NUTS",
    "SAMC",
    "WALNUTS",
    "ABCMetropolis",
    "AtRung",
    "AuxiliaryHastings",
    "Barker",
    "BitFlip",
    "Compose",
    "Conditional",
    "ConjugateGradientMC",
    "CoordinateWalk",
    "DenseMetric",
    "DiagonalMetric",
    "DoubleMH",
    "DynamicWeighting",
    "EllipticalSlice",
    "Entrywise",
    "Enumerate",
    "EuclideanKernel",
    "EvolutionaryMC",
    "ExactSlice",
    "Exchange",
    "Fault",
    "GeneralizedWangLandau",
    "Gibbs",
    "Hastings",
    "HitAndRun",
    "Independence",
    "Info",
    "IntegerStep",
    "Intractable",
    "Kernel",
    "LowRankMetric",
    "Members",
    "Metric",
    "Metropolis",
    "MetropolisHastings",
    "Mixture",
    "ModeJumps",
    "Moller",
    "Multicanonical",
    "MultipleTry",
    "MultipleTryHastings",
    "Mutation",
    "Noise",
    "NoiseShape",
    "Optimum",
    "ParallelTempering",
    "PerChain",
    "PersistentChains",
    "Point",
    "Polytope",
    "Problem",
    "RandomWalk",
    "Reference",
    "Result",
    "SampleMH",
    "SamplingError",
    "SamplingWarning",
    "SimulatedTempering",
    "Slice",
    "Snooker",
    "Stretch",
    "Summary",
    "Target",
    "TemperedDynamicWeighting",
    "WangLandau",
    "abc_rejection",
    "accept_or_reject",
    "anneal",
    "constraints",
    "diagnostics",
    "direct",
    "expectation",
    "imputation",
    "interop",
    "lattice",
    "load",
    "markov",
    "maximum_likelihood",
    "maximum_pseudo_likelihood",
    "plot",
    "sample",
    "smc",
    "static",
    "testing",
    "tours",
]

# What a plain run does not need is imported when it is first used.
_LAZY = {
    "Optimum": "estimate.anneal",
    "anneal": "estimate.anneal",
    "expectation": "estimate.expectation",
    "smc": "estimate.smc",
    "Multicanonical": "kernels.flat.multicanonical",
    "SAMC": "kernels.flat.stochastic",
    "GeneralizedWangLandau": "kernels.flat.stochastic",
    "WangLandau": "kernels.flat.stochastic",
    "ConjugateGradientMC": "kernels.population.conjugate",
    "EvolutionaryMC": "kernels.population.evolutionary",
    "Mutation": "kernels.population.mutation",
    "SampleMH": "kernels.population.sample_mh",
    "Snooker": "kernels.population.snooker",
    "Stretch": "kernels.population.stretch",
    "ParallelTempering": "kernels.tempering.parallel",
    "AtRung": "kernels.tempering.simulated",
    "SimulatedTempering": "kernels.tempering.simulated",
    "DynamicWeighting": "kernels.weighted.dynamic",
    "TemperedDynamicWeighting": "kernels.weighted.tempered",
    "PersistentChains": "estimate.persistent",
    "MAMS": "kernels.gradient.mams",
    "Intractable": "kernels.intractable.target",
    "Exchange": "kernels.intractable.exchange",
    "Moller": "kernels.intractable.exchange",
    "DoubleMH": "kernels.intractable.double",
    "ABC": "kernels.intractable.abc",
    "ABCMetropolis": "kernels.intractable.abc",
    "abc_rejection": "estimate.abc",
    "maximum_likelihood": "estimate.likelihood",
    "maximum_pseudo_likelihood": "estimate.pseudo_likelihood",
    "load": "run.checkpoint.results",
    "WALNUTS": "kernels.gradient.walnuts",
    "ModeJumps": "kernels.jumps",
    "static": "core.struct",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
