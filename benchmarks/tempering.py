"""Time to a given error in mode weights and evidence; round trips under each kind of swap."""

import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

import jaxmc as mc
from benchmarks.report import best_time, table, timed
from jaxmc.diagnostics.normalizers import stepping_stones

SEEDS = 12
# The root of the summed squared errors of the weights, and the error of the log evidence.
GOALS = (0.005, 0.01)


class Mixture(NamedTuple):
    """Round normal modes, and a prior `N(centre, 4 ** 2)` for the methods that need one."""

    means: np.ndarray
    widths: np.ndarray
    weights: np.ndarray
    centre: float

    def terms(self, x):
        squares = jnp.sum((x[..., None, :] - self.means) ** 2, -1) / self.widths**2
        size = self.means.shape[1]
        return np.log(self.weights / (2 * np.pi * self.widths**2) ** (size / 2)) - squares / 2

    def density(self, x):
        return jax.nn.logsumexp(self.terms(x), -1)

    def mode(self, x):
        return jnp.argmax(self.terms(x), -1)

    def prior(self, x):
        return norm.logpdf(x, self.centre, 4).sum(-1)

    def likelihood(self, x):
        return self.density(x) - self.prior(x)

    def draw(self, key, *batch):
        return self.centre + 4 * jax.random.normal(key, (*batch, self.means.shape[1]))

    def schedule(self, stages):
        """Inverse temperatures that shrink the modes geometrically, and their widths there."""
        widths = np.geomspace(4, self.widths.min(), stages + 1)
        return (widths**-2 - 4.0**-2) / (widths[-1] ** -2 - 4.0**-2), widths


_rng, _pair = np.random.default_rng(0), np.outer([3.0, -3.0], np.ones(10))
_grid = _rng.permutation(np.argwhere(np.ones((6, 6))))[:20] * 1.7 + _rng.uniform(0, 1, (20, 2))
TARGETS = {
    "two modes, 10-D": Mixture(_pair, np.ones(2), np.array([0.8, 0.2]), 0),
    "20 modes, 2-D": Mixture(_grid, np.full(20, 0.1), _rng.dirichlet(np.full(20, 5)), 5),
}


def ours(model, method):
    start, prior = np.zeros(model.means.shape[1], "f"), mc.Reference(model.prior, model.draw)
    runs = {
        "tempering": lambda seed: mc.sample(
            seed, model.density, start, mc.ParallelTempering(), draws=10_000, record=model.mode
        ),
        "smc": lambda seed: mc.smc(seed, model.density, start, particles=8192, record=model.mode),
        "smc from the prior": lambda seed: mc.smc(
            seed, model.density, start, mc.MALA(), reference=prior, particles=8192, steps=4,
            record=model.mode,
        ),
    }  # fmt: skip

    def run(seed):
        result = runs[method](seed)
        return result.draws, result.estimates["log_evidence"]

    return run


def blackjax_smc(model, particles, stages, moves, leaps):
    """Each stage's step size is set from the exact width of the modes."""
    import blackjax

    betas, widths = (jnp.asarray(x[1:], "f") for x in model.schedule(stages))
    size, tempered = model.means.shape[1], blackjax.smc.tempered
    kernel = tempered.build_kernel(
        model.prior,
        model.likelihood,
        blackjax.hmc.build_kernel(),
        blackjax.hmc.init,
        blackjax.smc.resampling.systematic,
    )

    def stage(state, inputs):
        key, beta, width = inputs
        settings = {
            "step_size": 1.3 * width / size ** (1 / 6),
            "inverse_mass_matrix": jnp.ones(size),
            "num_integration_steps": leaps,
        }
        state, info = kernel(key, state, moves, beta, blackjax.smc.extend_params(settings))
        return state, info.log_likelihood_increment

    @jax.jit
    def run(seed):
        keys = jax.random.split(jax.random.key(seed), stages + 2)
        state = tempered.init(model.draw(keys[0], particles))
        state, logs = jax.lax.scan(stage, state, (keys[2:], betas, widths))
        kept = blackjax.smc.resampling.systematic(keys[1], state.weights, particles)
        return model.mode(state.particles[kept]), logs.sum()

    return run


