"""Every kernel at fixed settings, each with its target and what it is measured against."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
from blackjax.mcmc.slice import fixed_order, stepping_out

import jaxmc as mc
from benchmarks import survey_models as models
from jaxmc import lattice

# Rows of data, parameters, chains, kept draws, and the shape of a lattice.
SIZES = {"small": (30, 6, 4, 400, (12, 20)), "large": (400, 60, 32, 10, (48, 96))}
MEMBERS = 8


class Peer(NamedTuple):
    """An algorithm in BlackJAX's form, on a model. A step costs about `cost` density calls."""

    name: str
    model: models.Model
    init: Callable[..., Any]
    step: Callable[..., Any]
    cost: float = 1


class Case(NamedTuple):
    """A kernel, or a function that builds it.

    Attributes:
        calls: How many of the peer's steps do the work of one member's step. `None` counts
            gradients on both sides instead.
        widths: For a ladder, the factor by which each rung's start is spread about the mean.
    """

    kernel: Any
    model: models.Model
    peer: Peer
    calls: float | None = 1
    members: int = 1
    widths: Any = 1


class _State(NamedTuple):
    position: Any


def against(kernel, model, step, cost, calls=1, name="plain JAX"):
    """A case whose peer is a plain `step(key, position)`."""
    peer = Peer(name, model, _State, lambda key, x: (_State(step(key, x.position)), None), cost)
    return Case(kernel, model, peer, calls)


def cases(size):
    return _general(size) | _special(size)


