"""Every kernel keeps exact draws exact, and the same check catches wrong formulas."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmc as mc
from jaxmc.kernels.gradient import hamiltonian, nuts
from tests.helpers import LIMIT, quietly, run_bare, skewed, skewed_draws, skewed_misfit

DENSE = mc.DenseMetric(np.array([[0.9, 0.0], [0.5, 0.7]]))
LOW_RANK = mc.LowRankMetric(np.array([0.8, 1.1]), np.array([[0.6, 0.8]]), np.array([1.6]))


def drift(key, x):
    return 0.7 * x + 0.4 + 0.8 * jax.random.normal(key, x.shape)


def log_drift(to, frm):
    return -jnp.sum((to - 0.7 * frm - 0.4) ** 2) / (2 * 0.8**2)


def wide(key):
    return 1 + 2 * jax.random.normal(key, (2,))


def log_wide(x):
    return -jnp.sum((x - 1) ** 2) / 8


KERNELS = {
    "RandomWalk": mc.RandomWalk(1.2, metric=DENSE),
    "MetropolisHastings": mc.MetropolisHastings(drift, log_drift),
    "Barker": mc.MetropolisHastings(drift, log_drift, rule=mc.Barker()),
    "Hastings": mc.MetropolisHastings(drift, log_drift, rule=mc.Hastings(2.0)),
    "Independence": mc.Independence(wide, log_wide),
    "MALA": mc.MALA(0.9, metric=DENSE),
    "HMC": mc.HMC(0.6, 3, metric=LOW_RANK),
    "NUTS": mc.NUTS(0.6, metric=DENSE),
    "NUTS cut off": mc.NUTS(0.3, max_depth=3),
    "NUTS with a least length": mc.NUTS(0.5, min_length=4.0, metric=LOW_RANK),
}
STARTS = skewed_draws(32_768)


def misfit(kernel):
    ends = run_bare(kernel, skewed, STARTS, 20)[0].position
    assert (ends != STARTS).any(1).mean() > 0.8
    return skewed_misfit(ends)


@pytest.mark.parametrize("name", KERNELS)
def test_bare_steps_keep_the_target_and_the_cache(name):
    kernel = KERNELS[name]
    state = run_bare(kernel, skewed, STARTS, 20)[0]
    assert (state.position != STARTS).any(1).mean() > 0.8
    assert skewed_misfit(state.position) < LIMIT
    fresh = jax.jit(jax.vmap(lambda x: kernel.init(skewed, x)))(state.position)
    for cached, value in zip(jax.tree.leaves(state), jax.tree.leaves(fresh), strict=True):
        np.testing.assert_allclose(cached, value, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["RandomWalk", "Barker", "MALA", "HMC", "NUTS"])
def test_the_runner_keeps_the_target(name):
    result = quietly(1, skewed, mc.PerChain(STARTS), KERNELS[name], warmup=0, draws=1, thin=20)
    assert (result.draws[:, 0] != STARTS).any(1).mean() > 0.8
    assert skewed_misfit(result.draws[:, 0]) < LIMIT


@pytest.mark.parametrize(
    "wrong",
    [
        mc.MetropolisHastings(drift),
        mc.MetropolisHastings(drift, lambda to, frm: log_drift(frm, to)),
        mc.MetropolisHastings(drift, log_drift, rule=lambda r: jnp.minimum(1, jnp.exp(r / 2))),
        mc.Independence(wide, None),
    ],
    ids=["no q", "q reversed", "wrong rule", "independence without q"],
)
def test_wrong_ratios_are_caught(wrong):
    assert misfit(wrong) > 2 * LIMIT


@pytest.mark.parametrize("name", ["MALA", "HMC", "NUTS"])
def test_a_stale_gradient_in_the_second_kick_is_caught(name, monkeypatch):
    right = hamiltonian.Dynamics.leapfrog

    def leapfrog(self, phase, step_size):
        end, point = right(self, phase, step_size)
        return end._replace(momentum=phase.momentum + step_size * phase.force), point

    monkeypatch.setattr(hamiltonian.Dynamics, "leapfrog", leapfrog)
    assert misfit(KERNELS[name]) > 2 * LIMIT


def test_drawing_from_a_subtree_that_turned_is_caught(monkeypatch):
    right = nuts._merge

    def merge(*args):
        level, span, turned_inside, turned = right(*args)
        return level, span, turned_inside & False, turned | turned_inside

    monkeypatch.setattr(nuts, "_merge", merge)
    assert misfit(mc.NUTS(0.3)) > 2 * LIMIT
