"""Statistical tests of a kernel, with an exact bound on their false-alarm rate."""

from jaxmc.testing.comparison import Verdict
from jaxmc.testing.conditionals import check_conditionals
from jaxmc.testing.invariance import check_invariance

__all__ = ["Verdict", "check_conditionals", "check_invariance"]
