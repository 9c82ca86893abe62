"""What the tempering kernels share: a ladder of inverse temperatures around an inner kernel."""

import dataclasses
import math
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.core.arrays import AnyArray, Array, PyTree, is_traced, namespace, select, take
from jaxmc.core.cache import Cache
from jaxmc.core.checks import count, require, require_choice
from jaxmc.core.coverage import real_block
from jaxmc.core.errors import SamplingError
from jaxmc.core.info import Fault, Info, totals
from jaxmc.core.kernel import Kernel, noise_driven
from jaxmc.core.layered import Extended, Members, plain
from jaxmc.core.path import Path, as_reference
from jaxmc.core.position import is_boolean, precision, size_of
from jaxmc.core.random import Noise, NoiseShape
from jaxmc.core.reweighted import require_general
from jaxmc.core.struct import static
from jaxmc.core.target import Target
from jaxmc.kernels.gibbs.discrete import BitFlip
from jaxmc.kernels.gradient.nuts import NUTS
from jaxmc.tuning.spacing import RULES

_MAX_RUNGS, _MOST_BY_DEFAULT = 1024, 64
_DEFAULT_HOTTEST = 0.01
# A hot rung goes far into the tails, where other faults say nothing about the target's own mass.
_FAULTS_OF_ANY_RUNG = int(Fault.BAD_DRAW | Fault.LOOP_CAP)


