"""The Metropolis-adjusted Langevin algorithm."""

import jax.numpy as jnp

from jaxmc.core.accept import accept_or_reject
from jaxmc.core.info import Info
from jaxmc.core.random import Noise
from jaxmc.core.target import Point, Unconstrained
from jaxmc.kernels.euclidean import EuclideanKernel
from jaxmc.kernels.gradient.hamiltonian import Dynamics


class MALA(EuclideanKernel):
    """Langevin proposals with a Metropolis test (Besag, 1994; Roberts and Tweedie, 1996).

    It proposes `x + step_size**2 / 2 * gradient + step_size * normal`. Reversible; a step costs
    one gradient. It does badly in tails much lighter than a normal's, and where the curvature
    varies. Its settings are those of `EuclideanKernel`.
    """

    def transition(self, noise: Noise, target: Unconstrained, state: Point) -> tuple[Point, Info]:
        # One leapfrog step is this proposal, and its energy change is the Hastings ratio.
        dynamics = Dynamics(target, self.metric)
        end, proposal = dynamics.leapfrog(dynamics.launch(state, noise.normal), self.step_size)
        log_ratio = dynamics.energy(state, noise.normal) - dynamics.energy(proposal, end.momentum)
        state, info = accept_or_reject(noise.uniform[0], log_ratio, proposal, state)
        return state, info.replace(num_gradients=jnp.int32(1))

    def default_step_size(self, size: int) -> float:
        return 1.65 / size ** (1 / 6)

    def default_acceptance(self, size: int) -> float:
        return 0.574

    def steps_per_draw(self, size: int) -> int:
        return 1 + round(2 * size ** (1 / 3))
