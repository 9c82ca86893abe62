"""Whether chains agree with each other."""

from jaxmc.core.arrays import AnyArray, PyTree, namespace
from jaxmc.diagnostics.series import fold, per_entry, rank_normalise, split_chains, variance
from jaxmc.diagnostics.superchains import variances


def rhat(draws: PyTree) -> PyTree:
    """Rank-normalised split R-hat: the larger of that for location and that for scale.

    It is near 1 when the chains have mixed. Distrust a run with a value above 1.01. It cannot see a
    mode that all chains missed. It costs two sorts for each entry (Vehtari et al., 2021).
    """
    return per_entry(lambda x: rank_rhat(x, rank_normalise(split_chains(x))), draws)


def rank_rhat(x: AnyArray, scores: AnyArray) -> AnyArray:
    """`rhat` of `[entry, chain, draw]`, given the normal scores of its split chains."""
    folded = rank_normalise(fold(split_chains(x)))
    # Folding can make a two-valued draw constant; the location then decides alone.
    return namespace(x).fmax(_variance_ratio(scores), _variance_ratio(folded))


def nested_rhat(draws: PyTree, superchains: int) -> PyTree:
    """Nested R-hat (Margossian et al., 2024), for many chains that may be one draw long.

    Args:
        draws: `[chain, draw, ...]`.
        superchains: The chains form this many consecutive groups of equal size, and the chains
            of a group must have shared their start. From 128 chains, `sample` starts groups of
            `chains // 32` together.
    """

    def statistic(x: AnyArray) -> AnyArray:
        entries, chains, length = x.shape
        if superchains < 2 or chains % superchains:
            raise ValueError(
                f"superchains must be at least 2 and divide the {chains} chains; got {superchains}."
            )
        between, of_chains, of_draws = variances(x.reshape(entries, superchains, -1, length))
        return namespace(x).sqrt(1 + between / (of_chains + of_draws))

    return per_entry(statistic, draws, least_draws=1)


def _variance_ratio(x: AnyArray) -> AnyArray:
    length = x.shape[2]
    return namespace(x).sqrt((length - 1) / length + variance(x.mean(2)) / variance(x).mean(1))
