"""Runs on several devices and hosts give the draws of a run on one."""

import os
import pathlib
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmc as mc
from jaxmc.core.program import has_users_code
from jaxmc.core.ticking import Pace
from jaxmc.run import pacing, sharding
from tests.helpers import LIMIT, SKEWED_MEAN, assert_skewed, normal, quietly, skewed

slow = pytest.mark.slow
ROOT = pathlib.Path(__file__).parents[1]
needs_devices = pytest.mark.skipif(jax.device_count() < 4, reason="run below, on four devices")


def mesh():
    return jax.make_mesh((4,), ("chains",))


def assert_same_when_sharded(
    kernel, target=skewed, position=(0.0, 0.0), wrap=lambda f: f, **options
):
    def run(mesh):
        given = {"warmup": 24, "draws": 6, "thin": 2, "mesh": mesh} | options
        result = wrap(lambda key: quietly(key, target, np.array(position), kernel, **given))(0)
        return result.draws, result.info, result.kernel, result.estimates, result.num_gradients

    for ours, theirs in zip(*(jax.tree.leaves(run(m)) for m in (mesh(), None)), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-7)


@needs_devices
@pytest.mark.parametrize(
    ("kernel", "chains"),
    [
        (mc.MALA(), 10),
        pytest.param(mc.NUTS(), 4, marks=slow),
        pytest.param(mc.NUTS(), 3, marks=slow),
        pytest.param(mc.RandomWalk(), 64, marks=slow),
        pytest.param(mc.Gibbs({0: mc.Slice(), 1: mc.HMC()}), 8, marks=slow),
        pytest.param(mc.ParallelTempering(mc.MALA(), rungs=6), 1, marks=slow),
        pytest.param(mc.ParallelTempering(mc.NUTS(), rungs=5), 2, marks=slow),
        pytest.param(mc.ParallelTempering(mc.MALA(), rungs=5), 8, marks=slow),
        pytest.param(mc.Stretch(members=10), 2, marks=slow),
        pytest.param(mc.SAMC(mc.RandomWalk(), edges=[1.0, 3.0, 5.0], walkers=8), 1, marks=slow),
    ],
    ids=lambda x: type(x).__name__ if isinstance(x, mc.Kernel) else str(x),
)
def test_a_mesh_changes_no_draw(kernel, chains, x64):
    assert_same_when_sharded(kernel, chains=chains)


@needs_devices
@slow
@pytest.mark.parametrize("pace", [Pace.FREE, Pace.FLAT])
def test_free_ticks_on_a_mesh(pace, monkeypatch, x64):
    monkeypatch.setattr(pacing, "paced", lambda job, *_: job.replace(pace=pace, ticks=4))
    assert_same_when_sharded(mc.NUTS(), chains=7)


@needs_devices
@slow
def test_blocks_of_steps_on_a_mesh(monkeypatch, x64):
    monkeypatch.setattr(pacing, "paced", lambda job, *_: job.replace(unrolled=3, may_mark=False))
    assert_same_when_sharded(mc.MALA(), chains=7)


@needs_devices
@slow
def test_a_checkpointed_run_on_a_mesh_is_extended_exactly(tmp_path):
    def run(draws, **options):
        return quietly(0, skewed, np.zeros(2), chains=7, draws=draws, mesh=mesh(), **options)

    run(20, checkpoint=tmp_path)
    np.testing.assert_array_equal(run(50, checkpoint=tmp_path).draws, run(50).draws)
    np.testing.assert_array_equal(mc.load(tmp_path).draws, run(50).draws)


@needs_devices
@slow
@pytest.mark.parametrize("wrap", [jax.jit, lambda f: lambda _: jax.vmap(f)(jnp.arange(3))])
def test_a_traced_run_on_a_mesh(wrap, x64):
    assert_same_when_sharded(mc.NUTS(), wrap=wrap)


@needs_devices
@slow
def test_a_lattice_on_a_mesh():
    assert_same_when_sharded(None, mc.lattice.Ising((8, 8), 0.3), np.ones((8, 8), np.int8))


