"""One Wang-Landau walker on the Ising model, with the 1/t gain, in Numba.

It has a neighbour table, an inlined xorshift generator, and is told which levels are empty.
"""

import math

import numba
import numpy as np

CHECK_EVERY = 2**16


class Walker:
    def __init__(self, side, seed):
        sites = np.arange(side**2, dtype=np.uint32).reshape(side, side)
        around = [np.roll(sites, step, axis).ravel() for step in (-1, 1) for axis in (0, 1)]
        self.neighbours, self.spins = np.stack(around, 1), np.ones(side**2, np.int8)
        self.log_g, self.seen = np.zeros(side**2 + 1), np.zeros(side**2 + 1, bool)
        bits = np.random.default_rng(seed).integers(1, 2**63, dtype=np.uint64)
        self.state = (0, side**2, 1.0, False, bits)

    def run(self, until):
        """Go on until this many updates have been made."""
        *state, bits = _run(self.neighbours, self.spins, self.log_g, self.seen, until, *self.state)
        self.state = (*state, np.uint64(bits))


@numba.njit(fastmath=True, error_model="numpy")
def _run(neighbours, spins, log_g, seen, until, done, level, gain, is_late, bits):
    size = len(spins)
    while done < until:
        for _ in range(CHECK_EVERY):
            bits ^= bits >> np.uint64(12)
            bits ^= bits << np.uint64(25)
            bits ^= bits >> np.uint64(27)
            word = bits * np.uint64(0x2545F4914F6CDD1D)
            site = (word & np.uint64(0xFFFFFFFF)) * np.uint64(size) >> np.uint64(32)
            field = 0
            for other in range(4):
                field += spins[neighbours[site, other]]
            to = level - spins[site] * field // 2
            log_ratio = log_g[level] - log_g[to]
            if log_ratio >= 0 or (word >> np.uint64(32)) * 2.0**-32 < math.exp(log_ratio):
                spins[site], level = -spins[site], to
            log_g[level] += gain
            seen[level] = True
        done += CHECK_EVERY
        if not is_late and seen.sum() == size - 1:
            gain, seen[:] = gain / 2, False
            is_late = gain <= (size - 1) / done
        if is_late:
            gain = (size - 1) / done
    return done, level, gain, is_late, bits
