"""Ising sweeps and cluster updates, against mcising, peapods and thrml. Run it on one core.

A speed counts only if the energy of the same run agrees with the exact one.
"""

import importlib.util
import json
import pathlib
import warnings

import jax
import numpy as np

import jaxmc as mc
from benchmarks.report import best_time, table, timed

_ORACLES = json.loads((pathlib.Path(__file__).parents[1] / "tests" / "oracles.json").read_text())
_KAUFMAN = _ORACLES["ising_kaufman"]
_WARM, _CRITICAL = _KAUFMAN["K"][1:3]
_BURN_IN, _BLOCKS = 400, 40
# The side, the lattices, the sweeps of a run of jaxmc, and those of each block of a peer's run.
_SIZES = ((1024, 1, 4000, 10), (64, 256, 4000, 10), (128, 1, 10**5, 200))


def exact_energy(side, beta):
    # Away from the critical point, larger lattices agree with 128 x 128 to nine digits.
    return _KAUFMAN[f"L{min(side, 128)}"]["energy_per_site"][_KAUFMAN["K"].index(beta)]


def if_right(figure, energies, side, beta):
    """The figure, if these energies, `[chain, draw]`, are within 4.5 standard errors of exact."""
    miss = abs(np.mean(energies) - exact_energy(side, beta)) / mc.diagnostics.mcse(energies)
    return float(figure) if miss < 4.5 else f"wrong ({miss:.0f} errors off)"


def jaxmc_run(model, kernel, lattices, draws, thin=1, burn_in=_BURN_IN):
    """The seconds of a whole call of `sample` from equilibrium, and its energies."""

    def run(start, **options):
        with warnings.catch_warnings(action="ignore", category=mc.SamplingWarning):
            return mc.sample(0, model, start, kernel, warmup=0, record=model.energy, **options)

    spins = np.ones(model.shape, np.int8)
    settled = run(spins, chains=lattices, draws=1, thin=burn_in).state.position
    seconds, result = best_time(lambda: run(mc.PerChain(settled), draws=draws, thin=thin))
    return seconds, result.draws


# Each peer gives a function that runs some sweeps of all lattices and returns their mean energy.
def mcising_sweeps(side, lattices):
    from mcising._core import IsingSimulation

    runs = [IsingSimulation(side, 1.0, 0.0, 0.0, 0.0, seed) for seed in range(lattices)]

    def advance(sweeps):
        for run in runs:
            run.sweep(sweeps, temperature=1 / _WARM)
        return np.mean([run.energy() for run in runs])

    return advance


def peapods_sweeps(side, lattices):
    from peapods import Ising

    # As temperatures rather than replicas, so that it computes no overlaps.
    model = Ising((side, side), temperatures=np.full(lattices, 1 / _WARM))
    # It measures only the last sweep.
    return lambda n: -abs(model.sample(n, warmup_ratio=1 - 1 / n)["energies"].mean())


def thrml_sweeps(side, lattices):
    import equinox
    from thrml import Block, SamplingSchedule, SpinNode, sample_states
    from thrml.models import IsingEBM, IsingSamplingProgram

    sites = np.arange(side * side).reshape(side, side)
    nodes = [SpinNode() for _ in range(sites.size)]
    ends = np.concatenate([[sites.ravel(), np.roll(sites, 1, i).ravel()] for i in range(2)], 1)
    edges = [(nodes[i], nodes[j]) for i, j in ends.T]
    weights = (jax.numpy.zeros(len(nodes)), jax.numpy.ones(len(edges)), jax.numpy.array(_WARM))
    colours = [sites[np.indices(sites.shape).sum(0) % 2 == colour] for colour in range(2)]
    blocks = [Block([nodes[i] for i in colour]) for colour in colours]
    program = IsingSamplingProgram(IsingEBM(nodes, edges, *weights), blocks, [])
    state = [np.ones((lattices, len(colour)), bool) for colour in colours]
    keys = iter(jax.random.split(jax.random.key(0), (1000, lattices)))

    @equinox.filter_jit
    def run(keys, state, sweeps):
        schedule = SamplingSchedule(sweeps, 1, 1)
        draws = jax.vmap(lambda k, x: sample_states(k, program, schedule, x, [], blocks))
        return [x[:, 0] for x in draws(keys, state)]

    def advance(sweeps):
        state[:] = run(next(keys), state, sweeps)
        spins = np.empty((lattices, sites.size))
        for colour, values in zip(colours, state, strict=True):
            spins[:, colour] = 2.0 * np.asarray(values) - 1
        return -(spins[:, ends[0]] * spins[:, ends[1]]).mean() * 2

    return advance


