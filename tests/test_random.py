import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.random import threefry_2x32
from scipy import stats

from jaxmc.core.random import NoiseShape, _normal_pair, draw_noise, threefry, unit_interval
from tests.helpers import LIMIT

SEED = jnp.array([123, 456789], jnp.uint32)


def grid(steps, chains, shape, axis=2):
    step, chain = np.arange(steps, dtype="uint32")[:, None], np.arange(chains, dtype="uint32")
    return jax.jit(lambda: draw_noise(SEED, step, chain, shape, axis))()


def test_threefry_is_jaxs():
    counters = jnp.arange(20, dtype=jnp.uint32) * 123_456_789
    ours = jnp.concatenate(threefry(SEED, counters[:10], counters[10:]))
    np.testing.assert_array_equal(ours, threefry_2x32(SEED, counters))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float64])
def test_noise_has_the_right_law_and_no_correlation(dtype, x64):
    noise = grid(4000, 16, NoiseShape(3, 2, 2, dtype))
    assert noise.normal.dtype == noise.uniform.dtype == dtype
    columns = [stats.norm.cdf(noise.normal), noise.uniform, np.asarray(noise.words) / 2**32]
    uniforms = np.concatenate(columns, -1)
    assert stats.kstest(uniforms.ravel(), "uniform").pvalue > 1e-4
    neighbours = np.concatenate(
        [uniforms[1:, 1:], uniforms[:-1, 1:], uniforms[1:, :-1]], -1
    ).reshape(-1, 21)
    assert np.abs(np.corrcoef(neighbours.T) - np.eye(21)).max() < LIMIT / len(neighbours) ** 0.5


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float64])
def test_uniforms_exclude_both_ends_symmetrically(dtype, x64):
    words = jnp.array([0, 2**32 - 1], jnp.uint32)
    low, high = unit_interval(words, words, dtype)
    assert 0 < low == 1 - high < 1e-7


def test_float32_normals_are_box_muller_to_rounding():
    first, second = np.random.default_rng(0).integers(2**32, size=(2, 10_000), dtype="uint32")
    radius, turn = (((word >> 9) + 0.5) / 2**23 for word in (first, second))
    exact = np.sqrt(-2 * np.log(radius)) * np.array(
        [np.sin(turn * np.pi / 2), np.cos(turn * np.pi / 2)]
    )
    pairs = np.asarray(_normal_pair(jnp.asarray(first), jnp.asarray(second)))
    np.testing.assert_allclose(np.abs([pairs.real, pairs.imag]), exact, rtol=2e-6)


def test_noise_depends_on_step_and_chain_alone():
    shape = NoiseShape(3, 1)
    small, large = grid(2, 3, shape).normal, grid(5, 8, shape, axis=1).normal
    np.testing.assert_array_equal(small, np.moveaxis(large, 1, 2)[:2, :3])
