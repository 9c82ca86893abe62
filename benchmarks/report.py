"""Timing and Markdown tables."""

import itertools
import time

import numpy as np


def timed(function, *args):
    began = time.perf_counter()
    value = function(*args)
    return time.perf_counter() - began, value


def best_time(function, *args, repeats=2):
    """The shortest time and the value, after one call that compiles."""
    function(*args)
    return min((timed(function, *args) for _ in range(repeats)), key=lambda pair: pair[0])


def geometric_mean(values):
    return float(np.exp(np.mean(np.log(values))))


def table(title, header, rows):
    """Print Markdown. The rows of a generator appear as they are measured."""

    def cell(value):
        if not isinstance(value, float | np.floating):
            return str(value)
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

    print(f"\n{title}\n")
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(map(cell, row)) + " |", flush=True)
