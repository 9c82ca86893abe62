"""Kernels against exact answers, and the bare `init` and `step` interface."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmc as mc
from jaxmc.core.random import noise_from_key, threefry
from jaxmc.kernels.gradient.hamiltonian import Dynamics
from tests.helpers import (
    LIMIT,
    ORACLES,
    assert_independent_mean,
    assert_mean,
    normal,
    run_bare,
    skewed,
)

REAL_KERNELS = [mc.RandomWalk(), mc.MALA(), mc.HMC(), mc.NUTS()]


def name(kernel):
    return type(kernel).__name__


def transition_rows(kernel, probabilities, expected):
    states = len(probabilities)
    starts = np.repeat(np.arange(states), 40_000)
    ends = run_bare(kernel, lambda i: jnp.log(jnp.array(probabilities))[i], starts, 1)[0].position
    assert ends.dtype == jnp.int32
    for row, reached in zip(expected, np.reshape(ends, (states, -1)), strict=True):
        assert_independent_mean(np.eye(states)[reached], row)


@pytest.mark.parametrize(
    ("rule", "matrix"),
    [
        (mc.Metropolis(), "P_mh"),
        (mc.Barker(), "P_barker"),
        (mc.Hastings(1.0), "P_mh"),
        (mc.Hastings(40.0), "P_barker"),
    ],
)
def test_three_state_chain(rule, matrix):
    oracle = ORACLES["three_state"]
    logs = jnp.log(jnp.array(oracle["proposal"]))
    kernel = mc.MetropolisHastings(
        lambda key, i: jax.random.categorical(key, logs[i]),
        lambda to, frm: logs[frm, to],
        rule=rule,
    )
    transition_rows(kernel, oracle["target"], oracle[matrix])


def test_independence_sampler_matrix():
    oracle = ORACLES["independence_sampler_4"]
    kernel = mc.Independence(lambda key: jax.random.randint(key, (), 0, 4), None)
    transition_rows(kernel, oracle["pi"], oracle["P"])


@pytest.mark.parametrize("rule", [mc.Metropolis(), mc.Barker(), mc.Hastings(1.7)])
def test_rules_balance_and_stay_probabilities(rule):
    log_ratio = jnp.linspace(-9, 9, 37)
    np.testing.assert_allclose(rule(log_ratio), jnp.exp(log_ratio) * rule(-log_ratio), rtol=1e-5)
    np.testing.assert_allclose(rule(jnp.array([-jnp.inf, jnp.inf])), [0, 1])


def test_mala_acceptance_on_a_normal():
    starts = np.random.default_rng(0).normal(size=200_000)
    info = run_bare(mc.MALA(1.0), normal, starts, 1)[1]
    assert_independent_mean(info.accepted, ORACLES["mala_normal"]["acceptance"])


def quadratic(x):
    return -((x - 2) ** 2)


def test_leapfrog_ends_at_the_exact_point_and_retraces(x64):
    view = mc.Target(quadratic).unconstrained(np.zeros(()), gradient=True)
    dynamics = Dynamics(view, mc.DiagonalMetric(jnp.ones(1)))

    def integrate(phase):
        return jax.lax.fori_loop(0, 25, lambda _, p: dynamics.leapfrog(p, 0.25)[0], phase)

    end = integrate(dynamics.launch(view.evaluate(jnp.zeros(1)), jnp.ones(1)))
    oracle = ORACLES["hmc_quadratic"]
    np.testing.assert_allclose(np.ravel(end[:2]), [oracle["end_x"], oracle["end_p"]], rtol=1e-10)
    back = integrate(end._replace(momentum=-end.momentum))
    np.testing.assert_allclose(np.ravel(back[:2]), [0, -1], atol=1e-12)


def test_hmc_on_a_quadratic():
    starts = np.random.default_rng(0).normal(2, 0.5**0.5, size=100_000)
    info = run_bare(mc.HMC(0.25, 25, jitter=0), quadratic, starts, 1)[1]
    assert_independent_mean(info.accepted, ORACLES["hmc_quadratic"]["acceptance"])
    ends = run_bare(mc.HMC(0.9, 3, jitter=0), quadratic, starts, 100)[0].position
    assert_independent_mean((ends - 2) ** 2, 0.5)


def test_jitter_breaks_a_resonance():
    starts = np.full(20_000, 3.0)
    locked = run_bare(mc.HMC(1.0, 2, jitter=0), quadratic, starts, 100)[0].position
    np.testing.assert_allclose(np.abs(locked - 2), 1, atol=1e-3)
    assert_independent_mean(
        (run_bare(mc.HMC(1.0, 2), quadratic, starts, 100)[0].position - 2) ** 2, 0.5
    )


@pytest.mark.parametrize("kernel", REAL_KERNELS, ids=name)
def test_a_wall_rejects(kernel):
    starts = np.random.default_rng(0).exponential(0.5, size=30_000)
    kernel = kernel.replace(step_size=0.05 if isinstance(kernel, mc.HMC) else 0.3)
    ends = run_bare(kernel, lambda x: jnp.where(x > 0, -2 * x, -jnp.inf), starts, 20)[0].position
    assert ends.min() > 0 and (ends != starts.astype("f")).mean() > 0.5
    assert_independent_mean(np.column_stack([ends, (ends - 0.5) ** 2]), [0.5, 0.25])


def recursive_length(precision, x, p, step_size, coins, across_subtrees):
    """The points that the recursive algorithm makes on a normal, given its directions."""
    made = 0

    def turns(points):
        total = sum(p for _, p in points)
        return total @ points[0][1] <= 0 or total @ points[-1][1] <= 0

    def join(left, right):
        extra = across_subtrees and (turns([*left, right[0]]) or turns([left[-1], *right]))
        return left + right, extra or turns(left + right)

    def build(point, depth):
        nonlocal made
        if depth == 0:
            made += 1
            half = point[1] - step_size / 2 * precision * point[0]
            x = point[0] + step_size * half
            return [(x, half - step_size / 2 * precision * x)], False
        left, stop = build(point, depth - 1)
        right, stop = ([], True) if stop else build(left[-1], depth - 1)
        return ([], True) if stop else join(left, right)

    path = [(x, p)]
    for depth in range(10):
        new, stop = build(path[-1], depth)
        path, stop = ([], True) if stop else join(path, new)
        if stop:
            break
        if coins[depth]:
            path = [(x, -p) for x, p in reversed(path)]
    return made


def test_nuts_stops_where_the_recursive_algorithm_does(x64):
    precision, kernel = np.array([1.0, 1.1, 0.9, 4.0, 0.3]), mc.NUTS(0.45)
    starts = np.random.default_rng(0).normal(size=(400, 5))
    keys = jax.random.split(jax.random.key(0), len(starts))

    def step(key, x):
        target = mc.Target(lambda x: -jnp.sum(precision * x**2) / 2)
        state = kernel.init(target, x)
        noise = noise_from_key(key, kernel.noise_shape(target, x))
        later = threefry(noise.words, 2 ** jnp.arange(2, 11, dtype="uint32") - 2, jnp.uint32(0))[1]
        coins = jnp.append(noise.words[3], later) & 1
        return kernel.step(key, target, state)[1].num_gradients, noise.normal, coins

    lengths, momenta, coins = jax.device_get(jax.jit(jax.vmap(step))(keys, starts))
    cases = list(zip(starts, momenta, coins, strict=True))
    assert [recursive_length(precision, x, p, 0.45, c, True) for x, p, c in cases] == list(lengths)
    assert [recursive_length(precision, x, p, 0.45, c, False) for x, p, c in cases] != list(lengths)


@pytest.mark.parametrize("kernel", REAL_KERNELS, ids=name)
@pytest.mark.slow
def test_a_batch_member_takes_the_step_that_it_would_take_alone(kernel):
    def step(key, position):
        return kernel.step(key, normal, kernel.init(normal, position))

    keys = jax.random.split(jax.random.key(0), 6)
    starts = {"a": np.linspace(-2, 2, 6), "b": {"c": np.ones((6, 2, 2)), "none": np.zeros((6, 0))}}
    together = jax.jit(jax.vmap(step))(keys, starts)
    alone = jax.lax.map(lambda pair: step(*pair), (keys, starts))
    assert jax.tree.structure(together[0].position) == jax.tree.structure(starts)
    for a, b in zip(jax.tree.leaves(together), jax.tree.leaves(alone), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kernel", REAL_KERNELS, ids=name)
def test_density_calls_of_a_step(kernel):
    calls = []

    def counted(x):
        jax.debug.callback(lambda: calls.append(1))
        return normal(x)

    state = kernel.init(normal, np.ones(3))
    info = jax.jit(lambda: kernel.step(jax.random.key(0), counted, state))()[1]
    jax.effects_barrier()
    assert len(calls) == (1 if info.num_gradients is None else info.num_gradients)


@pytest.mark.parametrize("build", [mc.RandomWalk, mc.MALA, lambda size: mc.HMC(size, 4)])
def test_a_fixed_length_step_is_differentiable_along_its_path(build, x64):
    def end(step_size):
        kernel = build(step_size)
        return kernel.step(jax.random.key(3), skewed, kernel.init(skewed, np.ones(2)))[0].position[
            0
        ]

    end = jax.jit(end)
    slope = jax.grad(end)(0.05)
    assert slope != 0
    np.testing.assert_allclose(slope, (end(0.05 + 1e-6) - end(0.05 - 1e-6)) / 2e-6, rtol=1e-5)


def test_a_new_step_size_compiles_nothing(compilations):
    step = jax.jit(lambda kernel, key, state: kernel.step(key, normal, state))
    key, state = jax.random.key(0), mc.MALA().init(normal, np.ones(2))
    first = step(mc.MALA(0.1), key, state)[0]
    compilations.clear()
    second = step(mc.MALA(0.2), key, state)[0]
    assert not compilations and np.all(np.asarray(first.position) != np.asarray(second.position))


def test_a_proposal_works_in_the_users_space_without_a_jacobian():
    kernel = mc.MetropolisHastings(lambda key, x: x + jax.random.normal(key))
    result = mc.sample(
        0, lambda x: -2 * x, 1, kernel, constraints=mc.constraints.positive, draws=20_000
    )
    assert result.draws.dtype == np.float32 and result.draws.min() > 0
    assert_mean(result, 0.5)
    assert result.num_gradients == 0


def test_a_discrete_state_stays_discrete():
    def propose(key, p):
        return {"n": p["n"] + jax.random.rademacher(key, ()), "on": ~p["on"]}

    def logdensity(p):
        return jax.scipy.stats.poisson.logpmf(p["n"], 3.0)

    result = mc.sample(
        0, logdensity, {"n": 1, "on": True}, mc.MetropolisHastings(propose), draws=20_000
    )
    assert (result.draws["n"].dtype, result.draws["on"].dtype) == (np.int32, np.bool_)
    assert_mean(result, [3, 12], lambda p: jnp.array([p["n"], p["n"] ** 2]))


def test_an_overridden_step_is_the_one_that_runs():
    class Lazy(mc.RandomWalk):
        def step(self, key, target, state):
            skip_key, move_key = jax.random.split(key)
            moved, info = super().step(move_key, target, state)
            skip = jax.random.bernoulli(skip_key)
            return jax.tree.map(lambda a, b: jnp.where(skip, a, b), state, moved), info

    result = mc.sample(0, normal, 0.0, Lazy(2.4), draws=10_000)
    moved, accepted = np.mean(np.diff(result.draws) != 0), result.info.accepted.mean()
    assert abs(moved / accepted - 0.5) < LIMIT * 0.5 / result.info.accepted.sum() ** 0.5
