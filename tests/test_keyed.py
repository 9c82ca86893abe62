"""The faster generator gives exactly the numbers of `jax.random`."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxmc.core.keyed import with_flat_bits
from jaxmc.core.program import equations


def draws(key):
    first, second = jax.random.split(key)
    grid = jax.random.split(second, (2, 3))
    return jax.random.bits(first, (5, 3)), jax.random.key_data(grid)


def unusual_draws(key):
    narrow, empty = jax.random.bits(key, (3,), jnp.uint8), jax.random.normal(key, (0, 2))
    return draws(key), narrow, empty, jax.random.uniform(key), jax.random.randint(key, (), 0, 9)


def assert_same(function, keys):
    ours = jax.jit(jax.vmap(jax.vmap(lambda key: with_flat_bits(lambda: function(key)))))
    theirs = jax.jit(jax.vmap(jax.vmap(function)))
    jax.tree.map(np.testing.assert_array_equal, ours(keys), theirs(keys))


def test_the_numbers_are_those_of_jax():
    assert_same(draws, jax.random.split(jax.random.key(3), (2, 3)))


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="elsewhere JAX's generator is kept")
def test_no_draw_is_left_to_jax():
    program = jax.make_jaxpr(lambda key: with_flat_bits(lambda: draws(key)))(jax.random.key(0))
    names = {equation.primitive.name for equation in equations(program.jaxpr)}
    assert not names & {"random_bits", "random_split"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "impl"),
    [
        (jax.enable_x64, "threefry2x32"),
        (lambda: jax.threefry_partitionable(False), "threefry2x32"),
        (contextlib.nullcontext, "rbg"),
    ],
)
def test_other_settings_keep_their_numbers(setting, impl):
    with setting():
        assert_same(unusual_draws, jax.random.split(jax.random.key(3, impl=impl), (2, 3)))
