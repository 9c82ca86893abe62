"""The estimators as a user would write them with BlackJAX, NumPy or Numba, without any checks."""

import arviz
import blackjax
import jax
import jax.numpy as jnp
import numba
import numpy as np
from numpy.random import default_rng
from scipy import linalg, special, stats


def keyed(key, data):
    """`data`, but under `vmap` a copy for each key, so that the runs cannot share their work."""
    return data if isinstance(key, int) else jnp.where(key < 0, 0, data)


def _mala(logdensity, size):
    return blackjax.mala(logdensity, size**2 / 2)


def _steps(key, algorithm, starts, steps, add=None):
    """The last positions, and all of them or the totals of `add`."""

    def step(carry, key):
        states = jax.vmap(algorithm.step)(jax.random.split(key, len(starts)), carry[0])[0]
        if add:
            return (states, carry[1] + add(states.position)), None
        return (states, None), states.position

    carry = (jax.vmap(algorithm.init)(starts), add and 0 * add(starts))
    (states, totals), draws = jax.lax.scan(step, carry, jax.random.split(key, steps))
    return states.position, totals if add else draws


def mala_run(key, algorithm, starts, steps):
    return _steps(jax.random.key(key), algorithm, starts, steps)[1]


def mean(key, at, t, size, starts, steps):
    return mala_run(key, _mala(at(t), size), starts, steps).mean()


def streamed(key, at, t, size, starts, steps):
    totals = _steps(jax.random.key(key), _mala(at(t), size), starts, steps, jnp.asarray)[1]
    return totals.mean() / steps


def expectation(key, at, t, size, starts, steps):
    """Self-normalised weights of one give the mean, and the covariance as its derivative."""
    draws = mala_run(key, _mala(at(jax.lax.stop_gradient(t)), size), starts, steps)
    logs = jax.vmap(jax.vmap(at(t)))(draws)
    return jnp.average(draws.mean(-1), weights=jnp.exp(logs - jax.lax.stop_gradient(logs)))


