"""The flat-histogram kernels' rows of the table, frozen: a kernel, a target and exact draws."""

import numpy as np
from scipy import special

import jaxmc as mc
from tests.helpers import skewed, skewed_draws
from tests.lattice_cases import enumerated, plain_bond_sum

CHAINS, WALKERS = 4096, 2
EDGES, THETA = np.array([-0.5, 0.5, 1.5]), np.array([-1.0, 0.4, 1.0, -0.6])
FROZEN = {"walkers": WALKERS, "frozen": True}


def first(x):
    return x[0]


def skewed_members(bias):
    """Exact draws of `skewed` under a bias on its first coordinate, by rejection."""
    draws = skewed_draws(16 * CHAINS * WALKERS, seed=5)
    chances = np.exp(bias.min() - bias[np.searchsorted(EDGES, draws[:, 0])])
    kept = draws[np.random.default_rng(6).random(len(draws)) < chances]
    return mc.Members(kept[: CHAINS * WALKERS].reshape(CHAINS, WALKERS, 2))


def lattice_members(model, value, edges, bias):
    """The same for a small model, where `value(states)` is what it is binned by."""
    states, logs = enumerated(model)
    chances = special.softmax(logs - bias[np.searchsorted(edges, value(states))])
    chosen = np.random.default_rng(7).choice(len(states), (CHAINS, WALKERS), p=chances)
    return mc.Members(states[chosen].astype(np.int8))


def bond_sums(model):
    return lambda states: plain_bond_sum(model, states.reshape(len(states), -1))


def cumulative(theta, rho):
    return np.log([sum(rho ** (k - j) * np.exp(theta[j]) for j in range(k + 1)) for k in range(4)])


BY_FIRST = {"edges": EDGES, "by": first, "log_constants": THETA, **FROZEN}
SPINS = mc.lattice.Ising((2, 4), 0.2, 0.8)
BOND_EDGES = np.array([-4, 0, 8])

CASES = {
    "SAMC": (mc.SAMC(mc.MALA(0.9), **BY_FIRST), skewed, skewed_members(THETA)),
    "Multicanonical": (
        mc.Multicanonical(mc.RandomWalk(1.5), **BY_FIRST),
        skewed,
        skewed_members(THETA),
    ),
    "GeneralizedWangLandau": (
        mc.GeneralizedWangLandau(mc.RandomWalk(1.5), rho=0.3, **BY_FIRST),
        skewed,
        skewed_members(cumulative(THETA, 0.3)),
    ),
    "WangLandau on spins in a field": (
        mc.WangLandau(edges=BOND_EDGES, by=SPINS.bond_sum, log_constants=THETA, **FROZEN),
        SPINS,
        lattice_members(SPINS, bond_sums(SPINS), BOND_EDGES, THETA),
    ),
}
