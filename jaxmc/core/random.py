"""Random numbers in bulk.

On a CPU, `jax.random` with a key per chain costs more than a cheap density does. XLA vectorises a
generator only when it is unrolled, runs over one flat array, and is not fused into its users. So a
kernel states how much noise a step needs, and is handed noise made that way for the whole batch.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap

from jaxmc.core.arrays import Array, PyTree, traced_once
from jaxmc.core.lockstep import any_chain
from jaxmc.core.struct import Struct

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
# A counter that `jax.random.split` and `fold_in` never use, so our bits are never their keys.
_OWN_STREAM = np.uint32(0x9E3779B9)
# sin(pi t / 2) / t in powers of t ** 2, highest first: exact in float32 on [0, 1], and unlike
# XLA's own sine it vectorises.
_QUARTER_SINE = [
    (-1) ** k * (math.pi / 2) ** (2 * k + 1) / math.factorial(2 * k + 1) for k in range(6, -1, -1)
]


def threefry(seed: Any, left: Array, right: Array) -> tuple[Array, Array]:
    """Threefry-2x32 (Salmon et al., 2011): JAX's generator, which JAX loops on a CPU."""
    left, right, first, second = jnp.broadcast_arrays(left, right, seed[0], seed[1])
    keys = (first, second, first ^ second ^ np.uint32(0x1BD11BDA))
    left, right = lax.add(left, first), lax.add(right, second)
    for group in range(1, 6):
        for rotation in _ROTATIONS[(group - 1) % 2]:
            left = lax.add(left, right)
            high = lax.shift_left(right, np.uint32(rotation))
            low = lax.shift_right_logical(right, np.uint32(32 - rotation))
            right = lax.bitwise_xor(lax.bitwise_or(high, low), left)
        left = lax.add(left, keys[group % 3])
        right = lax.add(lax.add(right, keys[(group + 1) % 3]), np.uint32(group))
    return left, right


def seed_words(key: Any) -> Array:
    """The two 32-bit words of an integer seed, a typed key or a legacy key."""
    dtype = getattr(key, "dtype", None)
    if dtype is None or not jnp.issubdtype(dtype, jax.dtypes.prng_key):
        is_integer = isinstance(key, int) if dtype is None else jnp.issubdtype(dtype, jnp.integer)
        if not is_integer or np.shape(key) not in ((), (2,), (4,)):
            raise ValueError(f"key must be an integer seed or one JAX key; got {key!r}.")
        key = jax.random.key(key) if np.ndim(key) == 0 else jax.random.wrap_key_data(key)
    if key.shape != ():
        raise ValueError(f"key must be one JAX key; got an array of shape {key.shape}.")
    words = jax.random.key_data(key)
    return words if words.shape == (2,) else jax.random.bits(key, (2,), jnp.uint32)


def as_key(key: Any) -> Array:
    """An integer seed, a typed key or a legacy key as a typed key."""
    return jax.random.wrap_key_data(seed_words(key), impl="threefry2x32")


def choose(uniform: Array, shares: Array) -> Array:
    """An index, drawn in proportion to these shares."""
    edges = jnp.cumsum(shares)
    # A parallel sum can round upwards across a share of zero, which must never be drawn.
    return lax.argmax((edges >= uniform * edges[-1]) & (shares > 0), 0, jnp.int32)


def unit_interval(word: Array, extra: Array, dtype: Any) -> Array:
    """A uniform on the open interval (0, 1), symmetric about one half. float64 uses both words."""
    if dtype == jnp.float64:
        grid = word.astype(dtype) * 2.0**20 + (extra >> 12).astype(dtype)
        return (grid + 0.5) * 2.0**-52
    return ((word >> 9).astype(jnp.int32).astype(dtype) + 0.5) * 2.0**-23


class NoiseShape(NamedTuple):
    """How much noise one step of one chain needs."""

    normals: int = 0
    uniforms: int = 0
    words: int = 0
    dtype: Any = jnp.float32

    @property
    def size(self) -> int:
        return self.normals + self.uniforms + self.words

    def times(self, count: int) -> "NoiseShape":
        """The noise of `count` such steps; see `Noise.rows`."""
        return NoiseShape(
            count * self.normals, count * self.uniforms, count * self.words, self.dtype
        )

    @classmethod
    def total(cls, shapes: Sequence["NoiseShape"], dtype: Any) -> "NoiseShape":
        """The noise of several different steps; see `Noise.shared_out`."""
        normals, uniforms, words, _ = zip(*shapes, strict=True)
        return cls(sum(normals), sum(uniforms), sum(words), dtype)


