"""Time and memory of each family at ten times the usual chains, draws and dimension.

Work is the dimension times the evaluations: the gradients, or one for each step of each member if
that is more. Time is the processor's, for a whole call that compiles nothing. Memory is the peak
of a process of its own, compilation included.
"""

import json
import os
import resource
import subprocess
import sys
import time
import warnings

import jax.numpy as jnp
import numpy as np

import jaxmc as mc
from benchmarks.report import table

USUAL, WARMUP = {"chains": 4, "draws": 1000, "dimension": 10}, 300


def skewed(x):
    return jnp.sum(3 * x - jnp.exp(x))


def real(kernel):
    return lambda size: (skewed, np.ones(size), kernel())


def halves(size):
    blocks = {"a": mc.MALA(), "b": mc.RandomWalk()}
    start = dict.fromkeys(blocks, np.ones(size // 2))
    return lambda p: skewed(p["a"]) + skewed(p["b"]), start, mc.Gibbs(blocks)


def spins(size):
    shape = (8 * size // 10, 128)
    return mc.lattice.Ising(shape, 0.3), np.ones(shape), None


FAMILIES = {
    "NUTS": real(mc.NUTS),
    "RandomWalk": real(mc.RandomWalk),
    "Slice": real(lambda: mc.Slice(along="directions")),
    "Gibbs": halves,
    "ParallelTempering": real(lambda: mc.ParallelTempering(mc.MALA(), hottest=0.3, rungs=6)),
    "Stretch": real(mc.Stretch),
    "DynamicWeighting": real(mc.DynamicWeighting),
    "SAMC": real(lambda: mc.SAMC(edges=np.linspace(0, 3, 7), by=lambda x: x[0], walkers=4)),
    "Ising": spins,
}


def measure(name, chains, draws, dimension):
    """Print the seconds, the peak MiB and the work of one run."""
    warnings.simplefilter("ignore", mc.SamplingWarning)
    call = FAMILIES[name](dimension)
    for count in (8, draws):
        began = time.process_time()
        result = mc.sample(0, *call, chains=chains, warmup=WARMUP, draws=count)
    seconds = time.process_time() - began
    steps = chains * getattr(result.state, "size", 1) * (WARMUP + draws)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak /= 2**20 if sys.platform == "darwin" else 2**10
    print(json.dumps([seconds, peak, dimension * max(int(result.num_gradients), steps)]))


def in_own_process(name, sizes):
    code = f"from benchmarks.scaling import measure; measure({name!r}, **{sizes})"
    # After a product, OpenBLAS's idle threads spin, which would count as the processor's time.
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment)
    return np.array(json.loads(printed))


def main(names):
    rows = []
    for name in names or FAMILIES:
        usual = in_own_process(name, USUAL)
        ratios = (in_own_process(name, USUAL | {k: 10 * n}) / usual for k, n in USUAL.items())
        cells = [f"{seconds:.1f}, {peak:.1f} ({work:.0f})" for seconds, peak, work in ratios]
        rows.append([name, usual[0], usual[1], *cells])
    header = ["Family", "Seconds", "MiB", *(f"10x {name}" for name in USUAL)]
    table("Growth of time, memory (work)", header, rows)
