"""The kernels that cancel an unknown normaliser with an exact draw."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap

from jaxmc.core.accept import METROPOLIS
from jaxmc.core.arrays import Array, PyTree
from jaxmc.core.checks import count
from jaxmc.core.errors import Problem, SamplingError
from jaxmc.core.position import as_arrays, cast_like, matched
from jaxmc.core.struct import static
from jaxmc.core.target import Point, Target
from jaxmc.core.tuner import Stage
from jaxmc.kernels.intractable import models
from jaxmc.kernels.intractable.auxiliary import AuxiliaryKernel, AuxiliaryState
from jaxmc.kernels.intractable.target import Intractable
from jaxmc.tuning.intractable import AnchorTuner


class Exchange(AuxiliaryKernel):
    """The exchange algorithm (Murray, Ghahramani and MacKay, 2006).

    Reversible for an `Intractable` posterior, exactly. A step is a random-walk proposal and one
    exact draw from the model there, and an independent draw takes about `7 d` steps. A draw that
    fails makes the run invalid, since rejecting its proposal would cut off part of the posterior.
    So it does badly where exact draws are slow, as on a large, ordered lattice. Its other settings
    are those of `EuclideanKernel`.

    Attributes:
        max_sweeps: Passed on to the model's exact draw, unless it is `None`.
        screened: Whether a proposal that the model's `log_pseudo_likelihood` finds hopeless must
            pass a first accept step, before any draw (Christen and Fox, 2005). It is exact too,
            and spares the draws that are least likely to finish.
    """

    max_sweeps: int | None = static(default=None, kw_only=True)
    screened: bool = static(default=True, kw_only=True)

    failure: ClassVar[Problem] = Problem(
        "failed_draw",
        "In chain {chain}, an exact draw from the model failed at the parameters {detail}: it "
        "did not finish, or its density is not finite. Rejecting them would bias the posterior.",
        "Coupling from the past does not coalesce on a large lattice that is ordered. Bound the "
        "prior away from such parameters, raise the kernel's max_sweeps, or use DoubleMH().",
    )

    def validate(self) -> None:
        super().validate()
        if self.max_sweeps is not None:
            count("max_sweeps", self.max_sweeps)

    def require_suitable(self, model: Any, data: PyTree) -> None:
        super().require_suitable(model, data)
        if not models.has_exact_draws(model):
            raise SamplingError(
                f"{type(self).__name__} needs exact draws, but what model(theta) returns has no "
                "method draw_exact(key). Add one, or use DoubleMH(), which is approximate."
            )

    def guide_at(self, target: Intractable, point: Point) -> Array | None:
        is_cheap = target.inspected(
            point.position, lambda x, _: hasattr(x, "log_pseudo_likelihood")
        )
        if not (self.screened and is_cheap and (guide := target.guide(point.position))):
            return None
        return guide(point.position) + (0 if point.log_jacobian is None else point.log_jacobian)

    def draw(self, key: Array, model: Any, data: PyTree) -> tuple[PyTree, Array]:
        limit = () if self.max_sweeps is None else (self.max_sweeps,)

        def draw(model: Any, key: Array, data: PyTree) -> tuple[PyTree, Array]:
            return models.exact_draw(model, key, data, *limit)

        # The cost of a lattice's draw has a long tail, and in a batch all would pay the largest.
        is_alone = (
            isinstance(model, Target)
            and hasattr(model, "geometry")
            and jax.default_backend() == "cpu"
        )
        return (sequential_vmap(draw) if is_alone else draw)(model, key, data)


class _Memory(NamedTuple):
    draw: PyTree
    start: PyTree


class Moller(Exchange):
    """The auxiliary-variable method of Møller, Pettitt, Reeves and Berthelsen (2006).

    Its state holds the last accepted draw, at first the data, and it is reversible for the
    posterior times the law of that draw at `anchor`. A step costs the same as one of `Exchange`,
    which is usually several times more efficient: this chain sticks wherever the parameters are
    far from the anchor. So warm-up takes exchange steps until its last window.

    Attributes:
        anchor: Fixed parameters near the middle of the posterior. `None` is the mean in warm-up,
            or without warm-up each chain's start.
    """

    anchor: PyTree = dataclasses.field(default=None, kw_only=True)

    tuner_type: ClassVar[Any] = AnchorTuner

    def state_at(self, target: Intractable, point: Point) -> AuxiliaryState:
        def draw() -> PyTree:
            return self.draw(jax.random.key(0), target.model_at(point.position), target.data)[0]

        data = cast_like(jax.tree.map(jnp.asarray, target.data), jax.eval_shape(draw))
        return super().state_at(target, point).replace(memory=_Memory(data, point.position))

    def judge(
        self, target: Intractable, state: Any, proposed: PyTree, draw: PyTree, known_ratio: Array
    ) -> tuple[Array, PyTree, Any]:
        anchor = state.memory.start
        if self.anchor is not None:
            anchor = cast_like(matched(as_arrays(self.anchor), anchor, "anchor"), anchor)

        def log_estimate(position: PyTree, x: PyTree) -> Array:
            """Of `Z(anchor) / Z(position)`."""
            return target.log_weight(anchor, x) - target.log_weight(position, x)

        noisy = log_estimate(proposed, draw) - log_estimate(state.position, state.memory.draw)
        log_ratio, memory = known_ratio + noisy, state.memory._replace(draw=draw)
        if self.stage is None:
            return log_ratio, memory, None
        # No step size brings this kernel's own acceptance rate near one, so it cannot be aimed at.
        exchange = known_ratio + self.correction(target, state, proposed, draw)
        extras = {"exchange_acceptance": jnp.nan_to_num(METROPOLIS(exchange))}
        return jnp.where(self.stage < int(Stage.SETTLE), exchange, log_ratio), memory, extras
