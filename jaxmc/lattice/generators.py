"""Counter-based generators that give four words a call (Salmon et al., 2011).

A packed sweep needs a dozen random words for each word of spins. They are computed where they are
used and never stored, so the generator is most of the cost, and each platform gets its cheapest.
"""

import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmc.core.arrays import Array

_ROTATIONS = ((10, 26), (11, 21), (13, 27), (23, 5), (6, 20), (17, 11), (25, 10), (18, 20))
_MULTIPLIERS = np.array([0xD2511F53, 0xCD9E8D57], np.uint32)
_KEY_STEPS = np.array([0x9E3779B9, 0xBB67AE85], np.uint32)
_FIXED_KEY = np.array([0xA4093822, 0x299F31D0], np.uint32)  # digits of pi


def threefry4(key: Sequence[Array], counter: Sequence[Array], rounds: int = 16) -> list[Array]:
    """Threefry-4x32 with a key of two words. Its authors found that 12 rounds pass BigCrush."""
    keys = [key[0], key[1], None, None, key[0] ^ key[1] ^ np.uint32(0x1BD11BDA)]

    def with_keys(words: Sequence[Array], turn: int) -> list[Array]:
        turned = (keys[(turn + i) % 5] for i in range(4))
        return [x if k is None else lax.add(x, k) for x, k in zip(words, turned, strict=True)]

    def mix(left: Array, right: Array, rotation: int) -> tuple[Array, Array]:
        left = lax.add(left, right)
        high = lax.shift_left(right, np.uint32(rotation))
        low = lax.shift_right_logical(right, np.uint32(32 - rotation))
        return left, lax.bitwise_xor(lax.bitwise_or(high, low), left)

    a, b, c, d = with_keys(counter, 0)
    for done in range(1, rounds + 1):
        first, second = _ROTATIONS[(done - 1) % 8]
        (a, d), (c, b) = mix(a, b, first), mix(c, d, second)
        if done % 4 == 0:
            a, b, c, d = with_keys((a, b, c, lax.add(d, np.uint32(done // 4))), done // 4)
    return [a, b, c, d]


def philox4(key: Sequence[Array], counter: Sequence[Array]) -> list[Array]:
    """Philox-4x32-10, whose wide products are single instructions on a GPU."""
    (a, b, c, d), xor = counter, lax.bitwise_xor
    first, second = (jnp.full_like(a, multiplier) for multiplier in _MULTIPLIERS)
    for _ in range(10):
        a, b, c, d = (
            xor(xor(lax.mulhi(second, c), b), key[0]),
            lax.mul(second, c),
            xor(xor(lax.mulhi(first, a), d), key[1]),
            lax.mul(first, a),
        )
        key = [lax.add(word, step) for word, step in zip(key, _KEY_STEPS, strict=True)]
    return [a, b, c, d]


def random_words(seed: Array, stream: int, size: int, count: int) -> list[Array]:
    """`count` arrays of `size` words. They depend on the seed, the stream and the platform."""

    def keyed(seed: list[Array], index: Array, call: int) -> list[Array]:
        blank = jnp.zeros_like(index)
        return threefry4(seed, (index, blank + np.uint32(call), blank + np.uint32(stream), blank))

    def counted(seed: list[Array], index: Array, call: int) -> list[Array]:
        # A key that changed would bring 18 round keys, each a launch and an input of its own.
        key = [jnp.full_like(index, word) for word in _FIXED_KEY]
        return philox4(key, (index, seed[0], index ^ np.uint32(call << 16 | stream), seed[1]))

    def draw(generator: Callable[..., list[Array]], seed: Array) -> list[Array]:
        given = [jnp.broadcast_to(word, size) for word in seed], lax.iota(jnp.uint32, size)
        return [x for call in range(-(-count // 4)) for x in generator(*given, call)][:count]

    return lax.platform_dependent(
        seed, cpu=functools.partial(draw, keyed), default=functools.partial(draw, counted)
    )
