"""Running the fused back end's programs without a GPU, and models to run."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats
from scipy import special

import jaxmc as mc
from benchmarks import models
from jaxmc.core.arrays import full_precision
from jaxmc.core.tuner import Stage, Tuner, Window
from jaxmc.run import xla_cpu
from jaxmc.run.batch import Job
from jaxmc.run.fused import graph, interpret, loops
from jaxmc.run.fused.emit import Emitter
from jaxmc.run.fused.entries import given, stored_dtype
from jaxmc.run.fused.launch import launch
from jaxmc.run.fused.program import Program
from tests.cases import CASES, ON_SKEWED
from tests.helpers import quietly


def _shift_logically(x, by):
    return (x.astype(np.uint32) >> by.astype(np.uint32)).astype(x.dtype)


def _divide(x, y):
    return x / y if x.dtype.kind == "f" else (x - np.fmod(x, y)) // y


NUMPY = {
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "rem": np.fmod,
    "neg": np.negative,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "max": np.maximum,
    "min": np.minimum,
    "shift_left": np.left_shift,
    "shift_right_logical": _shift_logically,
    "shift_right_arithmetic": lambda x, by: x.astype(np.int32) >> by.astype(np.int32),
    "select": np.where,
    "convert": lambda x: x,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": special.erf,
    "atan2": np.arctan2,
    "clz": lambda x: 32 - np.frexp(x.astype(np.uint32).astype(float))[1],
}
# What memory holds before it is written.
RUBBISH = {"f": np.nan, "i": -99_999_999, "u": 99_999_999}


class StrictMachine:
    """All threads at once in NumPy, which compiles nothing.

    It fails on what a GPU leaves undefined: a place out of bounds, a shift by 32, a division of
    integers by zero, or a float that its integer type cannot hold.
    """

    def __init__(self, program, arrays, groups):
        self.threads = np.arange(groups * program.chains, dtype=np.int32)
        self.group, self.chain = np.divmod(self.threads, np.int32(program.chains))
        self.active = np.ones(len(self.threads), bool)
        self.memory = dict(zip(program.inputs, map(np.asarray, arrays), strict=True))
        for buffer in (*program.outputs, *program.scratch):
            rows, dtype = groups if buffer.kind == "output" else len(self.threads), buffer.dtype
            dtype = stored_dtype(dtype)
            self.memory[buffer] = np.full((rows, buffer.size), RUBBISH[dtype.kind], dtype)

    def _require(self, condition, what):
        assert np.all(condition | ~self.active), what

    def apply(self, op, dtype, *args):
        assert len({x.dtype for x in args[op == "select" :]}) == 1
        if op.startswith("shift"):
            self._require((args[1] >= 0) & (args[1] < 32), "a shift is too long")
        elif op in ("div", "rem") and dtype.kind != "f":
            self._require(args[1] != 0, "an integer is divided by zero")
        elif op == "convert" and args[0].dtype.kind == "f":
            self._require(np.trunc(args[0]) == args[0].astype(dtype), "a float is out of range")
        elif op == "bitcast":
            return args[0].view(dtype)
        return (NUMPY.get(op) or getattr(np, op))(*args).astype(dtype, copy=False)

    def _index(self, buffer, place):
        self._require((place >= 0) & (place < buffer.size), "a place is out of bounds")
        rows = self.threads if buffer.kind == "scratch" else self.group % len(self.memory[buffer])
        return rows, np.where(self.active, place, 0)

    def load(self, buffer, place):
        return self.memory[buffer][self._index(buffer, place)]

    def store(self, when, writes):
        chosen = self.active & when
        for buffer, place, value in writes:
            assert value.dtype == self.memory[buffer].dtype
            rows, places = self._index(buffer, place)
            values = np.broadcast_to(value, chosen.shape)
            self.memory[buffer][rows[chosen], places[chosen]] = values[chosen]

    def loop(self, turn, carry, length):
        outer = self.active
        while (active := outer & carry[0]).any():
            self.active = active
            carry = [np.where(active, *pair) for pair in zip(turn(carry), carry, strict=True)]
        self.active = outer
        return carry


def run_strictly(*arrays, program, groups):
    machine = StrictMachine(program, arrays, groups)
    with np.errstate(all="ignore"):
        Emitter(machine).run(program.stores)
    return [machine.memory[buffer] for buffer in program.outputs]


class StrictThreads:
    """Stands in for the primitive that launches a program."""

    @staticmethod
    def bind(*arrays, program, groups):
        shapes = [
            jax.ShapeDtypeStruct((groups, x.size), stored_dtype(x.dtype)) for x in program.outputs
        ]
        run = functools.partial(run_strictly, program=program, groups=groups)
        return jax.pure_callback(run, shapes, *arrays)


def mapped_program(function, mapped, shared):
    """The program whose thread `i` works out `function(*(x[i] for x in mapped), *shared)`."""
    count, stores, buffers, shapes = len(mapped[0]), [], [], []
    with graph.building(32):
        chain = graph.node("chain", (), graph.INT)
        inputs = [loops.row_of(given(x), chain) for x in mapped] + [given(x) for x in shared]
        for x in jax.tree.leaves(interpret.run(function, *inputs)):
            shapes.append((count, *x.shape))
            buffers.append(graph.Buffer("output", count * x.size, x.dtype))
            stores += loops.stores_of(buffers[-1], shapes[-1], loops.row_patch(chain, x))
        return Program(stores, buffers, count), shapes


def on_threads(function, *mapped, shared=(), strictly=True):
    """The leaves of `jax.vmap(function)`, from threads: in NumPy, or on the default device."""
    if strictly:
        program, shapes = mapped_program(function, mapped, shared)
        arrays = [np.asarray(x.array, stored_dtype(x.dtype)).reshape(1, -1) for x in program.inputs]
        return _shaped(run_strictly(*arrays, program=program, groups=1), program, shapes)
    return jax.jit(functools.partial(launched, function))(mapped, shared)


def launched(function, mapped, shared):
    program, shapes = mapped_program(function, mapped, shared)
    return _shaped(launch(program), program, shapes)


def _shaped(flat, program, shapes):
    outputs = zip(flat, program.outputs, shapes, strict=True)
    return [x.astype(buffer.dtype).reshape(shape) for x, buffer, shape in outputs]


def chunk_arguments(kernel, target, starts, steps=4, thin=2, record=None):
    """The arguments of `advance` for some steps of sampling."""
    target = target if isinstance(target, mc.Target) else mc.Target(target)
    states = jax.jit(jax.vmap(lambda x: kernel.init(target, x)))(starts)
    job = Job(np.array([1, 2], np.uint32), target, record, -(-steps // thin))
    window = Window(*np.int32([3, 3 + steps, thin, Stage.SAMPLE]))
    return job, Tuner(kernel), states, window, window.start, window.stop


def cheaply(function, *args):
    """`function(*args)` from XLA, compiled with the least effort."""
    options = {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False}
    options = options if xla_cpu.needs_marking() else {}
    with full_precision():
        return jax.device_get(jax.jit(function, compiler_options=options or None)(*args))


def assert_same_chunk(found, expected, share=1.0):
    """At least this share of each array's entries agree, up to rounding."""
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    pairs = zip(jax.tree.leaves_with_path(expected), jax.tree.leaves(found), strict=True)
    for (path, want), got in pairs:
        assert (got.shape, got.dtype) == (want.shape, want.dtype), path
        agree = np.isclose(np.float64(got), np.float64(want), 2e-3, 2e-3, equal_nan=True)
        assert agree.sum() >= share * agree.size, (jax.tree_util.keystr(path), got, want)


