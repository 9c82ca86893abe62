"""The travelling salesman: short closed tours, and draws of tours at a temperature."""

from jaxmc.tours.model import Salesman
from jaxmc.tours.two_opt import TwoOpt, reverse_segment

__all__ = ["Salesman", "TwoOpt", "reverse_segment"]