def train(key, advance, chains, t, size, steps):
    """Fit a centre to the datum `t`, by stochastic gradients. The mean of its later values."""

    def step(carry, key):
        chains, slope = advance(key, *carry)
        centre = carry[1] + 0.1 * (t - carry[1] - slope / size)
        return (chains, centre), centre

    keys = jax.random.split(jax.random.key(key), steps)
    return jax.lax.scan(step, (chains, 0 * t), keys)[1][steps // 2 :].mean()


def persistent(key, at, t, size, starts, steps):
    def advance(key, positions, centre):
        positions = _steps(key, _mala(at(centre), size), positions, 10)[0]
        return positions, jax.grad(lambda c: jax.vmap(at(c))(positions).mean())(centre)

    return train(key, advance, starts, t, starts.shape[1], steps)


def smc(key, at, t, reference, size, particles):
    algorithm = blackjax.adaptive_tempered_smc(
        reference.logdensity,
        lambda x: at(t)(x) - reference.logdensity(x),
        *(blackjax.mala.build_kernel(), blackjax.mala.init),
        blackjax.smc.extend_params({"step_size": size**2 / 2}),
        *(blackjax.smc.resampling.systematic, 0.7),
        num_mcmc_steps=20,
    )

    def stage(carry):
        key, own = jax.random.split(carry[0])
        state, info = algorithm.step(own, carry[1])
        return key, state, carry[2] + info.log_likelihood_increment

    def run(key):
        first, key = jax.random.split(key)
        state = algorithm.init(jax.vmap(reference.draw)(jax.random.split(first, particles)))
        return jax.lax.while_loop(lambda c: c[1].tempering_param < 1, stage, (key, state, 0.0))[2]

    return jax.vmap(run)(jax.random.split(jax.random.key(key), 4)).mean()


@numba.njit
def _annealed(seed, distances, steps):
    np.random.seed(seed)
    size, order, heat = len(distances), np.arange(len(distances)), 1.5
    for _ in range(steps):
        heat *= (0.1 / 1.5) ** (1 / steps)
        first, second = np.random.randint(size), np.random.randint(size)
        i, j = min(first, second), max(first, second)
        a, b, c, d = order[i], order[(i + 1) % size], order[j], order[(j + 1) % size]
        rise = distances[a, c] + distances[b, d] - distances[a, b] - distances[c, d]
        if i < j and rise < heat * np.random.exponential():
            order[i + 1 : j + 1] = order[i + 1 : j + 1][::-1].copy()
    return order


def tour(key, cities):
    """Annealing with as many 2-opt moves as all chains of `solve` try together."""
    distances = linalg.norm(cities[:, None] - cities, axis=-1)
    order = _annealed(key, distances, 100 * len(cities) ** 2)
    return distances[order, np.roll(order, 1)].mean()


def likelihood(key, features, seen, draws=8192):
    """Geyer and Thompson's rounds, for normal responses, with one Newton step in each."""
    rng, theta = default_rng(key), np.zeros(features.shape[1], "f")
    while True:
        simulated = (features @ theta + rng.standard_normal((draws, len(seen)), "f")) @ features
        step = linalg.solve(np.cov(simulated.T), seen @ features - simulated.mean(0))
        theta += step
        if 1 / (special.softmax(simulated @ step) ** 2).sum() > 0.8 * draws:
            return theta[0]


def pseudo_likelihood(spins):
    """Newton's method for the logistic regression of each spin on the sum of its neighbours."""
    around = sum(np.roll(spins, shift, axis) for shift in (1, -1) for axis in (0, 1))
    design, theta, step = np.stack([np.ones(spins.size), around.ravel()]), np.zeros(2), 1
    while np.max(np.abs(step)) > 1e-6:
        means = np.tanh(theta @ design)
        step = linalg.solve((design * (1 - means**2)) @ design.T, design @ (spins.ravel() - means))
        theta += step
    return theta[0]


def abc(key, rows, draws):
    rng, kept = default_rng(key), []
    while sum(map(len, kept)) < draws:
        rates = rng.standard_exponential(4096, "f")
        means = rng.standard_exponential((4096, rows), "f").mean(1)
        kept.append(rates[abs(means - rates) < rates * 0.3 / rows**0.5])
    return np.concatenate(kept)[:draws].mean()


def _patterns(table):
    codes = np.isnan(table) @ 2 ** np.arange(table.shape[1])
    groups = [np.flatnonzero(codes == code) for code in np.unique(codes) if code]
    return [(np.isnan(table[rows[0]]), rows) for rows in groups]


def filled(rng, mean, covariance, table, patterns=None):
    """The table with its gaps drawn, at one factorisation for each pattern."""
    table, precision = table.copy(), np.linalg.inv(covariance)
    for gaps, rows in patterns or _patterns(table):
        spread = np.linalg.inv(precision[gaps][:, gaps])
        pull = (table[rows][:, ~gaps] - mean[~gaps]) @ precision[~gaps][:, gaps] @ spread
        noise = rng.standard_normal(pull.shape) @ np.linalg.cholesky(spread).T
        table[np.ix_(rows, gaps)] = mean[gaps] - pull + noise
    return table


def impute(key, table, warmup=100, draws=1600):
    """Data augmentation, in one chain."""
    rng, full, patterns, means = default_rng(key), np.nan_to_num(table), _patterns(table), []
    for _ in range(warmup + draws):
        covariance = stats.invwishart.rvs(len(full) - 1, (len(full) - 1) * np.cov(full.T), 1, rng)
        means.append(rng.multivariate_normal(full.mean(0), covariance / len(full)))
        full = filled(rng, means[-1], covariance, table, patterns)
    return np.mean(means[warmup:], 0)[1]


def rejection(key, draws):
    rng = default_rng(key)
    x = rng.standard_exponential(int(1.4 * draws), "f")
    return x[rng.standard_exponential(len(x), "f") > (x - 1) ** 2 / 2][:draws].mean()


def importance(key, draws):
    x = default_rng(key).standard_exponential(draws)
    return np.exp(arviz.psislw(-x)[0]) @ x


def minimal_standard(seed, draws):
    """The stream by doubling: its second half is the first, times a power of the multiplier."""
    states, modulus = np.array([seed * 16807], np.int64), 2**31 - 1
    while len(states) < draws:
        states = np.concatenate([states, states * pow(16807, len(states), modulus) % modulus])
    return states[:draws]


def metropolis(law, proposal):
    flows = law[:, None] * proposal
    matrix = np.minimum(flows, flows.T) / law[:, None]
    return matrix + np.diag(1 - matrix.sum(1))


def stationary(matrix):
    return linalg.solve((np.eye(len(matrix)) - matrix + 1).T, np.ones(len(matrix)))


def mixing_time(matrix):
    law, power, steps = stationary(matrix), matrix, 1
    while abs(power - law).sum(1).max() / 2 > 0.25:
        power, steps = power @ matrix, steps + 1
    return steps