def _general(size):
    """Kernels that need only a density."""
    rows, d, *_ = SIZES[size]
    model = models.counts(rows, d)
    density, ones, step = model.target(model.data), jnp.ones(d), (d / rows) ** 0.5
    short, many = step / d**0.5, 2 * d + 4
    mean, root = model.starts.mean(0), np.linalg.cholesky(np.cov(model.starts.T)).astype("f")
    whiten, walk = np.linalg.inv(root), mc.RandomWalk(short)
    betas, energy = np.geomspace(0.5, 1, MEMBERS), -float(density(model.starts[0]))
    flat = {"edges": energy + np.linspace(-1, 3, 12) * d**0.5, "walkers": MEMBERS}
    ladder = {"betas": betas, "log_constants": -energy * betas}
    population = {"members": MEMBERS}
    rungs = population | {"widths": betas[:, None] ** -0.5}

    def nudge(key, x):
        return x + short * jax.random.normal(key, x.shape)

    def draw(key):
        return mean + root @ jax.random.normal(key, (d,))

    def log_draw(x):
        return -jnp.sum((whiten @ (x - mean)) ** 2) / 2

    def with_modes():
        tuned = mc.sample(0, density, mean, mc.ModeJumps(walk), draws=4).kernel
        return tuned.replace(kernel=walk)

    lines = {"initial_widths": 3 * step, "coordinate_order": fixed_order, "interval": stepping_out}
    ellipse = {"mean": 0 * ones, "cov": ones}
    rw = Peer("walk", model, *blackjax.normal_random_walk(density, short * ones))
    irmh = Peer("irmh", model, *blackjax.irmh(density, draw, lambda _, to: log_draw(to.position)))
    mala = Peer("mala", model, *blackjax.mala(density, step**2 / 18), 2)
    hmc = Peer("hmc", model, *blackjax.hmc(density, step / 3, ones, 8), 8)
    nuts = Peer("nuts", model, *blackjax.nuts(density, step / 3, ones), 24)
    mams = Peer(
        "adjusted_mclmc", model, *blackjax.adjusted_mclmc(density, step, num_integration_steps=4), 8
    )
    line = Peer("coordinate_slice", model, *blackjax.coordinate_slice(density, **lines), 6 * d)
    ess = blackjax.elliptical_slice(lambda x: density(x) + x @ x / 2, **ellipse)
    on = functools.partial(Case, model=model, peer=rw)
    bits = models.whole(model, bool, 2)
    return {
        "RandomWalk": on(walk),
        "CoordinateWalk": on(mc.CoordinateWalk(step), calls=d),
        "HitAndRun": on(mc.HitAndRun(step)),
        "MultipleTry": on(mc.MultipleTry(short), calls=7),
        "MetropolisHastings": on(mc.MetropolisHastings(nudge)),
        "Independence": on(mc.Independence(draw, log_draw), peer=irmh),
        "AuxiliaryHastings": on(mc.AuxiliaryHastings(lambda *a: (nudge(*a), 0), lambda *_: 0.0)),
        "MultipleTryHastings": on(mc.MultipleTryHastings(nudge), calls=7),
        "Entrywise": on(mc.Entrywise(mc.MetropolisHastings(nudge)), calls=d),
        "Slice": on(mc.Slice(3 * step), peer=line),
        "EllipticalSlice": on(mc.EllipticalSlice(), peer=Peer("elliptical_slice", model, *ess, 8)),
        "MALA": on(mc.MALA(step / 3), peer=mala),
        "HMC": on(mc.HMC(step / 3, 8), peer=hmc, calls=None),
        "MAMS": on(mc.MAMS(step / 2, 8), peer=mams, calls=None),
        "NUTS": on(mc.NUTS(step / 3), peer=nuts, calls=None),
        "WALNUTS": on(mc.WALNUTS(step / 3), peer=nuts, calls=None),
        "ModeJumps": on(with_modes, calls=2),
        "Compose": on(mc.Compose(walk, mc.HitAndRun(step)), calls=2),
        "Mixture": on(mc.Mixture(walk, mc.HitAndRun(step))),
        "Gibbs": on(mc.Gibbs({range(d // 2): walk, range(d // 2, d): walk}), calls=2),
        "BitFlip": on(mc.BitFlip(), model=bits, calls=d),
        "Mutation": on(mc.Mutation(), model=bits),
        "Enumerate": on(mc.Enumerate(3), model=models.whole(model, np.int32, 3), calls=2 * d),
        "IntegerStep": on(mc.IntegerStep(1.0), model=models.whole(model, np.int32), calls=d),
        "ParallelTempering": on(mc.ParallelTempering(walk, betas=betas), **rungs),
        "SimulatedTempering": on(mc.SimulatedTempering(walk, **ladder)),
        "Stretch": on(mc.Stretch(members=many), members=many),
        "Snooker": on(mc.Snooker(members=many), calls=3, members=many),
        "ConjugateGradientMC": on(
            mc.ConjugateGradientMC(mc.MALA(short), **population), calls=13, **population
        ),
        "SampleMH": on(mc.SampleMH(draw, log_draw, **population), peer=irmh, **population),
        "EvolutionaryMC": on(mc.EvolutionaryMC(walk, betas=betas), calls=2.5, **rungs),
        "DynamicWeighting": on(mc.DynamicWeighting(walk), calls=2),
        "TemperedDynamicWeighting": on(mc.TemperedDynamicWeighting(walk, **ladder)),
        "WangLandau": on(mc.WangLandau(walk, **flat), **population),
        "SAMC": on(mc.SAMC(walk, t0=100, **flat), **population),
        "GeneralizedWangLandau": on(mc.GeneralizedWangLandau(walk, **flat), **population),
        "Multicanonical": on(mc.Multicanonical(walk, **flat), **population),
    }


def _special(size):
    """Kernels that need more than a density, against the same step written plainly."""
    rows, d, *_, shape = SIZES[size]
    pairs, ising, (tours, two_opt) = models.pairs(d), models.ising(shape), models.salesman(3 * d)
    unknown, abc, exchange, double, hits = models.simulated(rows)
    halves = [range(d // 2), range(d // 2, d)]
    gibbs = mc.Gibbs({half: mc.Conditional(models.draw_half(i)) for i, half in enumerate(halves)})
    sweep = np.prod(shape) / (rows + d)  # about the density calls that a sweep is worth
    inner = {"kernel": mc.MALA(0.5), "steps": models.INNER_STEPS, "step_size": 1.0}
    return {
        "Conditional": against(gibbs, pairs, models.plain_gibbs, 1),
        "ExactSlice": against(mc.ExactSlice(models.draw_slice), pairs, models.plain_slice, 1),
        "Exchange": against(mc.Exchange(1.0), unknown, exchange, 2),
        "Moller": against(mc.Moller(1.0, anchor=unknown.starts.mean(0)), unknown, exchange, 2),
        "DoubleMH": against(mc.DoubleMH(**inner), unknown, double, 2 * models.INNER_STEPS),
        "ABCMetropolis": against(mc.ABCMetropolis(1.0), abc, hits, 0.6),
        "HeatBath": against(lattice.HeatBath(), ising, models.plain_sweep, sweep),
        "MetropolisSweep": against(lattice.MetropolisSweep(), ising, models.plain_sweep, sweep),
        "RandomSite": against(lattice.RandomSite(), ising, models.plain_random_sites, 10 * sweep),
        "SwendsenWang": against(
            lattice.SwendsenWang(), ising, models.scipy_clusters, 10 * sweep, name="SciPy"
        ),
        "TwoOpt": against(mc.tours.TwoOpt(3 * d), tours, two_opt, 0.5, calls=3 * d),
    }
