"""Compiled code is reused exactly when the program is the same."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmc as mc
from tests.helpers import assert_mean, normal, quietly

DATA = np.zeros(3)


def test_new_data_compile_nothing_and_old_data_are_freed(compilations):
    def fit(seed):
        y = jnp.asarray(np.full(5, seed, "f"))
        through_args = quietly(seed, lambda x, y: normal(x - y), 0.0, args=(y,), draws=100 + seed)
        closed_over = quietly(seed, lambda x: normal(x - y), 0.0, draws=100 + seed)
        assert_mean(through_args, seed)
        assert_mean(closed_over, seed)
        return weakref.ref(y)

    data = [fit(0)]
    compilations.clear()
    data += [fit(seed) for seed in range(1, 20)]
    gc.collect()
    assert not compilations
    assert not any(reference() is not None for reference in data)


def test_a_new_proposal_function_with_the_same_program_compiles_nothing(compilations):
    def run(width):
        kernel = mc.MetropolisHastings(lambda key, x: x + width * jax.random.normal(key, (2,)))
        return quietly(0, normal, np.zeros(2), kernel).info.accepted.mean()

    narrow = run(np.full(2, 0.1))
    compilations.clear()
    assert run(np.full(2, 10.0)) < 0.1 < 0.9 < narrow
    assert not compilations


@jax.custom_vjp
def with_own_rule(x):
    return normal(x - DATA)


with_own_rule.defvjp(lambda x: (normal(x - DATA), DATA - x), lambda slope, g: (g * slope,))

READERS = {
    "array": lambda x: normal(x - DATA),
    "scalar": lambda x: normal(x - float(DATA[0])),
    "inner jit": lambda x: jax.jit(lambda x: normal(x - DATA))(x),
    "scan": lambda x: jax.lax.scan(lambda c, _: (c + normal(x - DATA), None), 0.0, length=1)[0],
    "custom rule": with_own_rule,
}


@pytest.mark.parametrize("reader", READERS)
def test_a_rebound_global_is_read_again(reader, monkeypatch):
    for centre in (1.0, -1.0):
        monkeypatch.setitem(globals(), "DATA", np.full(3, centre))
        assert_mean(quietly(0, READERS[reader], np.zeros(3), mc.MALA(), warmup=0), centre)


def test_an_array_changed_in_place_is_read_again():
    data = np.zeros(3, "f")
    for centre in (1.0, -1.0):
        data[:] = centre
        assert_mean(
            quietly(0, lambda x: normal(x - data), np.zeros(3), mc.MALA(), warmup=0), centre
        )


class Teleport(mc.Kernel):
    def step(self, key, target, state):
        return target.evaluate(jnp.asarray(DATA)), mc.Info()


def test_a_users_kernel_and_record_read_rebound_globals_too(monkeypatch):
    for centre in (1.0, -1.0):
        monkeypatch.setitem(globals(), "DATA", np.full(3, centre))
        result = quietly(0, normal, np.zeros(3), Teleport(), draws=2, record=lambda x: x + DATA)
        np.testing.assert_array_equal(result.draws, 2 * centre)


@pytest.mark.slow
def test_vmap_without_jit_compiles_once_too(compilations):
    def fit(y):
        return mc.sample(0, lambda x, y: normal(x - y), 0.0, mc.MALA(), args=(y,))

    jax.vmap(fit)(np.zeros(2))
    compilations.clear()
    result = jax.vmap(fit)(np.array([3.0, -3.0]))
    assert not compilations
    assert_mean(result, [3, -3])
