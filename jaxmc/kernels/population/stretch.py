"""The stretch move."""

from typing import Any

from jaxmc.core.arrays import Array
from jaxmc.core.info import Info
from jaxmc.core.random import Noise, NoiseShape
from jaxmc.core.target import Point, Unconstrained
from jaxmc.kernels.population.anchored import AnchoredKernel, rescaled


class Stretch(AnchoredKernel):
    """The affine-invariant ensemble sampler of emcee (Goodman and Weare, 2010).

    It leaves the product of the target over its members invariant, and mixes equally well under
    any linear map of the coordinates. A step costs one density call for each member, and no
    gradient. A member needs about `13 d` steps for an independent draw, and far more on a curved
    target, so past a few dozen dimensions prefer `NUTS`. It rarely crosses between modes.

    Its settings are those of `AnchoredKernel`. `scale` is emcee's `a`, and without warm-up `None`
    is 2.
    """

    def default_scale(self, size: int) -> float:
        return 2.0

    def line_noise(self, dtype: Any) -> NoiseShape:
        return NoiseShape(uniforms=2, dtype=dtype)

    def along_line(
        self, noise: Noise, view: Unconstrained, point: Point, anchor: Array
    ) -> tuple[Point, Info]:
        # The density of r is proportional to 1 / sqrt(r), which takes one from the power d.
        ratio = (1 + (self.scale - 1) * noise.uniform[0]) ** 2 / self.scale
        return rescaled(noise.uniform[1], view, point, anchor, ratio, anchor.size - 1)
