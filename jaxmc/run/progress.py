"""The progress bar."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

# With `progress=None`, a run shorter than this many seconds shows nothing.
_QUIET_SECONDS = 3.0


@contextlib.contextmanager
def progress_bar(wanted: bool | None, steps: int) -> Iterator[Callable[[int], Any]]:
    """Yields the function that counts finished steps."""
    if not (_is_watched() if wanted is None else wanted):
        yield lambda steps: None
        return
    from tqdm.auto import tqdm

    delay = 0 if wanted else _QUIET_SECONDS
    with tqdm(total=steps, desc="jaxmc", unit="step", delay=delay, leave=bool(wanted)) as bar:
        yield bar.update


def _is_watched() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
