"""The base of targets whose density changes during a run, by a temperature or by a bias."""

from typing import Any

from jaxmc.core.arrays import Array, PyTree
from jaxmc.core.errors import SamplingError
from jaxmc.core.kernel import Kernel
from jaxmc.core.target import Point, Target


class Reweighted(Target):
    """A cheap function of costly terms. Points keep the terms, so a change costs no density call.

    Attributes:
        function: The user's target. `args` and `constraints` must be its own.
    """

    function: Target

    def terms(self, position: PyTree) -> PyTree:
        """The costly half."""
        raise NotImplementedError

    def combine(self, terms: PyTree) -> Array:
        """The log density at these terms."""
        raise NotImplementedError

    def refreshed(self, point: Point) -> Point:
        """A point that was evaluated under other weights, as it is under these."""
        return point.replace(log_density=self.combine(point.terms))

    def with_terms(self, position: PyTree) -> tuple[Array, PyTree]:
        terms = self.terms(position)
        return self.combine(terms), terms

    def __call__(self, position: PyTree) -> Array:
        return self.with_terms(position)[0]

    def whole(self, position: PyTree) -> PyTree:
        return self.function.whole(position)

    def completed(self, kernel: Kernel, state: Any) -> Any:
        """The state after a step, with its terms again if a user's kernel has dropped them."""
        return kernel.init(self, state.position) if state.terms is None else state


def require_general(kernel: Any, wrapper: Any) -> None:
    """Raise unless `kernel` is a `Kernel` that is right for whatever density it is handed."""
    name = type(wrapper).__name__
    if not isinstance(kernel, Kernel):
        raise ValueError(f"{name} takes a kernel as its first argument; got {kernel!r}.")
    kernel.validate()
    for atom in kernel.atoms():
        if atom.kernel.knows_target:
            raise SamplingError(
                f"{name} changes the density, and {type(atom.kernel).__name__} would go on drawing "
                "from the unchanged one. Use a kernel that reads the density, such as RandomWalk, "
                "NUTS or Enumerate, in its place."
            )
