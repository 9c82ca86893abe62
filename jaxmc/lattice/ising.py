"""The Ising model, in the physicist's parameters and in the statistician's."""

import functools
import math
from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logit

from jaxmc.core.arrays import Array, PyTree, Scalar, is_traced
from jaxmc.core.position import precision
from jaxmc.lattice.geometry import Geometry, total
from jaxmc.lattice.grid import Grid
from jaxmc.lattice.model import Bonds, LatticeModel, geometry_of, parameter


class SpinModel(LatticeModel):
    """The base of the models on arrays of ±1."""

    @property
    def domain(self) -> str:
        return "-1 or +1"

    @property
    def log_count(self) -> float:
        return self.size * math.log(2)

    def allows(self, values: Any) -> Any:
        return abs(values) == 1

    @staticmethod
    def pair(first: Any, second: Any) -> Array:
        return jnp.asarray(first * second).astype(jnp.int32)

    @staticmethod
    def site_term(values: Array) -> Array:
        return values.astype(jnp.int32)

    def redraw(self, uniform: Array, bonds: Bonds, tilt: Any) -> Array:
        return jnp.where(logit(uniform) < 2 * (self.strength * bonds(1) + tilt), 1, -1)

    def log_conditional(self, values: Array, bonds: Bonds) -> Array:
        return jax.nn.log_sigmoid(2 * values * (self.strength * bonds(1) + self.tilt))

    def propose(self, uniform: Array, values: Array) -> Array:
        return -values

    def default_kernel(self) -> Any:
        has_field = is_traced(self._field) or bool(np.any(self._field))
        return super().default_kernel().replace(flip_all=has_field)

    def conform(self, position: PyTree) -> Array:
        spins = super().conform(position)
        return spins.astype(np.int8) if spins.dtype.kind in "bu" else spins

    def bond_sum(self, position: Array) -> Array:
        """The sum of `coupling * s_i * s_j` over bonds. Leading axes are kept.

        It is an integer unless the couplings are real, or there are 2³¹ bonds without 64-bit types.
        """
        if self.couplings is None and isinstance(self.geometry, Grid):
            return countable(_bond_sum, self.geometry)(self._shaped(position))
        return super().bond_sum(position)

    def spin_sum(self, spins: Array) -> Array:
        """The sum of the spins, as an integer. Leading axes are kept."""
        return countable(_spin_sum, len(self.shape))(self._shaped(spins))

    def magnetization(self, spins: Array) -> Array:
        """The mean spin. Leading axes are kept."""
        spins = self._shaped(spins)
        return self.spin_sum(spins).astype(precision(spins)) / float(self.size)

    def draw_exact(self, key: int | Array, max_sweeps: int | None = None) -> Array:
        """One exact draw, by coupling from the past (Propp and Wilson, 1996).

        It costs a few times the sweeps that the heat bath needs to forget its start, so it is
        hopeless well inside the ordered phase of a large lattice without a field. A small
        ferromagnet without a field is spared that: when it is cold, its clusters are coupled.

        Args:
            key: An integer seed or a JAX key.
            max_sweeps: How far back to go. `None` allows about ten seconds of work.

        Returns:
            `int32` spins. Under `jit` or `vmap` a failure cannot raise, and gives zeros, which no
            model accepts; `try_draw_exact` gives a flag as well.

        Raises:
            SamplingError: The chains did not coalesce.
        """
        from jaxmc.lattice import exact  # which imports this module

        return exact.checked(self, *exact.draw_spins(self, key, max_sweeps))

    def try_draw_exact(
        self, key: int | Array, max_sweeps: int | None = None
    ) -> tuple[Array, Array]:
        """`draw_exact`, and whether it succeeded. Keeping only the successes biases the draws."""
        from jaxmc.lattice import exact

        return exact.draw_spins(self, key, max_sweeps)[:2]

    @property
    def _field(self) -> Any:
        """The parameter that `tilt` is a multiple of."""
        return self.tilt

    def _is_allowed(self, position: Array) -> Array:
        return countable(_all_spins, None)(position)

    def _site_sum(self, position: Array) -> Array:
        return super()._site_sum(position) if jnp.ndim(self.tilt) else self.spin_sum(position)

    def _set_up(self, shape: Any, periodic: Any, couplings: Any) -> Geometry:
        geometry = geometry_of(shape, periodic)
        if couplings is not None and not (is_traced(couplings) and _is_int8(couplings, geometry)):
            couplings = parameter("couplings", couplings, geometry.bond_shape)
            if not is_traced(couplings) and self.allows(couplings).all():
                couplings = couplings.astype(np.int8)
        self.__dict__.update(geometry=geometry, couplings=couplings)
        return geometry


