"""Whether a call is the one that a checkpoint was made by."""

import contextlib
import hashlib
import importlib.metadata
import json
import warnings
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal

from jaxmc.core.arrays import Array, PyTree, is_traced, take
from jaxmc.core.errors import SamplingError
from jaxmc.core.kernel import Kernel
from jaxmc.core.layered import plain
from jaxmc.core.program import Program, equations, has_users_code, trace
from jaxmc.core.target import Target
from jaxmc.run.checkpoint.trees import as_numpy, outlined
from jaxmc.run.request import Request

_DIFFERENCES = {
    "seed": "another key",
    "chains": "another number of chains",
    "warmup": "another warmup",
    "thin": "another thin",
    "stream": "another value of stream",
    "start": "another start, or other shapes or dtypes",
    "data": "other data in args",
    "constraints": "other constraints",
    "target": "another target",
    "kernel": "another kernel, or other settings of it",
    "record": "another record",
    "functions": "another density, record or function in the kernel, or other data that they read",
}


def identify(
    seed: Array, kernel: Kernel, target: Target, positions: PyTree, exact: bool, request: Request
) -> dict[str, Any]:
    """All that decides a call's draws. Only "functions" depends on the releases in use."""
    one = take(positions, 0)
    record = request.record and trace(request.record, plain(one))
    starts = positions if exact else one
    programs = _programs(kernel, target, one) + [record] * bool(record)
    if is_traced(seed, kernel, target, positions, programs):
        raise SamplingError(
            "checkpoint= does not work under jit, vmap or grad, where a run is one compiled "
            "program that cannot stop to write files. Call sample outside them, since it compiles "
            "its own loop, or store the finished result with Result.save."
        )
    return {
        "releases": {"jax": jax.__version__, "jaxmc": _own_release()},
        "seed": _digest(seed),
        "chains": len(jax.tree.leaves(positions)[0]),
        "warmup": request.warmup,
        "thin": request.thin,
        "stream": bool(request.stream),
        "start": _digest((starts, exact)),
        "data": _digest(target.args),
        "constraints": _digest(target.constraints),
        "target": _digest(target.replace(args=(), constraints=None)),
        "kernel": _digest((kernel, request.is_default)),
        "record": record is not None,
        "functions": _digest_of_code(programs),
    }


def require_same(stored: dict[str, Any], call: dict[str, Any], directory: Any) -> None:
    """Raise, naming the difference, unless these are the same call."""
    is_comparable = stored["releases"] == call["releases"]
    for name, what in _DIFFERENCES.items():
        if stored[name] != call[name] and (is_comparable or name != "functions"):
            raise different(directory, what)
    if not is_comparable:
        releases = ", ".join(f"{name} {number}" for name, number in stored["releases"].items())
        warnings.warn(
            f"The run in {directory} was made with {releases}. It goes on, but its draws may not "
            "be those of an unbroken run, and of your functions only the density's value at the "
            "start can be compared.",
            stacklevel=6,
        )


def different(directory: Any, what: str) -> SamplingError:
    """The error for a checkpoint of another call."""
    return SamplingError(
        f"The checkpoint in {directory} was made with {what}. No file was changed. Repeat that "
        "call to resume it, or use another directory for a new run."
    )


def _own_release() -> str:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version("jaxmc")
    return "unknown"


def _digest(tree: PyTree) -> str:
    outline, arrays = outlined(tree)
    digest = hashlib.sha256(json.dumps(outline, sort_keys=True).encode())
    for x in arrays.values():
        _add(digest, x)
    return digest.hexdigest()[:32]


def _add(digest: Any, value: Any) -> None:
    x = as_numpy(value)
    digest.update(f"{x.dtype.name}{x.shape}".encode())
    digest.update(x.ravel().view(np.uint8))


def _programs(kernel: Kernel, target: Target, position: PyTree) -> list[Program]:
    """The user's functions. Those that are not traced yet are seen through one whole step."""

    def step(position: PyTree) -> PyTree:
        return kernel.step(jax.random.key(0), target, kernel.init(target, position))

    if has_users_code((kernel, target)):
        return [trace(step, position)]
    nodes = jax.tree.leaves((kernel, target), is_leaf=lambda x: isinstance(x, Program))
    return [node for node in nodes if isinstance(node, Program)]


def _digest_of_code(programs: list[Any]) -> str:
    """Of the operations, their wiring and their numbers; not of names or of places in files."""
    digest, numbers = hashlib.sha256(), dict[Any, int]()
    for program in programs:
        jaxpr = program.code.jaxpr
        values = [*program.constants, *program.code.consts]
        atoms = [*jaxpr.invars]
        for equation in equations(jaxpr):
            digest.update(equation.primitive.name.encode())
            atoms += [*equation.invars, *equation.outvars]
            for setting in jax.tree.leaves(dict(equation.params)):
                if isinstance(setting, ClosedJaxpr):
                    values += setting.consts
                elif isinstance(setting, int | float | np.ndarray | np.generic):
                    values.append(setting)
        atoms += jaxpr.outvars
        values += [atom.val for atom in atoms if isinstance(atom, Literal)]
        wiring = [
            -1 if isinstance(x, Literal) else numbers.setdefault(x, len(numbers)) for x in atoms
        ]
        for value in (*values, wiring):
            _add(digest, value)
    return digest.hexdigest()[:32]
