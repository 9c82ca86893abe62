"""The base of kernels that move each member along its line through an anchor.

Anchors must stand still during a move, so one half of the population moves at a time, with anchors
that come from the other half.
"""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmc.core.accept import accept_or_reject
from jaxmc.core.arrays import Array, PyTree, is_traced, lookup, take
from jaxmc.core.cache import Cache, catch_up
from jaxmc.core.checks import require
from jaxmc.core.devices import over_devices
from jaxmc.core.errors import SamplingError
from jaxmc.core.info import Info, not_run, summed, totals
from jaxmc.core.kernel import noise_driven, require_start
from jaxmc.core.layered import Members, copies, plain
from jaxmc.core.position import as_arrays, precision
from jaxmc.core.random import Noise, NoiseShape, noise_from_key
from jaxmc.core.target import Point, Target, TargetLike, Unconstrained, as_target
from jaxmc.core.tuner import Tuner
from jaxmc.kernels.euclidean import EuclideanKernel
from jaxmc.kernels.metropolis.random_walk import RandomWalk
from jaxmc.kernels.population.base import Population, PopulationKernel
from jaxmc.kernels.population.span import affine_rank, spread
from jaxmc.tuning.population import PopulationTuner


class AnchoredKernel(PopulationKernel):
    """Replaces each member `x` by `z + r (x - z)`, for an anchor `z`, in unconstrained coordinates.

    From one ordinary position, `init` keeps that as the last member and puts the others a little
    way along the axes from it. `Members` are taken as they are, and must span the space.

    Attributes:
        kernel: A kernel with a step size and a metric, such as `RandomWalk()` or `NUTS()`, that
            first moves each member by itself. With one, the members need not span the space.
        scale: In an ordinary step `r` lies between `1 / scale` and `scale`. `None` is tuned.
        warming_up: Set by warm-up, which lends a kernel that has none a `RandomWalk` for as long
            as this is true.
    """

    kernel: Any = None
    scale: Any = dataclasses.field(default=None, kw_only=True)
    warming_up: Any = dataclasses.field(default=None, kw_only=True, repr=False)

    least_members: ClassVar[int] = 2

    def validate(self) -> None:
        super().validate()
        if not isinstance(self.kernel, EuclideanKernel | None):
            raise ValueError(
                f"The first argument of {type(self).__name__} must be a kernel with a step size "
                f"and a metric, such as RandomWalk() or NUTS(); got {self.kernel!r}."
            )
        require("scale", self.scale, "one number above 1", lambda x: x.ndim == 0 and 1 < x < np.inf)

    def default_scale(self, size: int) -> float:
        """The scale without warm-up, in `size` dimensions."""
        raise NotImplementedError

    def line_noise(self, dtype: Any) -> NoiseShape:
        """What `along_line` needs."""
        raise NotImplementedError

    def along_line(
        self, noise: Noise, view: Unconstrained, point: Point, anchor: Array
    ) -> tuple[Point, Info]:
        """One member's move on its line through the anchor. `scale` has a value."""
        raise NotImplementedError

    def anchors(self, target: Target, others: Point) -> tuple[Array, Info]:
        """An anchor for each member of the half that stands still, and what they cost."""
        return others.coordinates, Info()

    @property
    def local(self) -> Any:
        """The kernel that moves each member by itself, if there is one."""
        return self.kernel

    @property
    def cache(self) -> Cache:
        return Cache.COORDINATES if self.local is None else self.local.cache

    def conform_one(self, target: Target, position: PyTree) -> PyTree:
        return as_arrays(position, real=True)

    def conform(self, target: Target, position: PyTree) -> PyTree:
        position = super().conform(target, position)
        if self.kernel is not None:
            return position
        (members, size), name = self.sizes(target, position), type(self).__name__
        if members <= size:
            raise SamplingError(
                f"{name} has too few members: {members} cannot span {size} dimensions. Use at "
                f"least {size + 1}, and better {2 * size + 2}, or give it a kernel that also moves "
                f"each member by itself, as in {name}(RandomWalk(), members={members})."
            )
        if isinstance(position, Members) and not is_traced(position, target.constraints):
            with jax.ensure_compile_time_eval():
                rank = int(affine_rank(_coordinates(target, position)))
            if rank < size:
                fault = f"span only {rank} of {size} dimensions" if rank else "are identical"
                raise SamplingError(
                    f"The members {fault}, and lines through them stay in their span. Scatter "
                    f"them, or give {name} one ordinary position to spread them around."
                )
        return position

    def init(self, target: TargetLike, position: PyTree) -> Any:
        target = as_target(target)
        require_start(self, position)
        position = self.conform(target, position)
        if isinstance(position, Members):
            positions = position.positions
        else:
            positions = self.scattered(target, copies(position, self.sizes(target, position)[0]))
        points = jax.vmap(lambda x: catch_up(self.cache, target, Point(x, None))[0])(positions)
        if isinstance(position, Members) and self.kernel is None:
            # Under a trace `conform` could not raise, and a NaN makes the run invalid.
            spans = affine_rank(points.coordinates) == points.coordinates.shape[1]
            points = points.replace(log_density=jnp.where(spans, points.log_density, jnp.nan))
        return Population(points)

    def scattered(self, target: Target, positions: PyTree) -> PyTree:
        """Positions near these that span the space. The last is as it was."""
        view = target.unconstrained(take(positions, -1), gradient=False)
        coordinates = spread(view, _coordinates(target, Members(positions)))
        moved = jax.vmap(view.space.constrain)(coordinates)[0]
        return jax.tree.map(lambda new, old: new.at[-1].set(old[-1]), moved, positions)

    def tuner(self) -> Tuner:
        local = self.local or RandomWalk()
        lent = jnp.bool_(True) if self.local is None else None
        kernel = self.replace(kernel=local, warming_up=lent)
        return PopulationTuner(kernel, tunes_scale=self.scale is None).around(
            local.tuner().as_part()
        )

    def noise_shape(self, target: Target, position: PyTree) -> NoiseShape:
        shapes = self._noise_shapes(target, plain(position), self.sizes(target, position)[0])
        return NoiseShape.total(shapes, shapes[0].dtype)

    def move(self, noise: Noise, target: Target, state: Any) -> tuple[Any, Info]:
        points, one = state.members, state.position
        members, size = points.coordinates.shape
        choices, lines, own = noise.shared_out(self._noise_shapes(target, one, members))
        scale = self.default_scale(size) if self.scale is None else self.scale
        kernel = self.replace(scale=jnp.asarray(scale, points.coordinates.dtype))
        view, costs, parts = target.unconstrained(one, gradient=False), [], None
        if self.local is not None:
            points, parts, cost = self._move_each(own, target, points)
            costs.append(cost)

        slices = (slice(members // 2), slice(members // 2, None))
        halves = [take(points.replace(gradient=None, term_gradients=None), s) for s in slices]
        infos = []
        for moving, share in enumerate(slices):
            anchors, cost = kernel.anchors(target, halves[1 - moving])
            # One random shift gives each member a uniform anchor, for less noise than a draw each.
            shift = (choices.uniform[moving] * len(anchors)).astype(jnp.int32)
            chosen = lax.rem(
                shift + np.arange(members, dtype=np.int32)[share], np.int32(len(anchors))
            )
            halves[moving], info = over_devices(
                jax.vmap(lambda noise, x, anchor: kernel.along_line(noise, view, x, anchor)),
                take(lines.rows(members), share),
                halves[moving],
                lookup(anchors, chosen),
            )
            infos.append(info)
            costs.append(cost)
        points, info = (jax.tree.map(lambda *x: jnp.concatenate(x), *x) for x in (halves, infos))

        points, refreshed = jax.vmap(lambda x: catch_up(self.cache, target, x))(points)
        return Population(points), Info(
            acceptance_rate=info.acceptance_rate.mean(),
            log_density=points.log_density[-1],
            parts=parts,
            **totals(Info(**summed(info)), Info(**summed(refreshed)), *costs),
        )

    def _noise_shapes(self, target: Target, one: PyTree, members: int) -> list[NoiseShape]:
        """For the choice of anchors, for the lines, and for each member's own move."""
        dtype = precision(one)
        if self.local is None or self.warming_up is not None:
            own = NoiseShape(words=0 if self.local is None else 2, dtype=dtype)
        else:
            own = noise_driven(self.local).noise_shape(target, one).times(members)
        choices = NoiseShape(uniforms=2, dtype=dtype)
        return [choices, self.line_noise(dtype).times(members), own]

    def _move_each(self, noise: Noise, target: Target, points: Point) -> tuple[Point, Any, Info]:
        """The members after their own moves, the last one's `Info` as a part, and the totals."""
        local, members = noise_driven(self.local), len(points.log_density)

        def move(noise: Noise) -> tuple[Point, Any, Info]:
            moved, info = over_devices(
                jax.vmap(lambda noise, x: local.move(noise, target, x)), noise.rows(members), points
            )
            return moved, (take(info, -1),), Info(**summed(info))

        if self.warming_up is None:
            return move(noise)

        @jax.jit
        def lent() -> tuple[Point, Any, Info]:
            """Its noise is drawn here, so that sampling does not pay for it."""
            shape = local.noise_shape(target, take(points.position, -1)).times(members)
            return move(noise_from_key(noise.key, shape))

        idle = not_run(lent.eval_shape()[1:])
        return lax.cond(self.warming_up, lent, lambda: (points, *idle))


def rescaled(
    uniform: Array, view: Unconstrained, point: Point, anchor: Array, ratio: Array, power: int
) -> tuple[Point, Info]:
    """A Metropolis step to `z + r (x - z)`, whose ratio has the factor `|r| ** power`."""
    x = point.coordinates
    proposal = view.evaluate(x + (ratio - 1) * (x - anchor))
    log_ratio = view.logdensity(proposal) - view.logdensity(point)
    return accept_or_reject(uniform, log_ratio + power * jnp.log(jnp.abs(ratio)), proposal, point)


def _coordinates(target: Target, members: Members) -> Array:
    return jax.vmap(target.space(plain(members)).unconstrain)(members.positions)
