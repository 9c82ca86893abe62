"""What a call of `sample` asks for, besides its key, target, start and kernel."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

from jaxmc.core.arrays import PyTree
from jaxmc.core.checks import count

_MAX_STEPS = 2**31 - 2**20


@dataclasses.dataclass(frozen=True)
class Request:
    """The options of `sample` of the same names, checked."""

    warmup: int | None
    draws: int
    thin: int = 1
    record: Callable[[PyTree], PyTree] | None = None
    progress: bool | None = None
    checkpoint: Any = None
    stream: bool = False
    mesh: Any = None
    backend: str | None = None
    is_default: bool = False  # whether the kernel was left to `sample`, so warm-up may change it
    follows_pilot: bool = False  # whether the starts are where another run ended

    def __post_init__(self) -> None:
        for name, least in (("draws", 1), ("thin", 1), ("warmup", 0)):
            if name != "warmup" or self.warmup is not None:
                object.__setattr__(self, name, count(name, getattr(self, name), least))
        if not (self.record is None or callable(self.record)):
            raise ValueError(f"record must be a function of the position; got {self.record!r}.")
        if self.draws * self.thin + (self.warmup or 0) > _MAX_STEPS:
            raise ValueError(f"warmup + draws * thin must be at most {_MAX_STEPS:,} steps.")
        if not isinstance(self.checkpoint, str | os.PathLike | None) or self.checkpoint == "":
            raise ValueError(f"checkpoint must be a directory's path; got {self.checkpoint!r}.")
        if self.stream not in (True, False):
            raise ValueError(f"stream must be True or False; got {self.stream!r}.")
        if self.backend not in (None, "xla", "fused"):
            raise ValueError(f"backend must be None, 'xla' or 'fused'; got {self.backend!r}.")

    def replace(self, **changes: Any) -> "Request":
        """A copy with some options changed."""
        return dataclasses.replace(self, **changes)
