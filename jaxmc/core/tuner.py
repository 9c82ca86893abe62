"""The interface between a kernel's tuning and the runner's warm-up."""

from typing import Any, NamedTuple, Self

from jaxmc.core.arrays import Array, PyTree
from jaxmc.core.info import Info
from jaxmc.core.struct import Struct
from jaxmc.core.target import Point, Target


class Window(NamedTuple):
    """A stretch of steps. Settings other than the step size change only between windows.

    Attributes:
        start: Its first step, counted from the start of the run.
        stop: One past its last step.
        thin: Steps for each row that is kept.
        tuning: Whether it is part of warm-up.
        refit: Whether the tuner learns from its rows when it ends.
        rough: Whether the chains may still be far from equilibrium after it.
    """

    start: Any
    stop: Any
    thin: Any
    tuning: Any = True
    refit: Any = True
    rough: Any = False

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
    def num_gradients(self) -> Any:
        """Gradient evaluations of its own, outside the kernel's steps."""
        return 0

    def default_length(self, states: Point) -> int:
        """The number of warm-up steps for `warmup=None`."""
        return 1000

    def begin(self, seed: Array, target: Target, states: Point, exact: bool) -> tuple[Self, PyTree]:
        """First settings, and where the chains start: at `states` if `exact`, else near them."""
        return self, states.position

    def after_step(self, info: Info) -> Self:
        return self

    def after_row(self, row: Array, states: Point) -> Self:
        return self

    def after_window(self, target: Target, states: Point, window: Window) -> Self:
        return self

    def wants_survey(self, target: Target, states: Point, window: Window) -> bool:
        """Untraced only: whether this window shows structure that `after_survey` could learn."""
        return False

    def for_survey(self) -> Self:
        """Settings for an extra window of `rows` cheap steps."""
        return self

    def after_survey(self, target: Target, states: Point, window: Window) -> Self:
        """Untraced only: as `after_window`, but the kernel's structure may change."""
        return self

    def finish(self, given: Any) -> Any:
        """The kernel as the user gave it, with the settings that were tuned filled in."""
        return given
