"""The base of the lattice kernels."""

from typing import Any

from jaxmc.core.arrays import Array, PyTree
from jaxmc.core.cache import Cache
from jaxmc.core.info import Info
from jaxmc.core.kernel import Kernel
from jaxmc.core.target import Point, Target
from jaxmc.lattice.model import LatticeModel, as_model, unless_spoilt


class LatticeKernel(Kernel):
    """A kernel that decides from a model's bonds, and never from its total log density."""

    @property
    def cache(self) -> Cache:
        return Cache.POSITION

    def conform(self, target: Target, position: PyTree) -> PyTree:
        return as_model(target, self).conform(position)

    def adopt(self, target: Target, point: Point) -> Any:
        return point


def arrived(model: LatticeModel, position: Array, before: Point) -> tuple[Point, Info]:
    """The outcome of a step to this position."""
    value = unless_spoilt(model.log_weight(model.sums(position), position), before)
    return Point(position, value), Info(log_density=value)