class LadderKernel(Kernel):
    """The base of kernels whose rungs run from hot, at a small `beta`, to the target, at 1.

    With a reference, rung `beta` has the log density `(1 - beta) * reference + beta * target`, and
    the hottest is drawn exactly. Without one it has `beta * target`. If none of `reference`,
    `betas` and `hottest` is set and the inner kernel moves freely on real values, warm-up searches
    for modes and fits a reference to them.

    Attributes:
        kernel: It moves each rung, and is tuned for each by itself. `None` is `NUTS()`,
            `BitFlip()` on booleans, or a lattice model's own sweep.
        rungs: Their number. `None` grows as the root of the dimension; in an untraced run it is 2
            if a fitted reference is close to the target.
        betas: A fixed ladder, rising to 1. `None` is tuned.
        reference: A `Reference`, such as the prior.
        hottest: Where a tuned ladder with no reference begins. `None` is 0 on booleans and spins,
            and 0.01 otherwise.
        spacing: "rejection" gives all neighbours the same swap rate (Syed et al., 2022).
            "variance" makes each gap in `beta` inverse to the standard deviation of the energy.
        rung_kernels: The tuned inner kernels, with leaves `[rung, ...]`. Warm-up fills it in.
    """

    kernel: Any = None
    rungs: int | None = static(default=None, kw_only=True)
    betas: Any = dataclasses.field(default=None, kw_only=True)
    reference: Any = dataclasses.field(default=None, kw_only=True)
    hottest: Any = dataclasses.field(default=None, kw_only=True)
    spacing: str = dataclasses.field(default="rejection", kw_only=True)
    rung_kernels: Any = dataclasses.field(default=None, kw_only=True, repr=False)

    takes_extended: ClassVar[bool] = True
    array_fields: ClassVar[tuple[str, ...]] = ("betas",)

    def __post_init__(self) -> None:
        vars(self).update(reference=as_reference(self.reference))
        super().__post_init__()

    def validate(self) -> None:
        if self.kernel is not None:
            require_general(self.kernel, self)
            if self.kernel.takes_extended:
                raise ValueError(
                    f"The kernel on a ladder must have one position; {type(self.kernel).__name__} "
                    "has more."
                )
        if self.rungs is not None:
            count("rungs", self.rungs, 2, _MAX_RUNGS)
        require_choice("spacing", self.spacing, RULES)
        require("hottest", self.hottest, "in [0, 1)", lambda x: x.ndim == 0 and 0 <= x < 1)
        if self.hottest is not None and self.reference is not None:
            raise ValueError("hottest is for a ladder with no reference; with one it begins at 0.")
        if (betas := self.betas) is None:
            return
        if betas.ndim != 1 or not 2 <= len(betas) <= _MAX_RUNGS:
            raise ValueError(f"betas must list 2 to {_MAX_RUNGS} numbers; got shape {betas.shape}.")
        if self.rungs not in (None, len(betas)):
            raise ValueError(f"rungs is {self.rungs}, but betas has {len(betas)} entries.")
        in_order = "in order from hot to cold, each above the last and none below 0"
        require("betas", betas, in_order, lambda x: x[0] >= 0 and (np.diff(x) > 0).all())
        require(
            "betas", betas, "a ladder that ends at the target, 1", lambda x: abs(x[-1] - 1) < 1e-6
        )
        if self.reference is not None:
            require("betas", betas, "a ladder from the reference, at 0", lambda x: x[0] == 0)

    @property
    def cache(self) -> Cache:
        return Cache.DENSITY if self.kernel is None else self.kernel.cache

    @property
    def drawn_rungs(self) -> int:
        """How many of the hottest rungs are drawn exactly, and not moved by the inner kernel."""
        return int(self.reference is not None)

    def resolved(self, target: Target, position: PyTree) -> Self:
        if self.kernel is not None:
            return self
        general = (
            BitFlip()
            if is_boolean(position.stacked if isinstance(position, Extended) else position)
            else NUTS()
        )
        return self.replace(kernel=target.default_kernel() or general)

    def detached(self, position: PyTree) -> Self:
        return self.replace(reference=self.reference and self.reference.detached(position))

    def path(self, target: Target) -> Path:
        return Path(target, self.reference)

    def wants_reference(self, position: PyTree) -> bool:
        """Whether warm-up is to fit a reference."""
        if not (self.reference is None and self.betas is None and self.hottest is None):
            return False
        real = real_block(self.kernel, position)
        return real is not None and len(real.pieces) == len(jax.tree.leaves(position))

    def num_rungs(self, position: PyTree) -> int:
        if self.betas is not None:
            return len(self.betas)
        if self.rungs is None and isinstance(position, Members):
            return count("The number of Members on a ladder", position.size, 2, _MAX_RUNGS)
        return self.rungs or min(8 + round(3 * size_of(plain(position)) ** 0.5), _MOST_BY_DEFAULT)

    def ladder(self, target: Target, position: PyTree) -> Array:
        """The inverse temperatures: those given, or the ones that tuning starts from."""
        one = plain(position)
        if self.betas is not None:
            return jnp.asarray(self.betas, precision(one)).at[-1].set(1)
        even = np.linspace(0, 1, self.num_rungs(position)).astype(precision(one))
        if self.reference is not None:
            return jnp.asarray(even**4)
        is_finite = self.log_mass_at_zero(target, one) is not None
        hottest = (0 if is_finite else _DEFAULT_HOTTEST) if self.hottest is None else self.hottest
        hottest = jnp.asarray(hottest, even.dtype)
        return jnp.where(hottest > 0, hottest ** (1 - even), even)

    def ladder_of(self, target: Target, states: Any) -> AnyArray:
        """The inverse temperatures of a run that ended in these states `[chain, ...]`."""
        betas = self.ladder(target, take(states, 0).start) if self.betas is None else self.betas
        return namespace(states, betas).asarray(betas)

    def log_mass_at_zero(self, target: Target, position: PyTree) -> Any:
        """The log normaliser at `beta = 0`, or `None` if there may be none."""
        known = self.path(target).log_mass_at_zero
        return size_of(position) * math.log(2) if known is None and is_boolean(position) else known

    def normalizer_estimates(
        self, target: Target, position: PyTree, betas: Any, log_normalizers: Any, mcse: Any
    ) -> dict[str, Any]:
        """The rungs' log normalisers, less the cold one's, and the evidence if they give it."""
        found, base = {"log_normalizers": log_normalizers}, self.log_mass_at_zero(target, position)
        if base is None or not (is_traced(betas) or betas[0] == 0):
            return found
        xp = namespace(betas, log_normalizers)
        log_evidence = xp.where(betas[0] == 0, base - log_normalizers[0], xp.nan)[()]
        return found | {"log_evidence": log_evidence, "log_evidence_mcse": mcse}

    def conform_one(self, target: Target, position: PyTree) -> PyTree:
        """`conform` for one position of the user's."""
        kernel = self.resolved(target, position).kernel
        position = kernel.conform(self.path(target).at(1.0), position)
        hottest = self.hottest if self.betas is None else self.betas
        if (
            self.reference is None
            and not is_traced(hottest)
            and hottest is not None
            and np.min(hottest) == 0
        ):
            real = real_block(kernel, position)
            if real is not None and target.constraints is None:
                raise SamplingError(
                    "At beta = 0 the density is flat, so that rung has no law. Begin the ladder "
                    "above 0, or pass the prior as reference=."
                )
        return position

    def rung_noise(self, target: Target, position: PyTree) -> tuple[NoiseShape, NoiseShape]:
        """The noise of one move of the inner kernel, and that of one draw of the reference."""
        kernel = noise_driven(self.resolved(target, position).kernel)
        return (
            kernel.noise_shape(self.path(target).at(1.0), position),
            self.reference.noise_shape(target, position) if self.drawn_rungs else NoiseShape(),
        )

    def move_rung(
        self, kernel: Any, noise: Noise, target: Target, beta: Array, state: Any
    ) -> tuple[Any, Info]:
        """One step of an inner kernel, from a state that may come from another temperature."""
        path = self.path(target)
        state, info = noise_driven(kernel).move(noise, path.at(beta), path.moved(beta, state))
        return path.completed(kernel, beta, state), info

    def draw_rung(self, noise: Noise, target: Target, state: Any) -> tuple[Any, Info]:
        """A new state at `beta = 0`. A draw that the reference itself rules out is a fault."""
        position = self.reference.sample(noise, target, state.position)
        kernel = self.resolved(target, position).kernel
        drawn = kernel.init(self.path(target).at(0.0), position)
        is_sound = jnp.isfinite(drawn.log_density)
        is_blamed = ~is_sound & self.reference.is_users
        info = Info(
            faults=jnp.where(is_blamed, jnp.int32(Fault.BAD_DRAW), 0),
            num_gradients=None if drawn.gradient is None else jnp.int32(1),
        )
        return select(is_sound, drawn, state), info


def cold_info(cold: Info, everywhere: Info) -> Info:
    """What a step reports, from the cold rung's `Info` and the totals over all rungs."""
    faults = None if everywhere.faults is None else everywhere.faults & _FAULTS_OF_ANY_RUNG
    found = totals(cold.replace(num_gradients=None), Info(faults=faults))
    return Info(cold.acceptance_rate, num_gradients=everywhere.num_gradients, **found)
