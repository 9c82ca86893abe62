"""Taming weights that have no finite mean (Liu, Liang and Wong, 2001)."""

import jax
import numpy as np

from jaxmc.core.arrays import AnyArray, namespace


def stratified_truncation(
    values: AnyArray, log_weights: AnyArray, strata: int = 10, trim: float = 0.01
) -> AnyArray:
    """Log weights for averaging `values`, with the largest in each stratum of them lowered.

    It trades a small bias for a finite variance. One cap for all draws would erase the differences
    between strata, which the weights exist to carry. It costs two sorts for each entry.

    Args:
        values: `[n]`, or `[entry, n]` for several functions, each truncated by itself.
        log_weights: `[n]`. Draws at `-inf` count for nothing, in the strata either.
        strata: The number of groups of about equal size, by value. Ties stay together.
        trim: The share of each stratum's weights that are lowered to the largest of the rest.
    """
    xp = namespace(values, log_weights, trim)
    values, log_weights = xp.asarray(values), xp.asarray(log_weights)
    if log_weights.ndim != 1 or values.ndim > 2 or values.shape[-1:] != log_weights.shape:
        raise ValueError(
            "values must be [n] or [entry, n], and log_weights [n]; got the shapes "
            f"{values.shape} and {log_weights.shape}."
        )
    rows = xp.atleast_2d(values)
    if xp is not np:
        truncated = jax.vmap(lambda row: _truncated(row, log_weights, strata, trim))(rows)
        return truncated.reshape(values.shape)
    counted, truncated = log_weights != -np.inf, np.full(rows.shape, -np.inf)
    for row, into in zip(rows, truncated, strict=True) if counted.any() else ():
        into[counted] = _truncated(row[counted], log_weights[counted], strata, trim)
    return truncated.reshape(values.shape)


def _truncated(values: AnyArray, log_weights: AnyArray, strata: int, trim: float) -> AnyArray:
    xp, is_void = namespace(values, log_weights, trim), log_weights == -np.inf
    values = xp.where(is_void, xp.inf, values)
    ranked = xp.sort(values)
    # By its middle rank, a rare value gets its own stratum at either end of the range.
    rank = (
        xp.searchsorted(ranked, values, "left") / 2 + xp.searchsorted(ranked, values, "right") / 2
    )
    stratum = xp.minimum(rank / xp.maximum(xp.sum(~is_void), 1) * strata, strata - 1)
    stratum = xp.where(is_void, strata, stratum.astype(np.int32))

    order = xp.lexsort((log_weights, stratum))
    ends = xp.searchsorted(stratum[order], xp.arange(strata + 1), "right")
    sizes = xp.diff(ends, prepend=0)
    lowered = xp.floor(sizes * (trim * (1 + 1e-6))).astype(np.int32)  # 0.01 * 100 may round down
    caps = log_weights[order[ends - xp.maximum(xp.minimum(lowered + 1, sizes), 1)]]
    return xp.minimum(log_weights, caps[stratum])
