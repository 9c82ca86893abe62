"""Whether chains agree with each other."""

from jaxmc.core.arrays import AnyArray, PyTree, namespace
from jaxmc.diagnostics.series import per_entry, pooled, rank_normalise, split_chains


def rhat(draws: PyTree) -> PyTree:
    """Rank-normalised split R-hat: the larger of that for location and that for scale.

    It is near 1 when the chains have mixed. Distrust a run with a value above 1.01.
    """
    return per_entry(lambda x: rank_rhat(x, rank_normalise(split_chains(x))), draws)


def rank_rhat(x: AnyArray, scores: AnyArray) -> AnyArray:
    """`rhat` of `[entry, chain, draw]`, given the normal scores of its split chains."""
    xp, halves = namespace(x), split_chains(x)
    folded = xp.abs(halves - xp.median(pooled(halves), axis=1)[:, None, None])
    # Folding can make a two-valued draw constant; the location then decides alone.
    return xp.fmax(_variance_ratio(scores), _variance_ratio(rank_normalise(folded)))


def nested_rhat(draws: PyTree, superchains: int) -> PyTree:
    """Nested R-hat (Margossian et al., 2024), for many chains that may be one draw long.

    Args:
        draws: `[chain, draw, ...]`.
        superchains: The chains form this many consecutive groups of equal size, and the chains
            of a group must have shared their start.
    """

    def statistic(x: AnyArray) -> AnyArray:
        entries, chains, length = x.shape
        if superchains < 2 or chains % superchains:
            raise ValueError(
                f"superchains must be at least 2 and divide the {chains} chains; got {superchains}."
            )
        x = x.reshape(entries, superchains, chains // superchains, length)
        means = x.mean(3)
        within = _variance(means) + _variance(x).mean(2)
        return namespace(x).sqrt(1 + _variance(means.mean(2)) / within.mean(1))

    return per_entry(statistic, draws, least_draws=1)


def _variance_ratio(x: AnyArray) -> AnyArray:
    length = x.shape[2]
    return namespace(x).sqrt((length - 1) / length + _variance(x.mean(2)) / _variance(x).mean(1))


def _variance(x: AnyArray) -> AnyArray:
    """Over the last axis; zero for a single value."""
    return x.var(-1, ddof=min(1, x.shape[-1] - 1))
