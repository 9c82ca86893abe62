"""Jumps between separate modes, through a mixture of normals that is fitted to them."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import logsumexp

from jaxmc.core.accept import accept_or_reject
from jaxmc.core.arrays import PyTree, namespace
from jaxmc.core.cache import Cache
from jaxmc.core.errors import Problem
from jaxmc.core.info import Fault, Info, totals
from jaxmc.core.kernel import noise_driven
from jaxmc.core.position import precision
from jaxmc.core.random import Noise, NoiseShape, choose
from jaxmc.core.target import Point, Target
from jaxmc.core.tuner import Tuner
from jaxmc.kernels.euclidean import EuclideanKernel, RealKernel
from jaxmc.kernels.gradient.nuts import NUTS
from jaxmc.tuning.jumps import JumpTuner, ModeMap
from jaxmc.tuning.reference import most_components

# A mode with this share of the fitted mass must be entered this often for its weight to be known.
_HEAVY, _LEAST_ENTRIES = 0.02, 10
_NAMED, _MOST_LISTED = 1e-3, 8


class ModeJumps(RealKernel):
    """A step of another kernel, and then a jump between modes (after Andricioaei et al., 2001).

    It leaves any target on real arrays invariant, however poor the fit: the jump is reversible for
    a mixture of normals, and a Metropolis test corrects that to the target. Half of the jumps are
    fresh draws of the mixture, and half carry the point's standard scores to another component,
    which still works in many dimensions if modes have one shape. A jump costs one density call.
    It does badly if modes differ in shape and are far from normal, and it cannot reach a mode that
    the search in warm-up missed.

    `Result.estimates` has `"mode_weights"`, `"fitted_mode_weights"` and `"mode_entries"`, heaviest
    first. `Info.extras["mode"]` is each draw's mode.

    Attributes:
        kernel: It moves within modes, with one step size and metric for all.
        modes: What warm-up found. Without warm-up, `None` makes no jumps.
    """

    kernel: Any = dataclasses.field(default_factory=NUTS)
    modes: ModeMap | None = dataclasses.field(default=None, kw_only=True, repr=False)

    def validate(self) -> None:
        if not isinstance(self.kernel, EuclideanKernel):
            raise ValueError(
                "kernel must have a step size and a metric, such as NUTS() or RandomWalk(); "
                f"got {self.kernel!r}."
            )
        self.kernel.validate()

    @property
    def cache(self) -> Cache:
        return self.kernel.cache

    def detached(self, position: PyTree) -> "ModeJumps":
        return self.replace(kernel=self.kernel.detached(position))

    def tuner(self) -> Tuner:
        return JumpTuner(self).around(self.kernel.tuner().as_part())

    def noise_shape(self, target: Target, position: PyTree) -> NoiseShape:
        return NoiseShape.total(self._shapes(target, position), precision(position))

    def move(self, noise: Noise, target: Target, state: Point) -> tuple[Point, Info]:
        within, across = noise.shared_out(self._shapes(target, state.position))
        state, info = noise_driven(self.kernel).move(within, target, state)
        if self.modes is None:
            return state, info
        state, jump = self._jump(across, target, state)
        return state, info.replace(
            log_density=state.log_density,
            extras=(info.extras or {}) | jump.extras,
            **totals(info, jump),
        )

    def estimates(self, target: Target, states: Any, info: Info) -> dict[str, Any]:
        if self.modes is None:
            return {}
        masses, xp = self.modes.masses, namespace(self, info)
        is_in = info.extras["mode"][..., None] == xp.arange(len(masses))
        return {
            "mode_weights": is_in.mean((0, 1), dtype=masses.dtype),
            "fitted_mode_weights": masses,
            "mode_entries": (info.extras["entered"][..., None] & is_in).sum((0, 1)),
        }

    def findings(self, estimates: dict[str, Any]) -> list[Problem]:
        if self.modes is None:
            return []
        found = (estimates["fitted_mode_weights"] >= _NAMED).sum()
        if found >= most_components(self.modes.mixture.means.shape[-1]) - 1:
            message = f"Warm-up found {found} modes, and had no room for more."
            advice = "Remove symmetries, as with an ordered constraint, or use ParallelTempering."
            return [Problem("modes", message, advice)]
        shares = np.maximum(estimates["mode_weights"], estimates["fitted_mode_weights"])
        entries = np.where(shares >= _HEAVY, estimates["mode_entries"], _LEAST_ENTRIES)
        if (shares >= _HEAVY).sum() < 2 or entries.min() >= _LEAST_ENTRIES:
            return []
        message = (
            f"The chains entered mode {entries.argmin()} only {entries.min()} times, so the "
            "weights of the modes are not known."
        )
        return [Problem("modes", message, "Draw more, or use ParallelTempering.")]

    def notes(self, estimates: dict[str, Any]) -> list[str]:
        if not estimates:
            return []
        weights = estimates["mode_weights"]
        if weights.ndim > 1:
            return ["The chains jumped between the modes that warm-up found."]
        weights = weights[np.maximum(weights, estimates["fitted_mode_weights"]) >= _NAMED]
        if len(weights) < 2:
            return []
        listed = [f"{x:.3f}" for x in weights[:_MOST_LISTED]] + ["..."] * (
            len(weights) > _MOST_LISTED
        )
        return [
            f"Warm-up found {len(weights)} separate modes, and the chains jumped between them. "
            f"Their weights are {', '.join(listed)}."
        ]

    def _shapes(self, target: Target, position: PyTree) -> list[NoiseShape]:
        own = super().noise_shape(target, position)._replace(uniforms=4)
        return [noise_driven(self.kernel).noise_shape(target, position), own]

    def _jump(self, noise: Noise, target: Target, state: Point) -> tuple[Point, Info]:
        assert self.modes is not None
        here, has_gradient = state.coordinates, self.kernel.uses_gradient
        mixture = jax.tree.map(lambda x: jnp.asarray(x, here.dtype), self.modes.mixture)
        if mixture.means.shape[1] != here.size:
            raise ValueError(
                f"modes were fitted in {mixture.means.shape[1]} dimensions, and this target has "
                f"{here.size}."
            )
        view, terms = target.unconstrained(state.position, has_gradient), mixture.log_terms(here)
        source, goal = (
            choose(noise.uniform[0], jax.nn.softmax(terms)),
            choose(noise.uniform[1], jax.nn.softmax(mixture.log_weights)),
        )
        scores = jnp.where(noise.uniform[2] < 0.5, noise.normal, mixture.scores(source, here))
        proposal = view.evaluate(mixture.placed(goal, scores))
        proposed = mixture.log_terms(proposal.coordinates)
        gain = view.logdensity(proposal) - view.logdensity(state)
        log_ratio = gain + _log_hastings(terms, proposed)
        state, info = accept_or_reject(noise.uniform[3], log_ratio, proposal, state)

        labels = jnp.asarray(self.modes.labels)
        before, after = (labels[jnp.argmax(x[1:])] for x in (terms, proposed))
        mode = jnp.where(info.accepted, after, before)
        return state, Info(
            # The mixture reaches far beyond the target, where a NaN is no fault of the density.
            faults=jnp.where(info.accepted, info.faults, info.faults & int(Fault.INFINITE_DENSITY)),
            num_gradients=jnp.int32(1) if has_gradient else None,
            extras={"mode": mode, "entered": mode != before},
        )


def _log_hastings(terms: Any, proposed: Any) -> Any:
    return logsumexp(terms) - logsumexp(proposed)
