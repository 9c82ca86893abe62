"""Each library's default NUTS behind one interface: `run(seed) -> (draws, gradients)`.

All run 4 chains of 1,000 draws. The peers get the same unconstrained density as jaxmc, their usual
1,000 warm-up steps and starts in U(-2, 2), and the whole run as one compiled program.
"""

import warnings

import jax
import numpy as np

import jaxmc as mc
from jaxmc.core.position import as_arrays

CHAINS, WARMUP, DRAWS = 4, 1000, 1000


def jaxmc_default(model):
    def run(seed):
        with warnings.catch_warnings(action="ignore", category=mc.SamplingWarning):
            result = mc.sample(
                seed,
                model.logdensity,
                model.start,
                args=(model.data,),
                constraints=model.constraints,
            )
        return result.draws, result.num_gradients

    return run


def numpyro_chain(logdensity, key, start):
    from numpyro.infer import NUTS

    kernel = NUTS(potential_fn=lambda x: -logdensity(x))

    def step(state, _):
        state = kernel.sample(state, (), {})
        return state, (state.z, state.num_steps)

    state = kernel.init(key, WARMUP, start, (), {})
    draws, steps = jax.lax.scan(step, state, length=WARMUP + DRAWS)[1]
    return draws[WARMUP:], steps.sum()


def _blackjax_chain(adaptation, logdensity, key, start):
    import blackjax

    warmup_key, sample_key = jax.random.split(key)
    warmup = getattr(blackjax, adaptation)(blackjax.nuts, logdensity)
    (state, settings), _ = warmup.run(warmup_key, start, WARMUP)
    kernel = blackjax.nuts(logdensity, **settings)

    def step(state, key):
        state = kernel.step(key, state)[0]
        return state, state.position

    # Gradients are compared with NumPyro's alone, so they are not counted here.
    return jax.lax.scan(step, state, jax.random.split(sample_key, DRAWS))[1], np.nan


def blackjax_chain(*args):
    return _blackjax_chain("window_adaptation", *args)


def blackjax_low_rank_chain(*args):
    return _blackjax_chain("window_adaptation_low_rank", *args)


def peer(chain, model, parallel):
    """A peer's chains: each on its own CPU device if `parallel`, else under `vmap`."""
    position = as_arrays(model.start)
    space = mc.Target(model.logdensity, (), model.constraints).space(position)
    size = sum(space.sizes)

    def one_chain(key, start, data):
        def logdensity(x):
            position, log_jacobian = space.constrain(x)
            return model.logdensity(position, data) + (0 if log_jacobian is None else log_jacobian)

        draws, gradients = chain(logdensity, key, start)
        return jax.vmap(space.constrain)(draws)[0], gradients

    axes = (0, 0, None)
    chains = jax.pmap(one_chain, in_axes=axes) if parallel else jax.jit(jax.vmap(one_chain, axes))

    def run(seed):
        starts = np.random.default_rng(seed).uniform(-2, 2, (CHAINS, size))
        keys = jax.random.split(jax.random.PRNGKey(seed), CHAINS)
        draws, gradients = jax.device_get(chains(keys, starts, model.data))
        return draws, gradients.sum()

    return run
