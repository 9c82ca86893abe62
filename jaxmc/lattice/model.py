"""What the lattice models share, and what their kernels ask of them."""

import functools
from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any, ClassVar, NamedTuple, Self

import jax.numpy as jnp
import numpy as np

from jaxmc.core.arrays import Array, PyTree, Scalar, is_traced, namespace
from jaxmc.core.errors import SamplingError
from jaxmc.core.position import as_arrays, precision
from jaxmc.core.target import Target
from jaxmc.lattice.geometry import Geometry, total
from jaxmc.lattice.grid import Grid

# Given a value for a site, the sum of the bond terms that it would have there.
Bonds = Callable[[Any], Array]


class Sums(NamedTuple):
    """A model's sufficient statistics, or a change in them. They are integers where they can be.

    Attributes:
        bonds: The bond sum.
        sites: The sum of the site terms. If each site has its own tilt, the terms include it.
    """

    bonds: Array
    sites: Array


class LatticeModel(Target):
    """A target whose log density is `strength * bond_sum + sum(tilt * site_term(x))`.

    Attributes:
        geometry: Its sites and bonds.
        couplings: Each bond's factor in `bond_sum`, or `None` for ones.
    """

    function: ClassVar[None] = None  # type: ignore[misc]
    args: ClassVar[tuple[()]] = ()  # type: ignore[misc]
    constraints: ClassVar[None] = None  # type: ignore[misc]
    _: KW_ONLY
    geometry: Geometry
    couplings: Any

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of a position."""
        return self.geometry.shape

    @property
    def size(self) -> int:
        """The number of sites."""
        return self.geometry.size

    @property
    def strength(self) -> Scalar:
        """The factor of `bond_sum` in the log density."""
        raise NotImplementedError

    @property
    def tilt(self) -> Any:
        """The factor of `site_term` in the log density: a scalar, or one for each site."""
        raise NotImplementedError

    @property
    def domain(self) -> str:
        """What a site may hold, in words."""
        raise NotImplementedError

    @property
    def log_count(self) -> float | None:
        """The log of the number of states, or `None` if it is not finite."""
        raise NotImplementedError

    @property
    def is_discrete(self) -> bool:
        return self.log_count is not None

    def scaled(self, factor: Scalar) -> Self:
        """The model whose log density is `factor` times this one's. It may be traced, and 0."""
        raise NotImplementedError

    def allows(self, values: Any) -> Any:
        """Which values a site may hold."""
        raise NotImplementedError

    @staticmethod
    def pair(first: Any, second: Any) -> Array:
        """The term of a bond between two values."""
        raise NotImplementedError

    @staticmethod
    def site_term(values: Array) -> Array:
        """The term of each site by itself."""
        raise NotImplementedError

    def redraw(self, uniform: Array, bonds: Bonds, tilt: Any) -> Array:
        """A value for each site, from its law given its neighbours."""
        raise NotImplementedError

    def log_conditional(self, values: Array, bonds: Bonds) -> Array:
        """The log probability of each site's value, given its neighbours."""
        raise NotImplementedError

    def propose(self, uniform: Array, values: Array) -> Array:
        """Another value for each site, from a symmetric proposal."""
        raise NotImplementedError

    def measure(self, position: Array) -> dict[str, Array]:
        """The few numbers that sum up a position. It is meant for `record=`."""
        raise NotImplementedError

    def __call__(self, position: PyTree) -> Array:
        """The log density. It is `-inf` if a site holds a value that it may not."""
        position = self._shaped(position, batched=False)
        value = self.log_weight(self.sums(position), position)
        return jnp.where(self._is_allowed(position), value, -jnp.inf)

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed. Code for any target may pass on its empty `args`."""
        args, constraints = changes.pop("args", ()), changes.pop("constraints", None)
        if args or constraints is not None:
            raise ValueError(f"{type(self).__name__} takes neither args nor constraints.")
        return super().replace(**changes)

    def default_kernel(self) -> Any:
        from jaxmc.lattice.sweeps import HeatBath  # which imports this module

        return HeatBath()

    def kernel_under_bias(self, by: Any) -> Any:
        """The default kernel of a flat-histogram method that bins by `by`, if the model has one."""
        from jaxmc.lattice.flat import kernel_under_bias  # which imports this module

        return kernel_under_bias(self, by)

    def digest(self, position: Array) -> dict[str, Array]:
        """What `sample` judges a run of whole lattices by, in place of every site."""
        return self.measure(position)

    def bond_sum(self, position: Array) -> Array:
        """The sum of the bond terms, times their couplings. Leading axes are kept."""
        return self.geometry.bond_sum(self.pair, self._shaped(position), self.couplings)

    def sums(self, position: Array) -> Sums:
        """The statistics that `log_weight` needs."""
        return Sums(self.bond_sum(position), self._site_sum(position))

    def log_weight(self, sums: Sums, position: Any) -> Array:
        """The log density at these statistics, in the precision for `position.dtype`."""
        dtype = precision(np.zeros((), position.dtype))
        bonds, sites = (x.astype(dtype) for x in sums)
        value = self.strength * bonds + (sites if jnp.ndim(self.tilt) else self.tilt * sites)
        return value.astype(dtype)

    def log_pseudo_likelihood(self, position: Array) -> Array:
        """The sum of the log probabilities of each site given its neighbours (Besag, 1975)."""
        position = self._shaped(position, batched=False)

        def add(colour: Any, mask: Array, value: Array) -> Array:
            terms = self.log_conditional(position, self.bonds_of(colour, position))
            return value + jnp.where(mask, terms, 0).sum().astype(value.dtype)

        value = self.geometry.by_colour(add, jnp.zeros((), precision(position)))
        return jnp.where(self._is_allowed(position), value, -jnp.inf)

    def log_density_of(self, state: Any) -> Array:
        """The log density at the state of any lattice kernel, which a `scaled` copy may have made.

        A state that keeps its sums is not unpacked.
        """
        if not hasattr(state, "sums"):
            return self(state.position)
        sums = state.sums
        if jnp.ndim(self.tilt):
            sums = sums._replace(sites=self._site_sum(state.position))
        return unless_spoilt(self.log_weight(sums, state), state)

    def change(self, position: Array, site: Array, value: Array) -> Sums:
        """How `sums` change if one site takes another value. Only its neighbours are read.

        `log_weight` of the result is the change in the log density.

        Args:
            position: The values of all sites.
            site: The site's number, in row-major order.
            value: Its new value.
        """
        position, site = jnp.asarray(position), jnp.asarray(site, jnp.int32)
        old, bonds = position.ravel()[site], self.bonds_at(site, position)
        sites = self.site_term(jnp.asarray(value, old.dtype)) - self.site_term(old)
        return Sums(
            bonds(value) - bonds(old), sites * self.tilt_at(site) if jnp.ndim(self.tilt) else sites
        )

    def bonds_at(self, site: Array, position: Array) -> Bonds:
        """The `Bonds` of one site."""
        around = functools.partial(self.geometry.around_site, site, self.pair)
        return lambda own: around(own, position, self.couplings)

    def bonds_of(self, colour: Any, position: Array) -> Bonds:
        """The `Bonds` of all sites of one colour."""
        return lambda own: self.geometry.around(colour, self.pair, own, position, self.couplings)

    def tilt_at(self, site: Array) -> Any:
        """The tilt of one site."""
        return jnp.ravel(self.tilt)[site] if jnp.ndim(self.tilt) else self.tilt

    def conform(self, position: PyTree) -> Array:
        """A start as an array. Raises `SamplingError` if it is not a state of this model."""
        position = as_arrays(self._shaped(position, batched=False, convert=False))
        if not is_traced(position) and not (allowed := self.allows(position)).all():
            site = np.unravel_index(allowed.argmin(), self.shape)
            raise SamplingError(
                f"Every site of {type(self).__name__} must hold {self.domain}, but the start has "
                f"{position[site]} at {list(map(int, site))}."
            )
        return position

    def _is_allowed(self, position: Array) -> Array:
        return self.allows(position).all()

    def _site_sum(self, position: Array) -> Array:
        terms = self.site_term(position)
        return total(terms * self.tilt if jnp.ndim(self.tilt) else terms, len(self.shape))

    def _shaped(self, position: Any, batched: bool = True, convert: bool = True) -> Array:
        if isinstance(position, list | tuple):
            position = namespace(position).asarray(position)
        shape = getattr(position, "shape", None)
        if shape is None or (shape[-len(self.shape) :] if batched else shape) != self.shape:
            got = f"a {type(position).__name__}" if shape is None else f"shape {shape}"
            hint = " Wrap one start for each chain in PerChain." * ((shape or ())[1:] == self.shape)
            raise SamplingError(
                f"A position of this {type(self).__name__} is an array of shape {self.shape}; "
                f"got {got}.{hint}"
            )
        return jnp.asarray(position) if convert else position


def unless_spoilt(log_density: Array, before: Any) -> Array:
    """A chain that started from no state of its model keeps the log density that says so."""
    return jnp.where(jnp.isfinite(before.log_density), log_density, before.log_density)


def geometry_of(shape: Any, periodic: Any) -> Geometry:
    """A model's geometry from its user's arguments."""
    return shape if isinstance(shape, Geometry) else Grid.of(shape, periodic)


def parameter(name: str, value: Any, *shapes: tuple[int, ...]) -> Any:
    """A real, finite parameter of one of these shapes; without any, a scalar."""
    array = (
        value if is_traced(value) and hasattr(value, "dtype") else namespace(value).asarray(value)
    )
    if array.dtype.kind not in "iuf":
        raise ValueError(f"{name} must be real; got {value!r:.80}.")
    if array.shape not in (shapes or [()]):
        wanted = " or ".join(f"of shape {x}" if x else "a scalar" for x in shapes or [()])
        raise ValueError(
            f"{name} must be {wanted}; got shape {array.shape}. For many models, use jax.vmap."
        )
    if is_traced(array):
        return array if array.dtype.kind == "f" else array.astype(float)
    if not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite; got {value!r:.80}.")
    return array.astype(jnp.result_type(float)) if array.ndim else float(array)


def as_model(target: Any, kernel: Any) -> LatticeModel:
    """The target of a kernel that relies on a lattice model's form."""
    kind = type(target)
    if not isinstance(target, LatticeModel):
        given = "a plain log density" if kind is Target else f"a {kind.__name__}"
    elif kind.__call__ is not LatticeModel.__call__ or kind.logdensity is not Target.logdensity:
        given = f"{kind.__name__}, which overrides the log density"
    else:
        return target
    raise SamplingError(
        f"{type(kernel).__name__} works from a model's bonds and never calls the log density, so "
        f"its target must be a model from jaxmc.lattice itself; got {given}. For any other "
        "target use a general kernel, such as MetropolisHastings."
    )