EFFECTS = np.float32([28, 8, -3, 7, -1, 1, 18, 12]), np.float32([15, 10, 16, 11, 9, 11, 10, 18])
POSITIVE_TAU = {"tau": mc.constraints.positive}


def schools(p, y, sigma):
    prior = stats.norm.logpdf(p["mu"], 0, 5) + stats.cauchy.logpdf(p["tau"], 0, 5)
    effects = p["mu"] + p["tau"] * p["z"]
    return prior + stats.norm.logpdf(p["z"]).sum() + stats.norm.logpdf(y, effects, sigma).sum()


def schools_starts(chains):
    z = np.random.default_rng(0).normal(size=(chains, 10)).astype("f")
    return {"mu": z[:, 0], "tau": np.exp(z[:, 1]), "z": z[:, 2:]}


SCHOOLS = mc.Target(schools, EFFECTS, POSITIVE_TAU)
# The rows of `tests/cases.py` that threads must be able to run. They may refuse the others.
REQUIRED = [
    *ON_SKEWED,
    "ParallelTempering",
    "SimulatedTempering",
    "Gibbs on discrete and real blocks",
]


def case_arguments(name, chains, **options):
    kernel, target, draws = CASES[name]
    starts = jax.tree.map(lambda x: jnp.asarray(x[:chains]), draws)
    return chunk_arguments(kernel, target, starts, **options)


def assert_reference_posterior(name):
    model = models.posterior(name)
    if model is None:
        pytest.skip(models.NO_DATA)
    options = {"args": (model.data,), "constraints": model.constraints, "backend": "fused"}
    draws = quietly(0, model.logdensity, model.start, mc.NUTS(), **options).draws
    mean_error, sd_error, rhat = models.errors(model, draws)
    assert mean_error < 4 and sd_error < 0.1 and rhat < 1.01
