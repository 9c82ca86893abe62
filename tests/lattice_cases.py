"""Small lattice models whose laws are known by enumeration, and the lattice kernels' table."""

import itertools

import numpy as np
from scipy import special

import jaxmc as mc
from jaxmc import lattice

RNG = np.random.default_rng(4)
GRAPH = lattice.Graph([[0, 1], [1, 2], [2, 0], [2, 3], [3, 4], [4, 0], [0, 3], [3, 0]], size=6)


def bonds_of(model):
    """The flat ends and the coupling of every bond, written out site by site."""
    if isinstance(model.geometry, lattice.Graph):
        ends = np.asarray(model.geometry.edges)
        return (*ends.T, np.ones(len(ends)) if model.couplings is None else model.couplings)
    found = []
    for axis, site in itertools.product(range(len(model.shape)), np.ndindex(model.shape)):
        other = np.add(site, np.eye(len(site), dtype=int)[axis])
        if other[axis] < model.shape[axis] or model.geometry.periodic[axis]:
            ends = (np.ravel_multi_index(x, model.shape, "wrap") for x in (site, other))
            found.append((*ends, 1 if model.couplings is None else model.couplings[axis][site]))
    first, second, couplings = np.reshape(found, (-1, 3)).T
    return first.astype(int), second.astype(int), couplings


def plain_bond_sum(model, states):
    first, second, couplings = bonds_of(model)
    flat = np.reshape(states, (-1, model.size)).astype(float)
    pair = np.equal if isinstance(model, lattice.Potts) else np.multiply
    return pair(flat[:, first], flat[:, second]) @ couplings


def enumerated(model):
    """All states, and their log weights."""
    values = np.arange(model.q) if isinstance(model, lattice.Potts) else np.array([-1, 1])
    flat = values[np.indices([len(values)] * model.size).reshape(model.size, -1).T]
    tilt = model.beta * np.asarray(getattr(model, "field", 0)) + getattr(model, "alpha", 0)
    tilts = np.broadcast_to(tilt, model.shape).ravel()
    return flat.reshape(-1, *model.shape), model.beta * plain_bond_sum(model, flat) + flat @ tilts


def exact_draws(model, count=16_384):
    if isinstance(model, lattice.Autonormal):
        covariance = np.linalg.inv(autonormal_precision(model))
        draws = RNG.multivariate_normal(np.zeros(model.size), covariance, count)
        return draws.reshape(count, *model.shape).astype(np.float32)
    states, log_weights = enumerated(model)
    return states[RNG.choice(len(states), count, p=special.softmax(log_weights))].astype(np.int8)


def autonormal_precision(model):
    adjacency = np.zeros((model.size, model.size))
    np.add.at(adjacency, bonds_of(model)[:2], 1)
    return (np.eye(model.size) - model.beta * (adjacency + adjacency.T)) / model.sigma**2


SIGNS = lattice.Ising((3, 4), 0.5, 0.3, (False, True), couplings=RNG.choice([-1, 1], (2, 3, 4)))
ODD = lattice.Ising((3, 3), -0.4, RNG.normal(size=(3, 3)), couplings=RNG.normal(size=(2, 3, 3)))
ON_GRAPH = lattice.Autologistic(GRAPH, 0.2, 0.4, couplings=RNG.normal(size=8))
POTTS = lattice.Potts((2, 3), 3, 0.6)
NORMAL = lattice.Autonormal((2, 3), 0.25, 1.5, periodic=(False, True))

CASES = {
    f"lattice {name}": (kernel, model, exact_draws(model))
    for name, (kernel, model) in {
        "HeatBath, packed, with signs and a free edge": (lattice.HeatBath(flip_all=True), SIGNS),
        "HeatBath on Potts": (lattice.HeatBath(), POTTS),
        "MetropolisSweep on odd sides": (lattice.MetropolisSweep(), ODD),
        "MetropolisSweep on Autonormal": (lattice.MetropolisSweep(), NORMAL),
        "RandomSite on a graph": (lattice.RandomSite(3), ON_GRAPH),
        "SwendsenWang and a sweep on a graph": (
            mc.Compose(lattice.SwendsenWang(), lattice.HeatBath()),
            ON_GRAPH,
        ),
    }.items()
}
