"""What the kernels share whose members all follow the user's target."""

from typing import ClassVar

from jaxmc.core.arrays import PyTree
from jaxmc.core.checks import count
from jaxmc.core.errors import SamplingError
from jaxmc.core.kernel import Kernel
from jaxmc.core.layered import Ensemble, Members, plain
from jaxmc.core.struct import static
from jaxmc.core.target import Target

# Of one chain's members together. By default that allows about 1,400 dimensions.
MAX_NUMBERS = 2**22


class Population(Ensemble):
    """Members that each follow the target. `members` is a `Point` with one more axis."""


class PopulationKernel(Kernel):
    """A kernel that leaves the product of the target over its members invariant.

    Attributes:
        members: Their number in each chain. `None` is that of a `Members` start, or else
            `2 d + 32`.
    """

    members: int | None = static(default=None, kw_only=True)

    takes_extended: ClassVar[bool] = True
    least_members: ClassVar[int] = 1

    def validate(self) -> None:
        if self.members is not None:
            count("members", self.members, self.least_members)

    def conform_one(self, target: Target, position: PyTree) -> PyTree:
        """`conform`, for one member."""
        raise NotImplementedError

    def conform(self, target: Target, position: PyTree) -> PyTree:
        if isinstance(position, Members):
            position = position.conformed(lambda x: self.conform_one(target, x))
        else:
            position = self.conform_one(target, position)
        members, size = self.sizes(target, position)
        name = type(self).__name__
        if isinstance(position, Members) and position.size != members:
            raise SamplingError(f"{name} has {members} members, but Members has {position.size}.")
        if members < self.least_members:
            raise SamplingError(f"{name} needs at least {self.least_members} members.")
        if members * size > MAX_NUMBERS:
            raise SamplingError(
                f"{members:,} members in {size:,} dimensions are past the limit of "
                f"{MAX_NUMBERS:,} numbers in a population. In many dimensions use NUTS."
            )
        return position

    def sizes(self, target: Target, position: PyTree) -> tuple[int, int]:
        """The number of members, and the dimension."""
        size = sum(target.space(plain(position)).sizes)
        default = position.size if isinstance(position, Members) else 2 * size + 32
        return self.members or default, size
