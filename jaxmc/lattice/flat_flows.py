"""The mass of each level, from how many sites offer each jump between levels.

Detailed balance gives `g[a] * offers(a, b) = g[b] * offers(b, a)`, whatever the bias.
"""

import functools

import jax
import numpy as np
from scipy import linalg, sparse

from jaxmc.core.arrays import AnyArray, is_traced


def log_mass_from_flows(
    log_mass: AnyArray,
    flows: AnyArray,
    bins: AnyArray,
    values: AnyArray,
    slope: AnyArray,
    is_mirrored: bool,
) -> AnyArray:
    """The estimates `[chain, bin]`, each replaced if that chain's flows determine it.

    They do if every bin that was seen holds one level, and the flows join all of those.

    Args:
        log_mass: The estimates from the weights, with `-inf` for bins that were not seen.
        flows: `[chain, level, jump]`.
        bins: The bin of each level.
        values: The sum at each level.
        slope: A level's mass is `g * exp(slope * value)`.
        is_mirrored: Whether `g` is the same at opposite values.
    """
    inputs = (log_mass, flows, bins, values, slope)
    solve = functools.partial(_on_host, is_mirrored=is_mirrored)
    if not is_traced(inputs):
        return solve(*inputs)
    # The system is too ill-conditioned for float32, and is solved once.
    like = jax.ShapeDtypeStruct(log_mass.shape, log_mass.dtype)
    return jax.pure_callback(solve, like, *inputs, vmap_method="sequential")


def _on_host(*inputs: AnyArray, is_mirrored: bool) -> np.ndarray:
    log_mass, flows, bins, values, slope = map(np.asarray, inputs)
    better = log_mass.copy()
    for own, counts in zip(better, flows.astype(float), strict=True):
        seen = np.flatnonzero(own > -np.inf)
        if is_mirrored:  # opposite values lie at opposite ends, after any that cannot occur
            size = np.count_nonzero(values <= -values[0])
            counts[:size] += counts[:size][::-1, ::-1].copy()
        levels = np.flatnonzero(counts[:, counts.shape[1] // 2])
        one_each = len(levels) == len(seen) and (np.sort(bins[levels]) == seen).all()
        if one_each and (log_g := _balanced(counts, levels)) is not None:
            logs = log_g + float(slope) * values[levels]
            own[bins[levels]] = logs - logs.max()
    return better


def _balanced(counts: np.ndarray, levels: np.ndarray) -> np.ndarray | None:
    """The `log g` of these levels that fits all pairs best, or `None` if some are cut off."""
    reach, size = counts.shape[1] // 2, len(levels)
    low, high = (
        np.concatenate([np.arange(size)[part] for part in parts])
        for parts in zip(*((np.s_[:-k], np.s_[k:]) for k in range(1, reach + 1)), strict=True)
    )
    jump = np.minimum(levels[high] - levels[low], reach + 1)
    padded = np.pad(counts[levels], ((0, 0), (1, 1)))
    up, down = padded[low, reach + 1 + jump], padded[high, reach + 1 - jump]
    low, high, up, down = (x[(up > 0) & (down > 0)] for x in (low, high, up, down))
    gaps = np.log(up / counts[levels[low], reach]) - np.log(down / counts[levels[high], reach])

    identity = sparse.eye_array(size, format="csr")
    differences = identity[high] - identity[low]
    weighted = differences.T * (up * down / (up + down))
    system = weighted @ differences
    if size < 2 or sparse.csgraph.connected_components(system, return_labels=False) > 1:
        return None
    bands = [np.pad(system.diagonal(k), (0, k))[1:size] for k in range(min(reach + 1, size))]
    factor = linalg.cholesky_banded(bands, lower=True)
    return np.append(0, linalg.cho_solve_banded((factor, True), (weighted @ gaps)[1:]))
