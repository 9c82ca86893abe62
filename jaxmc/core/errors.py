"""The error and the warning that a run can end with."""

from typing import Any


class SamplingError(ValueError):
    """A run that cannot be right.

    Attributes:
        result: The invalid `Result`, if the run got as far as drawing.
    """

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


class SamplingWarning(UserWarning):
    """A run that finished but is doubtful. `Result.problems` has the same findings."""
