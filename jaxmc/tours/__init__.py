"""The travelling salesman: short closed tours, and draws of tours at a temperature."""

from jaxmc.tours.insertion import build_order
from jaxmc.tours.ladder import BuildUp
from jaxmc.tours.model import Salesman
from jaxmc.tours.solve import Tour, solve
from jaxmc.tours.tsplib import Instance, read_tsplib
from jaxmc.tours.two_opt import TwoOpt, reverse_segment

__all__ = [
    "BuildUp",
    "Instance",
    "Salesman",
    "Tour",
    "TwoOpt",
    "build_order",
    "read_tsplib",
    "reverse_segment",
    "solve",
]
