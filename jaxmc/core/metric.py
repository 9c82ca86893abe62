"""Metrics: linear maps `A` under which the target looks like a standard normal.

`A @ A.T` plays the part of the target's covariance, which is HMC's inverse mass matrix.
"""

import chex
import numpy as np

from jaxmc.core.arrays import AnyArray, Array, matmul, namespace
from jaxmc.core.struct import Struct


class Metric(Struct):
    """A square root of a covariance in unconstrained coordinates."""

    def push(self, vector: Array) -> Array:
        """`A @ vector`: a whitened step, as a step in the coordinates."""
        raise NotImplementedError

    def pull(self, gradient: Array) -> Array:
        """`A.T @ gradient`: a gradient in the coordinates, as a whitened one."""
        raise NotImplementedError

    def whiten(self, steps: AnyArray) -> AnyArray:
        """The inverse of `push`, for each row of `[n, d]`."""
        raise NotImplementedError

    def is_invertible(self) -> bool:
        """Untraced only. Under a singular metric, chains would never leave a subspace."""
        return True

    def check(self, size: int) -> None:
        """Raise `AssertionError` unless the shapes suit `size` coordinates."""


class DiagonalMetric(Metric):
    """A scale for each coordinate.

    Attributes:
        scale: Standard deviations, `[d]`.
    """

    scale: Array

    def push(self, vector: Array) -> Array:
        return self.scale * vector

    def pull(self, gradient: Array) -> Array:
        return self.scale * gradient

    def whiten(self, steps: AnyArray) -> AnyArray:
        return steps / self.scale

    def is_invertible(self) -> bool:
        return _is_positive(self.scale)

    def check(self, size: int) -> None:
        chex.assert_shape(self.scale, (size,))


class DenseMetric(Metric):
    """Any covariance, at a cost of `d ** 2` for each product.

    Attributes:
        factor: A matrix with `factor @ factor.T` the covariance, such as its Cholesky factor.
    """

    factor: Array

    def push(self, vector: Array) -> Array:
        return matmul(self.factor, vector)

    def pull(self, gradient: Array) -> Array:
        return matmul(gradient, self.factor)

    def whiten(self, steps: AnyArray) -> AnyArray:
        return namespace(self, steps).linalg.solve(self.factor, steps.T).T

    def is_invertible(self) -> bool:
        return bool(np.isfinite(self.factor).all() and np.linalg.slogdet(self.factor).sign)

    def check(self, size: int) -> None:
        chex.assert_shape(self.factor, (size, size))


class LowRankMetric(Metric):
    """A scale for each coordinate, and a further stretch along a few directions.

    Attributes:
        scale: Standard deviations, `[d]`.
        directions: Orthonormal rows in the scaled coordinates, `[rank, d]`.
        stretch: The standard deviation along each of them, `[rank]`.
    """

    scale: Array
    directions: Array
    stretch: Array

    def push(self, vector: Array) -> Array:
        return self.scale * self._stretched(vector)

    def pull(self, gradient: Array) -> Array:
        return self._stretched(self.scale * gradient)

    def whiten(self, steps: AnyArray) -> AnyArray:
        scaled = steps / self.scale
        return scaled + (scaled @ self.directions.T * (1 / self.stretch - 1)) @ self.directions

    def is_invertible(self) -> bool:
        return (
            _is_positive(self.scale)
            and _is_positive(self.stretch)
            and bool(np.isfinite(self.directions).all())
        )

    def check(self, size: int) -> None:
        chex.assert_shape(self.scale, (size,))
        chex.assert_shape(self.directions, (*self.stretch.shape, size))

    def _stretched(self, vector: Array) -> Array:
        return vector + matmul(
            (self.stretch - 1) * matmul(self.directions, vector), self.directions
        )


def _is_positive(x: Array) -> bool:
    return bool(np.all(np.isfinite(x) & (np.asarray(x) > 0)))
