"""The loop as the drivers call it: on the job's back end and devices, and at its pace."""

from typing import Any

import jax

from jaxmc.core.arrays import Array
from jaxmc.core.errors import SamplingError
from jaxmc.core.program import compiled
from jaxmc.core.target import Point
from jaxmc.core.ticking import Pace
from jaxmc.core.tuner import Tuner, Window
from jaxmc.run import pacing, sharding, xla_cpu
from jaxmc.run.advance import Chunk
from jaxmc.run.backend import Backend, choose_backend, loop_of
from jaxmc.run.batch import Job
from jaxmc.run.free import advance_freely
from jaxmc.run.request import Request
from jaxmc.run.unrolled import advance_unrolled


def placed(job: Job, request: Request, tuner: Tuner, states: Point, traced: bool) -> Job:
    """The job with its back end, its devices and its pace."""
    steps = (request.warmup or 0) + request.draws * request.thin
    if request.mesh is not None and request.backend == "fused":
        raise ValueError("backend='fused' runs on one device, and takes no mesh.")
    if request.mesh is None:
        job = job.replace(backend=choose_backend(request.backend, job, tuner, states, steps))
    else:
        job = job.replace(backend=Backend("xla", "A run with a mesh takes XLA."))
    if job.backend.name != "xla":
        return job.replace(may_mark=False)
    mesh = None if request.mesh is None else sharding.mesh_for(request.mesh, states)
    if mesh is None and not traced and jax.local_device_count() > 1:
        mesh = sharding.default_mesh(job, states)
    if mesh is not None and mesh.is_multi_process and traced:
        raise SamplingError("A run on several hosts cannot be under jit, vmap or grad.")
    job = job if mesh is None else job.replace(mesh=mesh, may_mark=False)
    return pacing.paced(job.replace(may_be_mapped=traced), tuner, states)


def run_loop(
    job: Job, tuner: Tuner, states: Point, window: Window, start: Array, stop: Array
) -> Chunk:
    """Take all chains through the steps from `start` to `stop` of a window."""
    if job.may_be_mapped:
        return pacing.unhindered(_on_devices, job, tuner, states, window, start, stop)
    return _on_devices(job, tuner, states, window, start, stop)


def compiled_loop(job: Job, *like: Any) -> Any:
    """`run_loop` under `jit`, for arguments like these. The host can read all that it returns."""
    loop = compiled(run_loop, job, *like, options=xla_cpu.loop_options)
    return loop if job.mesh is None else sharding.HostView(loop, job)


def _on_devices(job: Job, *args: Any) -> Chunk:
    together = advance_unrolled if job.unrolled > 1 else loop_of(job)
    loop = together if job.pace is Pace.TOGETHER else advance_freely
    return loop(job, *args) if job.mesh is None else sharding.sharded(loop, job, *args)
