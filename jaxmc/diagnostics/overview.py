"""The diagnostics that every run is judged by, computed together to share their sorting."""

from jaxmc.core.arrays import AnyArray, namespace
from jaxmc.diagnostics.agreement import rank_rhat
from jaxmc.diagnostics.efficiency import geyer_ess, tail_ess
from jaxmc.diagnostics.series import per_entry, rank_normalise, split_chains


def mixing(draws: AnyArray) -> tuple[AnyArray, AnyArray, AnyArray]:
    """R-hat, bulk ESS and tail ESS of one array `[chain, draw, ...]`."""

    def statistic(x: AnyArray) -> AnyArray:
        scores = rank_normalise(split_chains(x))
        return namespace(x).stack([rank_rhat(x, scores), geyer_ess(scores), tail_ess(x)], axis=1)

    rhat, bulk, tail = namespace(draws).broadcast_to(
        per_entry(statistic, draws), (3, *draws.shape[2:])
    )
    return rhat, bulk, tail
