"""States that hold other kernels' states, and the positions that they start from."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxmc.core.arrays import Array, PyTree, is_traced, namespace, take
from jaxmc.core.errors import SamplingError
from jaxmc.core.position import as_stack
from jaxmc.core.struct import Struct


class Extended(Struct):
    """A start that holds more than one position of the user's, such as a population."""

    @property
    def stacked(self) -> PyTree:
        """The user's positions in it, on a first axis."""
        raise NotImplementedError


class Members(Extended):
    """An exact start for each rung, member or walker of one chain.

    Attributes:
        positions: A position whose leaves have one more axis in front. Rungs go from hot to cold.
    """

    positions: PyTree

    @property
    def stacked(self) -> PyTree:
        return self.positions

    @property
    def size(self) -> int:
        return len(jax.tree.leaves(self.positions)[0])

    def conformed(self, conform: Callable[[PyTree], PyTree]) -> "Members":
        """The members in the dtypes that `conform` gives to one position."""
        given = as_stack(self.positions, "Members", "member")
        like = conform(take(given, 0))
        return Members(jax.tree.map(lambda x, one: x.astype(one.dtype), given, like))


def plain(position: PyTree) -> PyTree:
    """One position of the user's, from a start that may be `Extended`."""
    if not isinstance(position, Extended):
        return position
    return jax.tree.map(lambda x: x[-1], position.stacked)


class Layered(Struct):
    """A state around other states. It reads like the one that it shows.

    Its properties also work on the states of several chains, with those axes in front.
    """

    @property
    def shown(self) -> Any:
        """The inner state whose position is the draw."""
        raise NotImplementedError

    @property
    def start(self) -> PyTree:
        """What `init` takes to make this state again, as far as a position can."""
        return self.position

    @property
    def log_weight(self) -> Any:
        """The log of the draw's weight, or of each member's in a population. `None` if equal."""
        return None

    @property
    def position(self) -> PyTree:
        return self.shown.position

    @property
    def log_density(self) -> Array:
        return self.shown.log_density

    @property
    def coordinates(self) -> Any:
        return self.shown.coordinates

    @property
    def gradient(self) -> Any:
        return self.shown.gradient


class Ensemble(Layered):
    """Coupled states, which count as one chain. It shows the last.

    Attributes:
        members: The states, on one axis after those of the chains.
    """

    members: Any

    # Whether every member follows the user's target, up to its weight, so that all are kept.
    is_pooled: ClassVar[bool] = True

    @property
    def size(self) -> int:
        return self.members.log_density.shape[-1]

    @property
    def shown(self) -> Any:
        index = (slice(None),) * (np.ndim(self.members.log_density) - 1) + (-1,)
        return jax.tree.map(lambda x: x[index], self.members)

    @property
    def start(self) -> Members:
        return Members(self.members.position)

    @property
    def log_density(self) -> Array:
        """That of the last member, unless another's is not finite."""
        values = self.members.log_density
        xp = namespace(values)
        values = values if is_traced(values) else np.asarray(values)
        spoilt = xp.where(xp.isfinite(values), 0, values).min(-1)
        return xp.where(xp.isfinite(spoilt), values[..., -1], spoilt)


def start_of(state: Any) -> PyTree:
    """The position of any state, in the form that `init` and `noise_shape` take."""
    return state.start if isinstance(state, Layered) else state.position


def pooled_members(states: Any) -> int | None:
    """How many draws one step of one chain gives, if these states are populations."""
    return states.size if isinstance(states, Ensemble) and states.is_pooled else None


def copies(position: PyTree, count: int) -> PyTree:
    """The positions of `count` members: those given, or else one position repeated."""
    if not isinstance(position, Members):
        return jax.tree.map(lambda x: jnp.broadcast_to(x, (count, *jnp.shape(x))), position)
    if position.size != count:
        raise SamplingError(f"The kernel has {count} members, but Members has {position.size}.")
    return position.positions