def peer_rate(build, side, lattices, block):
    advance = build(side, lattices)
    for _ in range(-(-_BURN_IN // block)):
        advance(block)
    seconds, energies = zip(*(timed(advance, block) for _ in range(_BLOCKS)), strict=True)
    rate = side**2 * lattices * block / np.median(seconds) / 1e9
    return if_right(rate, np.array([energies]), side, _WARM)


def sweeps(sizes=_SIZES):
    peers = {"mcising": mcising_sweeps, "peapods": peapods_sweeps, "thrml": thrml_sweeps}
    rows = []
    for side, lattices, draws, block in sizes:
        model, updates = mc.lattice.Ising((side, side), _WARM), side**2 * lattices * draws
        ours = [
            if_right(updates / seconds / 1e9, energies, side, _WARM)
            for kernel in (None, mc.lattice.MetropolisSweep())
            for seconds, energies in [jaxmc_run(model, kernel, lattices, draws)]
        ]
        theirs = [
            peer_rate(build, side, lattices, block)
            # thrml keeps a Python object for each spin, and takes minutes to set up a million.
            if importlib.util.find_spec(name) and (name, side) != ("thrml", 1024)
            else "not run"
            for name, build in peers.items()
        ]
        rows.append([f"{lattices} of {side}²", *ours, *theirs, _ratio(ours[0], theirs[:1])])
    header = ["Lattices", "jaxmc default", "`MetropolisSweep`", *peers, "Default / mcising"]
    table(f"Spin updates per ns at beta = {_WARM}", header, rows)


def mcising_clusters(side, algorithm, steps):
    from mcising._core import IsingSimulation

    run = IsingSimulation(side, 1.0, 0.0, 0.0, 0.0, 0, algorithm)
    run.sweep(3000, temperature=1 / _CRITICAL)
    options = {"temperature": 1 / _CRITICAL, "store_configs": False}
    # Its best rate for Wolff: measuring costs a good part of a cluster, so it skips some.
    interval = 8 if algorithm == "wolff" else 1
    seconds, found = timed(lambda: run.production_sweeps(steps, interval, **options))
    return seconds, found["energies"][None]


def peapods_clusters(side, mode, steps):
    from peapods import Ising

    model = Ising((side, side), temperatures=np.array([1 / _CRITICAL]))
    options = {"cluster_update_interval": 1, "cluster_mode": mode, "warmup_ratio": 0.0}
    model.sample(2000, **options)
    # It returns only means, so the series comes from single steps and the time from a long call.
    energies = [-abs(model.sample(1, **options)["energies"][0]) for _ in range(steps)]
    return timed(lambda: model.sample(steps // 10, **options))[0] * 10, np.array([energies], float)


def clusters(side=128, steps=10_000):
    model, cluster = mc.lattice.Ising((side, side), _CRITICAL), mc.lattice.SwendsenWang()
    runs = {
        "jaxmc `SwendsenWang`": lambda: jaxmc_run(model, cluster, 1, steps),
        "mcising Swendsen-Wang": lambda: mcising_clusters(side, "swendsen_wang", steps),
        "mcising Wolff": lambda: mcising_clusters(side, "wolff", steps),
        "peapods Swendsen-Wang and a sweep": lambda: peapods_clusters(side, "sw", steps),
        "peapods Wolff and a sweep": lambda: peapods_clusters(side, "wolff", steps),
    }
    rows = []
    for name, run in runs.items():
        if importlib.util.find_spec(name.split()[0]):
            seconds, energies = run()
            ess = mc.diagnostics.ess(energies, "mean")
            rate = if_right(ess / seconds, energies, side, _CRITICAL)
            rows.append([name, seconds / steps * 1e6, steps / (2 * ess), rate])
    rows = [[*row, _ratio(rows[0][3], row[3:])] for row in rows]
    header = ["Method", "µs a draw", "Autocorrelation time", "ESS per second", "jaxmc / this"]
    table(f"The energy of {side}² at the critical point", header, rows)


def models():
    generator, lattice = np.random.default_rng(0), mc.lattice
    signs, normals = generator.choice([-1, 1], (2, 256, 256)), generator.normal(size=(2, 256, 256))
    edges = generator.integers(2**16, size=(2**17, 2))
    graph = lattice.Graph(edges[edges[:, 0] != edges[:, 1]], 2**16)
    cases = {
        "256², field": (lattice.Ising((256, 256), 0.3, 0.1), None),
        "255², free edges": (lattice.Ising((255, 255), 0.3, periodic=False), None),
        "64³": (lattice.Ising((64, 64, 64), 0.2), None),
        "256², ±1 couplings": (lattice.Ising((256, 256), 0.3, couplings=signs), None),
        "256², real couplings": (lattice.Ising((256, 256), 0.3, couplings=normals), None),
        "255², periodic": (lattice.Ising((255, 255), 0.3), None),
        "Random graph, 65,536 sites of mean degree 4": (lattice.Ising(graph, 0.3), None),
        "Potts, 256², q = 3": (lattice.Potts((256, 256), 3, 0.8), None),
        "256², `RandomSite`": (lattice.Ising((256, 256), 0.3), lattice.RandomSite()),
    }
    rows = []
    for name, (model, kernel) in cases.items():
        draws = 2000 if kernel is None and lattice.packed.can_pack(model) else 100
        seconds = jaxmc_run(model, kernel, 4, draws, burn_in=10)[0]
        rows.append([name, 4 * model.size * draws / seconds / 1e9])
    table("Other models, 4 chains", ["Model", "Updates per ns"], rows)


def gpu():
    if jax.default_backend() != "gpu":
        print("\nThe gpu part needs a GPU, and JAX found none.")
        return
    rows = []
    for side, draws, thin in ((2048, 400, 250), (32768, 200, 15)):
        model = mc.lattice.Ising((side, side), _WARM)
        seconds, energies = jaxmc_run(model, None, 1, draws, thin, burn_in=2000)
        rate = side**2 * draws * thin / seconds / 1e9
        rows.append([f"{side}²", if_right(rate, energies, side, _WARM)])
    table(f"Spin updates per ns on {jax.devices()[0].device_kind}", ["Lattice", "jaxmc"], rows)


def _ratio(ours, theirs):
    is_known = all(isinstance(x, float) for x in (ours, *theirs))
    return ours / max(theirs) if is_known else ""


def main(names):
    parts = {part.__name__: part for part in (sweeps, clusters, models, gpu)}
    for name in names or parts:
        parts[name]()