@needs_devices
@slow
def test_a_sharded_run_is_right():
    assert_skewed(quietly(0, skewed, np.zeros(2), chains=8, mesh=mesh()))


@needs_devices
@slow
def test_each_device_moves_only_its_own_rungs(monkeypatch):
    from jaxmc.kernels.tempering import parallel

    sizes, right = set(), parallel.map_members

    def spy(function, *stacked, size):
        sizes.add(len(jax.tree.leaves(stacked)[0]))
        return right(function, *stacked, size=size)

    monkeypatch.setattr(parallel, "map_members", spy)
    kernel = mc.ParallelTempering(mc.RandomWalk(1.0), betas=np.linspace(0.2, 1, 12))
    quietly(0, skewed, np.zeros(2), kernel, chains=1, warmup=0, draws=2, mesh=mesh())
    assert min(sizes) == 3


@needs_devices
def test_a_mesh_does_not_make_every_call_trace_the_loop():
    assert not has_users_code(sharding.Job(None, None, None, 1, mesh=mesh()))


@needs_devices
def test_by_default_only_a_costly_density_is_spread():
    def devices(rows, chains):
        target = mc.Target(lambda x: normal(jnp.tanh(np.ones((rows, 3), "f") @ x)))
        states = jax.eval_shape(jax.vmap(target.evaluate), jnp.zeros((chains, 3)))
        found = sharding.default_mesh(sharding.Job(None, target, None, 1), states)
        return 1 if found is None else found.size

    assert [devices(10, 4), devices(10**7, 1), devices(10**7, 2), devices(10**7, 4)] == [1, 1, 2, 4]


@pytest.mark.parametrize("marks", ["not slow", pytest.param("slow", marks=slow)])
def test_with_four_cpu_devices(marks):
    if jax.device_count() >= 4:
        pytest.skip("the tests above have run")
    command = [sys.executable, "-m", "pytest", "-qx", __file__, "-m", marks, "-k", "not hosts"]
    four = {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    run = subprocess.run(command, env=os.environ | four, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0 and " passed" in run.stdout, run.stdout


def test_a_mesh_of_the_wrong_type_is_named():
    with pytest.raises(ValueError, match="mesh must be"):
        mc.sample(0, normal, 0.0, mc.RandomWalk(1.0), warmup=0, mesh=jax.devices())


HOST = """
import sys
import jax, numpy as np
address, process, output = sys.argv[1], int(sys.argv[2]), sys.argv[3]
jax.distributed.initialize(address, 2, process, coordinator_bind_address=address)
import jaxmc as mc
from tests.helpers import quietly, skewed
mesh = jax.make_mesh((jax.device_count(),), ("chains",))
np.save(output, quietly(0, skewed, np.zeros(2), chains=8, warmup=24, draws=6, mesh=mesh).draws)
long = mc.sample(1, skewed, np.zeros(2), mc.MALA(), chains=8, warmup=200, draws=20_000, mesh=mesh)
np.save(output + "_mean", [long.mean(), long.mcse()])
try:
    mc.sample(process, skewed, np.zeros(2), mc.MALA(), chains=8, mesh=mesh)
except mc.SamplingError as error:
    print(error)
"""


@slow
def test_two_hosts_on_loopback(tmp_path, x64):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    settings = {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu", "JAX_ENABLE_X64": "1"}
    hosts = [
        subprocess.Popen(
            [sys.executable, "-c", HOST, address, str(i), tmp_path / str(i)],
            env=os.environ | settings,
            cwd=ROOT,
            stdout=subprocess.PIPE,
            text=True,
        )
        for i in range(2)
    ]
    try:
        assert all("differ in their key" in host.communicate(timeout=300)[0] for host in hosts)
    finally:
        for host in hosts:
            host.kill()
    expected = quietly(0, skewed, np.zeros(2), chains=8, warmup=24, draws=6).draws
    for i in range(2):
        np.testing.assert_allclose(np.load(tmp_path / f"{i}.npy"), expected, rtol=1e-5, atol=1e-7)
        mean, error = np.load(tmp_path / f"{i}_mean.npy")
        assert np.all(abs(mean - SKEWED_MEAN) < LIMIT * error)