class Noise(Struct):
    """The random numbers of one step.

    Attributes:
        normal: Standard normals, `[normals]`.
        uniform: Uniforms on (0, 1), `[uniforms]`.
        words: Random `uint32`s, `[words]`, to seed what a step cannot foresee that it will draw.
    """

    normal: Array
    uniform: Array
    words: Array

    @property
    def key(self) -> Array:
        """A key for `jax.random`, made of the first two words."""
        return jax.random.wrap_key_data(self.words[:2], impl="threefry2x32")

    def rows(self, count: int) -> "Noise":
        """Equal shares for `count` steps, on a first axis."""
        return jax.tree.map(lambda x: x.reshape(count, x.size // count), self)

    def shared_out(self, shapes: Sequence[NoiseShape]) -> list["Noise"]:
        """A share of each of these shapes."""
        ends = np.cumsum([shape[:3] for shape in shapes], axis=0).T
        columns = (jnp.split(x, e[:-1]) for x, e in zip(jax.tree.leaves(self), ends, strict=True))
        return [
            Noise(normal.astype(shape.dtype), uniform.astype(shape.dtype), words)
            for shape, normal, uniform, words in zip(shapes, *columns, strict=True)
        ]


def draw_noise(seed: Array, step: Array, chain: Array, shape: NoiseShape, axis: int) -> Noise:
    """Noise that depends on nothing but (seed, step, chain), for any batch of those.

    `seed[0]`, `seed[1]`, `step` and `chain` broadcast against each other. `axis` is where the
    numbers of one step go among the batch axes.
    """
    batch = [jnp.expand_dims(x, axis) for x in jnp.broadcast_arrays(*seed, step, chain)]

    def part(start: int, count: int, transform: Callable[[Array, Array], Array]) -> Array:
        index = lax.broadcasted_iota(jnp.uint32, _resized(batch[0].shape, axis, count), axis)
        counter = batch[3] * np.uint32(shape.size) + (index + np.uint32(start))
        *words, steps = (jnp.broadcast_to(x, index.shape).ravel() for x in batch[:3])

        def draw() -> Array:
            return transform(*threefry(words, steps, counter.ravel()))

        blank = jnp.zeros(steps.shape, jax.eval_shape(transform, steps, steps).dtype)
        if not count or jax.default_backend() != "cpu":  # a GPU would ask its host at a branch
            return (draw() if count else blank).reshape(index.shape)
        always = any_chain(jnp.ravel(seed[0])[0] | 1 != 0)
        return _behind_branch(draw, blank, always).reshape(index.shape)

    if shape.dtype == jnp.float64:
        normal = part(0, shape.normals, _precise_normal)
    else:
        pairs = part(0, (shape.normals + 1) // 2, _normal_pair)
        normal = lax.slice_in_dim(
            jnp.concatenate([pairs.real, pairs.imag], axis), 0, shape.normals, axis=axis
        )
    return Noise(
        normal=normal,
        uniform=part(
            shape.normals, shape.uniforms, functools.partial(unit_interval, dtype=shape.dtype)
        ),
        words=part(shape.normals + shape.uniforms, shape.words, lambda word, _: word),
    )


def noise_from_key(key: Any, shape: NoiseShape) -> Noise:
    """The noise of one step. Under `vmap` it is drawn for all keys in one flat pass."""
    return _noise_from_words(seed_words(key), shape)


@jax.jit(static_argnums=1)  # so that the generator is traced once for each shape
def _noise_from_words(seeds: Array, shape: NoiseShape) -> Noise:
    @custom_vmap
    def draw(seeds: Array) -> Noise:
        words = jnp.moveaxis(seeds, -1, 0)
        return draw_noise(words, jnp.uint32(_OWN_STREAM), jnp.uint32(0), shape, seeds.ndim - 1)

    draw.def_vmap(lambda size, batched, seeds: (draw(seeds), Noise(True, True, True)))  # type: ignore[arg-type]
    return draw(seeds)


def unfused(compute: Callable[[], PyTree], word: Array) -> PyTree:
    """`compute()`, which a CPU stores instead of working it out again inside each of its users.

    `word` is any `uint32` that is not known while compiling.
    """
    compute = traced_once(compute)  # traced once, although it is used three times
    return lax.platform_dependent(cpu=lambda: stored(compute, word), default=compute)


def stored(compute: Callable[[], PyTree], word: Array) -> PyTree:
    """`unfused`, for code that runs on a CPU alone."""
    blank = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(compute))
    return _behind_branch(compute, blank, any_chain(word | 1 != 0))


def _behind_branch(compute: Callable[[], PyTree], blank: PyTree, always: Array) -> PyTree:
    # XLA does not fuse across a branch, nor see that this one is always taken. An optimisation
    # barrier does not stop fusion on JAX 0.10.
    return lax.cond(always, compute, lambda: blank)


def _precise_normal(word: Array, extra: Array) -> Array:
    return math.sqrt(2) * lax.erf_inv(2 * unit_interval(word, extra, jnp.float64) - 1)


def _normal_pair(first: Array, second: Array) -> Array:
    """Two float32 normals by Box-Muller, as one complex number so that they share their work."""
    radius = jnp.sqrt(-2 * jnp.log(unit_interval(first, first, jnp.float32)))
    turn = unit_interval(second, second, jnp.float32)

    def leg(turn: Array, sign_bit: int) -> Array:
        series = functools.reduce(lambda total, term: total * turn**2 + term, _QUARTER_SINE)
        return jnp.where(second & sign_bit, radius, -radius) * turn * series

    return lax.complex(leg(turn, 1), leg(1 - turn, 2))


def _resized(shape: tuple[int, ...], axis: int, size: int) -> tuple[int, ...]:
    return (*shape[:axis], size, *shape[axis + 1 :])