def tfp_exchange(model, rungs, chains, draws):
    """Even-odd swaps, with each rung's step size set from the exact width of the modes."""
    from tensorflow_probability.substrates.jax import mcmc

    betas, widths = (np.asarray(x, "f") for x in model.schedule(rungs - 1))
    sizes = 1.3 * widths[::-1, None, None] / model.means.shape[1] ** (1 / 6)
    kernel = mcmc.ReplicaExchangeMC(
        None,
        jnp.asarray(betas[::-1]),
        lambda density: mcmc.HamiltonianMonteCarlo(density, jnp.asarray(sizes, "f"), 2),
        swap_proposal_fn=mcmc.even_odd_swap_proposal_fn(1),
        tempered_log_prob_fn=model.likelihood,
        untempered_log_prob_fn=model.prior,
    )

    @jax.jit
    def chain(seed):
        keys = jax.random.split(jax.random.key(seed))
        cold, slopes = mcmc.sample_chain(
            draws,
            model.draw(keys[0], chains),
            kernel=kernel,
            num_burnin_steps=draws // 8,
            trace_fn=lambda _, info: model.likelihood(info.post_swap_replica_states[0]),
            seed=keys[1],
        )
        return model.mode(cold), slopes.transpose(2, 0, 1)[..., ::-1]

    def run(seed):
        modes, slopes = jax.device_get(chain(seed))
        return modes, -stepping_stones(betas, slopes)[0][0]

    return run


def methods(model):
    yield "`ParallelTempering()`", ours(model, "tempering")
    yield "`smc`", ours(model, "smc")
    yield "`smc` from the prior", ours(model, "smc from the prior")
    yield "BlackJAX SMC", blackjax_smc(model, 20_000, 10, 1, 2)
    try:
        yield "TFP replica exchange", tfp_exchange(model, 8, 16, 2000)
    except ImportError:
        print("TFP is not installed: pip install tfp-nightly")


def measure(model, run, seeds=SEEDS):
    """Seconds a run, its errors, and the seconds that the goals need if errors fall as a root."""
    run(seeds)
    times, errors = [], []
    for seed in range(seeds):
        seconds, (modes, log_evidence) = timed(lambda seed=seed: jax.device_get(run(seed)))
        weights = np.bincount(modes.ravel(), minlength=len(model.weights)) / modes.size
        times.append(seconds)
        errors.append([np.sum((weights - model.weights) ** 2), log_evidence**2])
    seconds, squares = np.median(times), np.mean(errors, 0)
    return [seconds, *np.sqrt(squares), *(seconds * squares / np.square(GOALS))]


def accuracy():
    header = ["Method", "Seconds", "Weights", "Evidence", *(f"Seconds to {x}" for x in GOALS)]
    for name, model in TARGETS.items():
        rows = [[method, *measure(model, run)] for method, run in methods(model)]
        table(f"Root mean square errors over {SEEDS} seeds: {name}", header, rows)


def round_trips():
    model, rows = TARGETS["two modes, 10-D"], []
    for swaps in ("even-odd", "random"):
        kernel = mc.ParallelTempering(
            mc.MALA(), rungs=32, reference=(model.prior, model.draw), swaps=swaps
        )
        seconds, result = best_time(
            lambda kernel=kernel: mc.sample(0, model.density, np.zeros(10), kernel, draws=20_000),
            repeats=1,
        )
        trips = result.estimates["round_trips"]
        rows.append([swaps, int(trips), seconds, trips / seconds])
    table("32 rungs", ["Swaps", "Round trips", "Seconds", "Per second"], rows)


def main(names):
    warnings.simplefilter("ignore", mc.SamplingWarning)
    for part in (accuracy, round_trips):
        if not names or part.__name__ in names:
            part()
