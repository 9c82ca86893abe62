"""The interface between a kernel's tuning and the runner's warm-up."""

import enum
from typing import Any, NamedTuple, Self

from jaxmc.core.arrays import Array, PyTree
from jaxmc.core.info import Info
from jaxmc.core.struct import Struct
from jaxmc.core.target import Point, Target


class Stage(enum.IntEnum):
    """What a window is for, in the order of a run."""

    ROUGH = 0  # the chains may be far from equilibrium, so steps should be cheap
    LAST_ROUGH = 1
    FIT = 2
    LAST_FIT = 3
    SETTLE = 4  # only the step size is still tuned
    SAMPLE = 5


class Window(NamedTuple):
    """A stretch of steps. Settings other than the step size change only between windows.

    Attributes:
        start: Its first step, counted from the start of the run.
        stop: One past its last step.
        thin: Steps for each row that is kept.
        stage: Its `Stage`.
    """

    start: Any
    stop: Any
    thin: Any
    stage: Any

    @property
    def rows(self) -> Any:
        return (self.stop - self.start + self.thin - 1) // self.thin


class Tuner(Struct):
    """The state of a warm-up. This base class tunes nothing.

    Methods see all chains at once, on the first axis, and return a new tuner.

    Attributes:
        kernel: The kernel with its current settings, frozen for the next step.
    """

    kernel: Any

    @property
    def rows(self) -> int:
        """How many rows of one window it can remember."""
        return 1

    @property
    def is_pooled(self) -> bool:
        """Whether one step of all chains shows enough to tune by, so that windows can be short."""
        return False

    @property
    def watches_steps(self) -> bool:
        """Whether it learns anything within a window."""
        own = type(self).after_step, type(self).after_row
        return own != (Tuner.after_step, Tuner.after_row)

    @property
    def missed_modes(self) -> Any:
        """Whether it saw a mode that its kernel does not jump to; `None` if it never looks."""
        return None

    @property
    def num_gradients(self) -> Any:
        """Gradient evaluations of its own, outside the kernel's steps."""
        return 0

    @property
    def extra_window(self) -> Window | None:
        """Untraced only: a window that it would like to have before the next planned one."""
        return None

    def as_part(self, same_structure: bool = False) -> Self:
        """The tuner for a kernel that is not alone in moving the chains.

        With `same_structure`, `after_window` must keep its pytree structure, as on a ladder.
        """
        return self

    def observe(self, target: Target, position: PyTree) -> Point:
        """For a part of a composite, what stands in for one chain's state in the methods below."""
        return Point(position, None)

    def default_length(self, states: Point) -> int:
        """The number of warm-up steps for `warmup=None`."""
        return 1000

    def begin(self, seed: Array, target: Target, states: Point, exact: bool) -> tuple[Self, PyTree]:
        """First settings, and where the chains start: at `states` if `exact`, else near them."""
        return self, states.position

    def entering(self, window: Window) -> Self:
        """The settings for some steps of this window."""
        return self

    def after_step(self, info: Info) -> Self:
        """Learn from one warm-up step. It should leave large arrays as they are."""
        return self

    def after_row(self, row: Array, target: Target, states: Point) -> Self:
        """Remember the states as this row of the window."""
        return self

    def after_window(self, target: Target, states: Point, window: Window) -> Self:
        """Learn from a window before `Stage.SETTLE`. Untraced, the structure may change."""
        return self

    def trimmed(self, positions: PyTree) -> tuple[Self, PyTree]:
        """Untraced only: the results of `begin`, without what it has found to be of no use."""
        return self, positions

    def finish(self, given: Any) -> Any:
        """The kernel as the user gave it, with the settings that were tuned filled in."""
        return given