class Ising(SpinModel):
    """Spins of ±1 with weight `exp(beta * (bond_sum + field * spin_sum))` (Ising, 1925).

    Args:
        shape: The sides of a grid in one, two or three dimensions, or a `Graph`.
        beta: The inverse temperature. A negative one makes an antiferromagnet.
        field: A scalar, or one value for each site.
        periodic: Whether the grid wraps around; a tuple says so for each axis.
        couplings: Each bond's factor in `bond_sum`: `[axis, *shape]` on a grid, for the bond from
            a site to the next along that axis, and `[bond]` on a `Graph`. If they are traced,
            the dtype `int8` declares that all are ±1, which lets them be packed.
    """

    _: KW_ONLY
    beta: Scalar
    field: Any

    def __init__(
        self,
        shape: Any,
        beta: Scalar,
        field: Any = 0.0,
        periodic: bool | tuple[bool, ...] = True,
        *,
        couplings: Any = None,
    ) -> None:
        sites = self._set_up(shape, periodic, couplings).shape
        self.__dict__.update(beta=parameter("beta", beta))
        self.__dict__.update(field=parameter("field", field, (), sites))

    @property
    def strength(self) -> Scalar:
        return self.beta

    @property
    def tilt(self) -> Any:
        return self.beta * self.field

    @property
    def _field(self) -> Any:
        return self.field

    def scaled(self, factor: Scalar) -> Self:
        return self.replace(beta=factor * self.beta)

    def energy(self, spins: Array) -> Array:
        """`-(bond_sum + field * spin_sum)`, for each site. Leading axes are kept."""
        spins = self._shaped(spins)
        weight = self.replace(beta=1.0)
        return -weight.log_weight(weight.sums(spins), spins) / float(self.size)

    def measure(self, position: Array) -> dict[str, Array]:
        """The energy for each site and the absolute mean spin, which `observables` takes."""
        return {
            "energy": self.energy(position),
            "abs_magnetization": jnp.abs(self.magnetization(position)),
        }


class Autologistic(SpinModel):
    """Spins of ±1 with weight `exp(alpha * spin_sum + beta * bond_sum)` (Besag, 1974).

    It is `Ising` with the field `alpha / beta`, and takes the same `shape`, `periodic` and
    `couplings`. `alpha` is a scalar, or one value for each site.
    """

    _: KW_ONLY
    alpha: Any
    beta: Scalar

    def __init__(
        self,
        shape: Any,
        alpha: Any,
        beta: Scalar,
        periodic: bool | tuple[bool, ...] = True,
        *,
        couplings: Any = None,
    ) -> None:
        sites = self._set_up(shape, periodic, couplings).shape
        self.__dict__.update(alpha=parameter("alpha", alpha, (), sites))
        self.__dict__.update(beta=parameter("beta", beta))

    @property
    def strength(self) -> Scalar:
        return self.beta

    @property
    def tilt(self) -> Any:
        return self.alpha

    def scaled(self, factor: Scalar) -> Self:
        return self.replace(alpha=factor * self.alpha, beta=factor * self.beta)

    def measure(self, position: Array) -> dict[str, Array]:
        """The bond sum and the absolute mean spin."""
        return {
            "bond_sum": self.bond_sum(position),
            "abs_magnetization": jnp.abs(self.magnetization(position)),
        }


@functools.cache
def countable(statistic: Callable[[Any, Array], Array], setting: Any) -> Any:
    """A statistic as a named call, which a state that has counted it can stand in for."""

    def call(spins: Array) -> Array:
        return statistic(setting, spins)

    call.__name__ = f"jaxmc.lattice.{statistic.__name__}({setting})"
    return jax.jit(call)


def counted(grid: Grid, bond_sum: Array | None, spin_sum: Array) -> dict[str, Any]:
    """The values of the `countable` calls at a state with these sums, by name."""
    calls = {
        countable(_bond_sum, grid): bond_sum,
        countable(_spin_sum, len(grid.shape)): spin_sum,
        countable(_all_spins, None): True,
    }
    return {call.__name__: value for call, value in calls.items() if value is not None}


def _bond_sum(grid: Grid, spins: Array) -> Array:
    return grid.bond_sum(SpinModel.pair, spins, None)


def _spin_sum(axes: int, spins: Array) -> Array:
    return total(SpinModel.site_term(spins), axes)


def _all_spins(_: None, values: Array) -> Array:
    return (jnp.abs(values) == 1).all()


def _is_int8(couplings: Any, geometry: Geometry) -> bool:
    return jnp.shape(couplings) == geometry.bond_shape and jnp.result_type(couplings) == jnp.int8
