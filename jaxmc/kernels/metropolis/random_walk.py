"""Random-walk Metropolis."""

from typing import ClassVar

from jaxmc.core.accept import accept_or_reject
from jaxmc.core.info import Info
from jaxmc.core.random import Noise
from jaxmc.core.target import Point, Unconstrained
from jaxmc.kernels.euclidean import EuclideanKernel


class RandomWalk(EuclideanKernel):
    """Gaussian random-walk Metropolis (Metropolis et al., 1953).

    Reversible for any target on real arrays. A step costs one density call and no gradient. An
    independent draw takes about `3 d` steps, so past a few dozen dimensions prefer `NUTS`.
    Its settings are those of `EuclideanKernel`.
    """

    uses_gradient: ClassVar[bool] = False

    def transition(self, noise: Noise, target: Unconstrained, state: Point) -> tuple[Point, Info]:
        proposal = target.evaluate(
            state.coordinates + self.step_size * self.metric.push(noise.normal)
        )
        log_ratio = target.logdensity(proposal) - target.logdensity(state)
        return accept_or_reject(noise.uniform[0], log_ratio, proposal, state)

    def default_step_size(self, size: int) -> float:
        return 2.38 / size**0.5

    def default_acceptance(self, size: int) -> float:
        return 0.234 + 0.206 / size

    def steps_per_draw(self, size: int) -> int:
        return min(3 + size, 100)
