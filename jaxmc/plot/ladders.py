"""How well a ladder of temperatures carries states from end to end."""

import numpy as np

from jaxmc.plot.canvas import Axes, canvas, draw_chains, estimate, first_of
from jaxmc.run.result import Result

_ANY_LADDER = "a tempering kernel"


def ladder(result: Result, ax: Axes | None = None) -> Axes:
    """The swap rate between rungs, or each rung's share of one chain's steps. Even is best."""
    name, heights = first_of(result, result.estimates, ("swap_rates", "rung_shares"), _ANY_LADDER)
    betas, ax = estimate(result, "betas", _ANY_LADDER), canvas(ax)
    if name == "swap_rates":
        ax.bar(np.arange(len(heights)) + 0.5, heights, 0.9)
        ax.set(ylabel="swap rate", ylim=(0, 1))
    else:
        ax.bar(np.arange(len(heights)), heights, 0.9)
        ax.axhline(1 / len(heights), color="black", linestyle="--", linewidth=1)
        ax.set_ylabel("share of steps")
    rungs = np.unique(np.linspace(0, len(betas) - 1, 9).round().astype(int))
    ax.set_xticks(rungs, [f"{beta:.2g}" for beta in betas[rungs]])
    ax.set_xlabel("beta of the rung, hot to cold")
    return ax


def round_trips(result: Result, ax: Axes | None = None) -> Axes:
    """Each chain's running count of passages along the ladder. A flat stretch is a stall."""
    name, counts = first_of(result, result.info.extras, ("round_trips", "crossings"), _ANY_LADDER)
    draw_chains(ax := canvas(ax), counts - counts[:, :1])
    ax.set_ylabel(name.replace("_", " "))
    return ax


def rungs(result: Result, ax: Axes | None = None, chain: int = 0) -> Axes:
    """The rung of one chain at each draw, where a chain stands on one rung at a time."""
    path = first_of(result, result.info.extras, ("rung",), "SimulatedTempering or its like")[1]
    draw_chains(ax := canvas(ax), path[chain][None], drawstyle="steps-post", linewidth=0.7)
    ax.set_ylabel("rung, hot to cold")
    ax.yaxis.get_major_locator().set_params(integer=True)
    return ax
