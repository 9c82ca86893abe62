"""The population kernels' rows of the table: a kernel, a target and exact draws of it."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

import jaxmc as mc
from tests.helpers import MIX, SHAPES, skewed

CHAINS = 8192
BETAS = np.array([0.2, 0.5, 1.0], np.float32)
PATTERNS = np.array(list(itertools.product([False, True], repeat=3)))
# The log density of each pattern of three bits, with ties.
LOG_MASSES = np.array([0.0, 2.0, -1.0, 0.0, 1.5, -2.0, 0.0, 3.0], np.float32)


def skewed_members(betas, chains=CHAINS):
    """Exact draws of `skewed` at each inverse temperature."""
    betas = np.asarray(betas)[:, None]
    gammas = np.random.default_rng(2).gamma(betas * SHAPES, 1 / betas, (chains, len(betas), 2))
    return mc.Members((np.log(gammas) @ MIX.T).astype("f"))


def three_bits(x):
    return jnp.asarray(LOG_MASSES)[4 * x[0] + 2 * x[1] + x[2]]


def bit_members(betas, chains=CHAINS):
    rng = np.random.default_rng(3)
    laws = special.softmax(np.outer(betas, LOG_MASSES.astype(float)), 1)
    return mc.Members(PATTERNS[np.column_stack([rng.choice(8, chains, p=law) for law in laws])])


def shifted(key):
    return 1 + 2 * jax.random.normal(key, (2,))


def log_shifted(x):
    return -jnp.sum((x - 1) ** 2) / 8


FIVE, BITS = skewed_members(np.ones(5)), bit_members(BETAS)

CASES = {
    "Stretch": (mc.Stretch(scale=3.0), skewed, FIVE),
    "Snooker": (mc.Snooker(), skewed, FIVE),
    "ConjugateGradientMC": (mc.ConjugateGradientMC(mc.RandomWalk(0.3), ascents=1), skewed, FIVE),
    "SampleMH": (mc.SampleMH(shifted, log_shifted, tries=2), skewed, FIVE),
    "EvolutionaryMC on reals": (mc.EvolutionaryMC(betas=BETAS), skewed, skewed_members(BETAS)),
    "EvolutionaryMC on bits": (
        mc.EvolutionaryMC(mc.Mutation(rate=0.2), betas=BETAS, crossover=(2, "uniform")),
        three_bits,
        BITS,
    ),
    "Mutation": (mc.Mutation(2), three_bits, BITS.positions[:, -1]),
}
