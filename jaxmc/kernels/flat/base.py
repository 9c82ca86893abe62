"""What the flat-histogram kernels share: walkers, their step, and their draws' weights."""

from dataclasses import KW_ONLY
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.core.arrays import AnyArray, Array, PyTree, is_traced, namespace
from jaxmc.core.cache import Cache
from jaxmc.core.checks import count, require
from jaxmc.core.errors import Problem, SamplingError
from jaxmc.core.info import Fault, Info
from jaxmc.core.kernel import Kernel
from jaxmc.core.layered import Ensemble, Members, copies, plain
from jaxmc.core.position import as_arrays, is_boolean, precision
from jaxmc.core.random import Noise, NoiseShape
from jaxmc.core.reweighted import require_general
from jaxmc.core.struct import static
from jaxmc.core.target import Target, TargetLike, as_target
from jaxmc.core.tuner import Tuner
from jaxmc.diagnostics.normalizers import log_total
from jaxmc.kernels.flat import report
from jaxmc.kernels.flat.biased import Biased, bin_value
from jaxmc.kernels.flat.crowd import Crowd, Each
from jaxmc.kernels.flat.learning import Learning
from jaxmc.kernels.gibbs.discrete import BitFlip
from jaxmc.kernels.metropolis.random_walk import RandomWalk
from jaxmc.tuning.flat import FlatTuner

_MAX_WALKERS = _MAX_BINS = 2**20
# Narrow bins lower the mean rate, and it is the long steps that lead into them.
_ACCEPTANCE = 0.2


class Walkers(Ensemble):
    """The state of one chain.

    Attributes:
        learning: The weights that its walkers share.
        notes: What their `Crowd` keeps.
        log_weights: Of each walker's position, under the bias that it was drawn with.
    """

    learning: Learning
    notes: Any
    log_weights: Array

    @property
    def log_weight(self) -> Array:
        return self.log_weights


