"""How far apart the rungs of a ladder are, and spacing them evenly by that measure."""

from jaxmc.core.arrays import AnyArray, namespace

RULES = ("rejection", "variance")


def swap_log_ratios(betas: AnyArray, slopes: AnyArray) -> AnyArray:
    """For each neighbouring pair on the last axis, the log ratio of exchanging their states."""
    xp = namespace(betas, slopes)
    log_ratios = (betas[1:] - betas[:-1]) * (slopes[..., :-1] - slopes[..., 1:])
    return xp.where(xp.isnan(log_ratios), -xp.inf, log_ratios)


def distances_from_rejections(rates: AnyArray) -> AnyArray:
    """About `erfinv(rate)`. For normal energies it adds up along a ladder; the rate does not."""
    xp = namespace(rates)
    return xp.sqrt(-xp.pi / 4 * xp.log1p(-(xp.minimum(rates, 0.999) ** 2)))


def distances_from_spreads(betas: AnyArray, spreads: AnyArray) -> AnyArray:
    """The same distance, foretold from the standard deviation of the energy on each rung."""
    xp = namespace(betas, spreads)
    return xp.minimum(xp.diff(betas) * xp.sqrt(spreads[1:] * spreads[:-1]) / 2, 5)


def respaced(betas: AnyArray, distances: AnyArray) -> AnyArray:
    """A ladder with the same ends and length, whose neighbours are all equally far apart."""
    xp, rungs = namespace(betas, distances), len(betas)
    distances = xp.nan_to_num(distances) + 1e-3
    ends = xp.cumsum(distances)
    goals = xp.arange(1, rungs - 1) / (rungs - 1) * ends[-1]
    pair = xp.minimum(xp.searchsorted(ends, goals), rungs - 2)
    share, low, high = 1 - (ends[pair] - goals) / distances[pair], betas[pair], betas[pair + 1]
    # Energies spread as 1 / beta, so distance is even in log beta, except next to zero.
    near_zero = high * share ** xp.maximum(distances[pair], 1)
    inner = xp.where(low > 0, low ** (1 - share) * high**share, near_zero)
    new = xp.concatenate([betas[:1], inner.astype(betas.dtype), betas[-1:]])
    return xp.where((xp.diff(new) > 0).all(), new, betas)
