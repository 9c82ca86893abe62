"""The base of kernels that cancel an unknown normaliser with auxiliary data."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxmc.core.accept import accept_or_reject
from jaxmc.core.arrays import Array, PyTree, select, traced_once
from jaxmc.core.errors import Problem
from jaxmc.core.info import Breakdown, Fault, Info
from jaxmc.core.lockstep import any_chain
from jaxmc.core.random import Noise, NoiseShape
from jaxmc.core.target import Point, Target
from jaxmc.kernels.intractable import models
from jaxmc.kernels.intractable.base import (
    SimulatedTarget,
    SimulatingKernel,
)
from jaxmc.kernels.intractable.target import Intractable

# Screening leaves a proposal alone unless the guide changes by more than this.
_LEEWAY = 3.0


class AuxiliaryState(Point):
    """A point whose log density leaves the normaliser out.

    Attributes:
        is_stopped: Whether a draw has failed. The position is NaN from then on.
        tried: The last parameters at which a draw was made.
        guide: The log density of the guide, if proposals are screened by it.
        memory: What the kernel carries from step to step. It changes only on acceptance.
    """

    is_stopped: Any = None
    tried: PyTree = None
    guide: Any = None
    memory: PyTree = None


class AuxiliaryKernel(SimulatingKernel):
    """The base of kernels that cancel the normaliser with a draw from the model at the proposal."""

    target_type: ClassVar[type[SimulatedTarget]] = Intractable
    failure: ClassVar[Problem]

    def draw(self, key: Array, model: Any, data: PyTree) -> tuple[PyTree, Array]:
        """The auxiliary data, and whether they could be made."""
        raise NotImplementedError

    def guide_at(self, target: Intractable, point: Point) -> Array | None:
        """The log density by which proposals are screened, if they are."""
        return None

    def correction(
        self, target: Intractable, state: AuxiliaryState, proposed: PyTree, draw: PyTree
    ) -> Array:
        """What stands in for `log Z(current) - log Z(proposed)`."""
        return target.log_weight(state.position, draw) - target.log_weight(proposed, draw)

    def judge(
        self, target: Intractable, state: Any, proposed: PyTree, draw: PyTree, known_ratio: Array
    ) -> tuple[Array, PyTree, Any]:
        """The log ratio, the `memory` if the proposal is accepted, and the `Info.extras`."""
        return known_ratio + self.correction(target, state, proposed, draw), None, None

    def require_suitable(self, model: Any, data: PyTree) -> None:
        """Raise if it cannot draw from this model."""
        models.require_possible(model, data)

    def conform(self, target: Any, position: PyTree) -> PyTree:
        position = super().conform(target, position)
        target.inspected(position, self.require_suitable)
        return position

    def state_at(self, target: Intractable, point: Point) -> AuxiliaryState:
        state = AuxiliaryState(**vars(point), is_stopped=jnp.bool_(False), tried=point.position)
        return state.replace(guide=self.guide_at(target, point))

    def noise_shape(self, target: Target, position: PyTree) -> NoiseShape:
        return super().noise_shape(target, position)._replace(uniforms=2)

    def decide(
        self, noise: Noise, target: Intractable, state: Any, proposal: Point, known_ratio: Array
    ) -> tuple[Point, Info]:
        is_wanted = jnp.isfinite(proposal.log_density) & ~state.is_stopped
        if (guide := self.guide_at(target, proposal)) is not None:
            screen = _beyond_leeway(guide - state.guide)
            is_wanted &= jnp.log(noise.uniform[1]) < screen
            known_ratio -= screen
        # Other chains of a batch may need a draw, so this one needs parameters that do no harm.
        here = target.space(state.position).constrain(state.coordinates)[0]
        proposed = select(is_wanted, proposal.position, here)
        draw, succeeded = self._draw_if(is_wanted, noise.key, target, proposed)
        log_ratio, memory, extras = self.judge(target, state, proposed, draw, known_ratio)

        is_stopped = state.is_stopped | (is_wanted & ~succeeded)
        log_ratio = jnp.where(is_wanted & succeeded, log_ratio, -jnp.inf)
        new, info = accept_or_reject(
            noise.uniform[0],
            log_ratio.astype(known_ratio.dtype),
            state.replace(**vars(proposal), guide=guide, memory=memory),
            state,
        )
        new = new.replace(
            position=jax.tree.map(lambda x: jnp.where(is_stopped, jnp.nan, x), new.position),
            is_stopped=is_stopped,
            tried=select(is_wanted, proposed, state.tried),
        )
        faults = jnp.where(is_stopped, int(Fault.FAILED_DRAW), info.faults)
        extras = jax.tree.map(lambda x: jnp.where(is_wanted, x, jnp.zeros_like(x)), extras)
        return new, info.replace(faults=faults, extras=extras)

    def breakdown(self, states: AuxiliaryState) -> Breakdown:
        return Breakdown(states.is_stopped, states.tried, self.failure)

    def default_step_size(self, size: int) -> float:
        # The auxiliary draw doubles the variance of the log ratio.
        return super().default_step_size(size) / 2**0.5

    def _draw_if(self, is_wanted: Array, key: Array, target: Intractable, at: PyTree) -> Any:
        @traced_once
        def draw() -> tuple[PyTree, Array]:
            model = target.model_at(at)
            if hasattr(model, "scaled"):  # a stopped chain may stand where every draw fails slowly
                model = model.scaled(is_wanted.astype(jax.tree.leaves(at)[0].dtype))
            return self.draw(key, model, target.data)

        blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(draw))
        return lax.cond(any_chain(is_wanted), draw, lambda: blank)


def _beyond_leeway(change: Array) -> Array:
    """The log ratio of a first accept step. It is odd in the change, so the chain stays exact."""
    return jnp.where(jnp.isfinite(change), change - jnp.clip(change, -_LEEWAY, _LEEWAY), 0)