class FlatHistogram(Kernel):
    """Walkers on the target times `exp(-log_constants[bin])`, who learn those from their visits.

    Every draw has a weight that undoes the bias, and `estimates["log_bin_mass"]` is the target's
    mass in each bin. A step costs one step of `kernel` for each walker, and a pass over the bins.

    Attributes:
        kernel: What moves a walker. `None` is `RandomWalk()`, or a lattice model's own updates.
        edges: `n` increasing numbers, which make `n + 1` bins `(low, high]`. Bins may be empty.
        by: The function of the position to bin by. `None` is the energy, `-logdensity`.
        walkers: How many share one set of weights. `None` is 4 to 64, by the dimension.
        log_constants: The weights to start from, one for each bin. A bin is visited in proportion
            to its mass over `exp` of its weight. `None` is zeros.
        frozen: Whether the weights stay as given, which makes an ordinary Markov chain.
    """

    kernel: Any = None
    _: KW_ONLY
    edges: Any
    by: Any = None
    walkers: int | None = static(default=None, kw_only=True)
    log_constants: Any = None
    frozen: bool = static(default=False, kw_only=True)

    takes_extended: ClassVar[bool] = True
    array_fields: ClassVar[tuple[str, ...]] = ("edges", "log_constants", "frequencies")

    def validate(self) -> None:
        if self.kernel is not None:
            _require_biasable(self.kernel, self)
        if np.ndim(self.edges) != 1 or not 0 < len(self.edges) < _MAX_BINS:
            raise ValueError(
                f"edges must be a list of 1 to {_MAX_BINS - 1:,} numbers; got shape "
                f"{np.shape(self.edges)}."
            )
        require("edges", self.edges, "numbers, and not NaN", lambda x: x == x)
        if not is_traced(self.edges):
            for i in np.flatnonzero(np.asarray(self.edges[1:] <= self.edges[:-1])):
                raise ValueError(
                    f"edges must be sorted and strictly increasing, but edges[{i}] is "
                    f"{self.edges[i]} and edges[{i + 1}] is {self.edges[i + 1]}."
                )
        if not (self.by is None or callable(self.by)):
            raise ValueError(f"by must be a function of the position; got {self.by!r}.")
        if self.walkers is not None:
            count("walkers", self.walkers, 1, _MAX_WALKERS)
        self._require_one_for_each_bin("log_constants", "finite", np.isfinite)

    def learned(self, learning: Learning, visits: Array) -> Learning:
        """The weights after a step that made these visits."""
        raise NotImplementedError

    def log_mass(self, learning: Learning) -> AnyArray:
        """The log of each bin's mass, up to a constant. Only bins that were seen are read."""
        raise NotImplementedError

    def wanted(self, learning: Learning) -> AnyArray:
        """How often each bin is visited if the weights are right."""
        return learning.live / learning.live.sum(-1, keepdims=True)

    def is_settled(self, learning: Learning) -> AnyArray:
        """Whether the rough search for the weights is over."""
        raise NotImplementedError

    def first_stage(self, per_step: int) -> Any:
        """`Learning.stage` at the start."""
        return 1.0

    def bias(self, log_constants: Array) -> Array:
        """What is subtracted from the log density in each bin."""
        return log_constants

    @property
    def bins(self) -> int:
        return len(self.edges) + 1

    @property
    def cache(self) -> Cache:
        return Cache.DENSITY if self.kernel is None else self.kernel.cache

    def resolved(self, target: Target, position: PyTree) -> Self:
        if self.kernel is not None and not isinstance(self.kernel, Crowd):
            return self
        if own := getattr(target, "kernel_under_bias", lambda by: None)(self.by):
            return self.replace(kernel=own)
        general = RandomWalk(target_acceptance=_ACCEPTANCE)
        return self.replace(kernel=BitFlip() if is_boolean(as_arrays(position)) else general)

    def tuner(self) -> Tuner:
        return FlatTuner.of(self)

    def conform(self, target: Target, position: PyTree) -> PyTree:
        if isinstance(position, Members):
            return position.conformed(lambda x: self.conform(target, x))
        biased = self._biased(target, jnp.zeros(self.bins))
        position = self._inner(target, position).conform(biased, position)
        if self.by is not None and not is_traced(position):
            value = bin_value(self.by, position)
            if not is_traced(value) and np.isnan(value):
                raise SamplingError("by returns NaN at the start, so the start is in no bin.")
        return position

    def init(self, target: TargetLike, position: PyTree) -> Any:
        target = as_target(target)
        position, kernel = self.conform(target, position), self._inner(target, position)
        crowd, walkers = self._crowd(target, position), self._walkers(target, position)
        log_constants = np.zeros(self.bins) if self.log_constants is None else self.log_constants
        log_constants, per_step = (
            jnp.asarray(log_constants, precision(position)),
            walkers * crowd.visits_each,
        )
        learning = Learning.first(
            log_constants, self.first_stage(per_step), per_step, crowd.visits_each
        )
        biased = self._biased(target, self.bias(log_constants))
        members = jax.vmap(lambda x: kernel.init(biased, x))(copies(position, walkers))
        notes, log_weights = crowd.first_notes(biased, members), biased.bias_of(members.terms.bin)
        return Walkers(members, learning.replace(bias=biased.bias), notes, log_weights)

    def noise_shape(self, target: Target, position: PyTree) -> NoiseShape:
        biased, crowd = self._biased(target, jnp.zeros(self.bins)), self._crowd(target, position)
        return crowd.noise_for(biased, plain(position), self._walkers(target, position))

    def move(self, noise: Noise, target: Target, state: Any) -> tuple[Any, Info]:
        before, crowd = state.learning, self._crowd(target, state.start)
        biased = self._biased(target, before.bias)
        is_calm = jnp.asarray(self.frozen or self.is_settled(before))
        members, notes, bins, info = crowd.move_all(
            noise, biased, state.members, state.notes, is_calm
        )
        histogram = jnp.zeros(self.bins + 1, jnp.int32).at[bins.ravel()].add(1, mode="clip")
        visits, log_weights = histogram[:-1], biased.bias_of(members.terms.bin)
        if self.frozen:
            learning = before.counted(visits)
        else:
            learning = self.learned(before, visits.astype(before.bias.dtype))
            # Weights from different steps and chains compare only if each bias is normalised.
            mass = jnp.where(learning.seen, self.log_mass(learning), -jnp.inf)
            log_weights += log_total(mass - before.bias) - log_total(mass)
            learning = learning.replace(bias=self.bias(learning.log_constants))
        faults = jnp.where(histogram[-1] > 0, jnp.int32(Fault.NAN_BIN), 0)
        info = info.replace(
            log_density=members.terms.log_density[-1],
            faults=faults if info.faults is None else faults | info.faults,
        )
        return Walkers(members, learning, notes, log_weights), info

    def estimates(self, target: Target, states: Any, info: Info) -> dict[str, Any]:
        learning, xp = states.learning, namespace(states)
        if self.frozen:
            mass, settled = learning.bias + xp.log(learning.visits.value), np.True_
            wanted = learning.visits.value / learning.visits.value.sum(-1, keepdims=True)
        else:
            mass, settled = self.log_mass(learning), self.is_settled(learning).all()
            wanted = self.wanted(learning)
        mass = xp.where(learning.seen, mass, -xp.inf)
        mass = self._crowd(target, states.start).refined(target, states.notes, mass)
        return report.pooled(mass, learning, wanted) | {"is_settled": settled}

    def findings(self, estimates: dict[str, Any]) -> list[Problem]:
        return list(report.findings(estimates, np.asarray(self.edges)))

    def _inner(self, target: Target, position: PyTree) -> Kernel:
        if self.kernel is not None:
            return self.kernel
        # The choice must not depend on whether `init` and `step` see the target's numbers.
        return jax.eval_shape(lambda traced: self.resolved(traced, position).kernel, target)

    def _crowd(self, target: Target, position: PyTree) -> Crowd:
        kernel = self._inner(target, position)
        return kernel if isinstance(kernel, Crowd) else Each(kernel)

    def _walkers(self, target: Target, position: PyTree) -> int:
        if self.walkers is None and isinstance(position, Members):
            return position.size
        return self.walkers or self._crowd(target, position).default_walkers(position)

    def _biased(self, target: Target, bias: Array) -> Biased:
        return Biased(target, target.args, target.constraints, self.by, self.edges, bias)

    def _require_one_for_each_bin(self, name: str, wanted: str, test: Any) -> None:
        value = getattr(self, name)
        if value is not None and np.shape(value) != (self.bins,):
            raise ValueError(
                f"{name} must have one entry for each of the {self.bins} bins that "
                f"{self.bins - 1} edges make; got shape {np.shape(value)}."
            )
        require(name, value, wanted, test)


def _require_biasable(kernel: Any, wrapper: Kernel) -> None:
    require_general(kernel, wrapper)
    for inner in (atom.kernel for atom in kernel.atoms()):
        names = f"{type(inner).__name__} cannot run inside {type(wrapper).__name__}"
        if inner.takes_extended:
            raise SamplingError(f"{names}, which needs a kernel that moves one position.")
        if inner.cache == Cache.POSITION:
            raise SamplingError(
                f"{names}. A bias depends on a total that couples all sites, so a checkerboard "
                "sweep, a cluster move or any update from the bonds alone would be wrong under it. "
                "Leave the kernel at None, which updates one site at a time."
            )
