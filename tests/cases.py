"""The table of all kernels: by name, a kernel, a target and exact draws of it."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln
from jax.scipy.stats import norm
from scipy import special

import jaxmc as mc
from tests import flat_cases, lattice_cases, population_cases
from tests.helpers import MIX, SHAPES, UNMIX, drift, log_drift, skewed, skewed_draws
from tests.jump_cases import MODES

CHAINS = 16_384
DENSE = mc.DenseMetric(np.array([[0.9, 0.0], [0.5, 0.7]]))
LOW_RANK = mc.LowRankMetric(np.array([0.8, 1.1]), np.array([[0.6, 0.8]]), np.array([1.6]))
RNG = np.random.default_rng(1)
SKEWED = skewed_draws(CHAINS)


def wide(key):
    return 1 + 2 * jax.random.normal(key, (2,))


def log_wide(x):
    return -jnp.sum((x - 1) ** 2) / 8


def short_or_long(key, x):
    """The chance of a long jump depends on the state."""
    choice_key, key = jax.random.split(key)
    is_long = jax.random.bernoulli(choice_key, jax.nn.sigmoid(2 * x[0]))
    return x + jnp.where(is_long, 2.0, 0.4) * jax.random.normal(key, (2,)), is_long


def log_short_or_long(to, is_long, frm):
    choice = jax.nn.log_sigmoid(jnp.where(is_long, 2, -2) * frm[0])
    return choice + norm.logpdf(to, frm, jnp.where(is_long, 2.0, 0.4)).sum()


ON_SKEWED = {
    "RandomWalk": mc.RandomWalk(1.2, metric=DENSE),
    "CoordinateWalk": mc.CoordinateWalk(2.0, metric=DENSE),
    "MetropolisHastings": mc.MetropolisHastings(drift, log_drift),
    "Barker": mc.MetropolisHastings(drift, log_drift, rule=mc.Barker()),
    "Hastings": mc.MetropolisHastings(drift, log_drift, rule=mc.Hastings(2.0)),
    "Independence": mc.Independence(wide, log_wide),
    "AuxiliaryHastings": mc.AuxiliaryHastings(short_or_long, log_short_or_long),
    "Entrywise": mc.Entrywise(mc.MetropolisHastings(drift, log_drift)),
    "MultipleTry": mc.MultipleTry(2.0, metric=DENSE, tries=3),
    "MultipleTryHastings": mc.MultipleTryHastings(drift, log_drift),
    "HitAndRun": mc.HitAndRun(metric=DENSE),
    "Slice": mc.Slice(1.0, metric=DENSE),
    "Slice on a short budget": mc.Slice(0.7, along="directions", max_steps=4),
    "EllipticalSlice": mc.EllipticalSlice([0.2, 1.0], [[2.0, 0.7], [0.7, 1.5]]),
    "MALA": mc.MALA(0.9, metric=DENSE),
    "HMC": mc.HMC(0.6, 3, metric=LOW_RANK),
    "MAMS": mc.MAMS(0.8, 3, metric=DENSE),
    "WALNUTS": mc.WALNUTS(2.0, metric=DENSE, max_error=0.3),
    "ModeJumps": mc.ModeJumps(mc.MALA(0.3), modes=MODES),
    "NUTS": mc.NUTS(0.6, metric=DENSE),
    "NUTS cut off": mc.NUTS(0.3, max_depth=3),
    "NUTS with a least length": mc.NUTS(0.5, min_length=4.0, metric=LOW_RANK),
    "Compose": mc.Compose(mc.MALA(0.9), mc.MetropolisHastings(drift, log_drift), mc.HMC(0.6, 2)),
    "Mixture": mc.Mixture(mc.MALA(0.9), mc.RandomWalk(1.5), weights=[0.7, 0.3]),
    "Gibbs by index": mc.Gibbs({1: mc.MALA(1.0), 0: mc.RandomWalk(2.0)}, scan="symmetric"),
}


def mixed(p):
    """A chain of dependence: bits, a label, a rate, counts, and a location."""
    bits, label, rate, counts = p["bits"], p["label"], p["rate"], p["counts"]
    value = jnp.where(bits[0], np.log(0.3), np.log(0.7))
    value += jnp.where(bits[0] == bits[1], np.log(0.8), np.log(0.2))
    value += jnp.log(jnp.array([[0.6, 0.3, 0.1], [0.1, 0.2, 0.7]]))[bits[1].astype(int), label]
    value += (label + 1) * jnp.log(rate) - rate - gammaln(label + 2.0)
    value += jnp.sum(counts * jnp.log(rate) - rate - gammaln(counts + 1.0))
    return value + norm.logpdf(p["x"], counts[0], 1.5)


def mixed_draws(count):
    first = RNG.random(count) < 0.3
    second = first == (RNG.random(count) < 0.8)
    label = (RNG.random((count, 1)) > np.where(second[:, None], [0.1, 0.3], [0.6, 0.9])).sum(1)
    rate = RNG.gamma(label + 2.0)
    counts = RNG.poisson(rate[:, None], (count, 2))
    bits, x = np.column_stack([first, second]), RNG.normal(counts[:, 0], 1.5)
    return {"bits": bits, "label": label, "rate": rate, "counts": counts, "x": x}


def draw_rate(key, p):
    return jax.random.gamma(key, p["label"] + 2.0 + p["counts"].sum()) / 3


def log_gammas(shapes, rates):
    """Exact draws on each rung, where `skewed` has these shapes and rates."""
    return (np.log(RNG.gamma(shapes, 1 / rates, (CHAINS, *shapes.shape))) @ MIX.T).astype("f")


def log_other_gammas(x):
    y = UNMIX @ x
    return jnp.sum(y - jnp.exp(y) / 4 - np.log(4)) - np.log(np.linalg.det(MIX))


def draw_other_gammas(key):
    return MIX @ jnp.log(4 * jax.random.exponential(key, (2,)))


OTHER_GAMMAS = mc.Reference(log_other_gammas, draw_other_gammas)
BETAS, ALONG = np.array([0.3, 0.55, 1.0]), np.array([[0.0], [0.3], [1.0]])
HEATED = log_gammas(BETAS[:, None] * SHAPES, BETAS[:, None])
ON_PATH = log_gammas(1 - ALONG + ALONG * SHAPES, (1 - ALONG) / 4 + ALONG)
LOG_MASSES = np.array([(special.gammaln(b * SHAPES) - b * SHAPES * np.log(b)).sum() for b in BETAS])
RUNGS = RNG.integers(3, size=CHAINS)

MIXED = mc.Target(mixed, constraints={"rate": mc.constraints.positive})
DISCRETE = {"bits": mc.BitFlip(), "label": mc.Enumerate(3), "counts": mc.IntegerStep(1.5)}
TRIANGLE = mc.Polytope([[-1, 0], [0, -1], [1, 2]], [0, 0, 2])

CASES = {name: (kernel, skewed, SKEWED) for name, kernel in ON_SKEWED.items()} | {
    "Gibbs on discrete and real blocks": (
        mc.Gibbs(DISCRETE | {("rate", "x"): mc.HMC(0.4, 3)}),
        MIXED,
        mixed_draws(CHAINS),
    ),
    "Gibbs by random scan, with a Conditional": (
        mc.Gibbs(DISCRETE | {"rate": mc.Conditional(draw_rate), "x": mc.MALA(2.0)}, "random"),
        MIXED,
        mixed_draws(CHAINS),
    ),
    "ParallelTempering": (
        mc.ParallelTempering(mc.MALA(0.7), betas=[0.0, 0.3, 1.0], reference=OTHER_GAMMAS),
        skewed,
        mc.Members(ON_PATH),
    ),
    "ParallelTempering by random swaps": (
        mc.ParallelTempering(mc.RandomWalk(1.5), betas=BETAS, swaps="random"),
        skewed,
        mc.Members(HEATED),
    ),
    "SimulatedTempering": (
        mc.SimulatedTempering(mc.RandomWalk(1.5), betas=BETAS, log_constants=LOG_MASSES),
        skewed,
        mc.AtRung(HEATED[np.arange(CHAINS), RUNGS], RUNGS),
    ),
    "HitAndRun on chords": (
        mc.HitAndRun(chord=TRIANGLE.chord, metric=DENSE),
        lambda x: TRIANGLE(x) + 2 * jnp.log(x[0]),
        RNG.dirichlet([3, 1, 1], CHAINS)[:, :2] * [2, 1],
    ),
    "ExactSlice": (
        mc.ExactSlice(lambda key, log_height, x: -log_height / 2 * jax.random.uniform(key)),
        lambda x: jnp.where(x > 0, -2 * x, -jnp.inf),
        RNG.exponential(0.5, CHAINS),
    ),
}
CASES |= population_cases.CASES
CASES |= flat_cases.CASES
CASES |= lattice_cases.CASES
