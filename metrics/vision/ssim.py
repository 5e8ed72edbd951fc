"""The structural similarity."""

import math
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn.functional import pad

from ...common.arguments import check_choice, check_int, check_number, identity
from ...distributed.discovery import GroupLike
from ..core.errors import also_value_error
from ..core.inputs import PairBatch
from ..core.limits import check_size
from ..core.metric import Device, Metric, Terms, Totals
from ..core.settings import ReadOnly, Setting
from ..row_sums import divided, in_pieces, sum_each_sample
from ..statistics import Sum
from .inputs import Images, check_scale

_WIDEST_UNIFORM_WINDOW = 5
_WIDEST_WINDOW = (1 << 17) - 1


class SSIM(Metric):
    """The structural similarity index of images or volumes, as a float.

    ::

        mean((2 μx μy + c1) (2 cov(x, y) + c2) / ((μx² + μy² + c1) (var(x) + var(y) + c2)))

    The means, variances and covariance are those of a window around each pixel, with the image mirrored at
    its borders. The outer mean is over each image's pixels and channels, and then over the images.

    It takes ``(y_pred, y)`` of shape (N, C, H, W), both floats or both integers. Images must be larger than
    half of the window. It works in float64, which is slow on GPUs with few float64 units.

    >>> flat = torch.ones(1, 1, 8, 8)
    >>> metric = SSIM(data_range=3, k1=0)
    >>> metric.update((flat, 3 * flat))
    >>> round(metric.compute(), 9)
    0.6

    Args:
        data_range: The largest value that a pixel can have minus the smallest, such as 1 or 255.
        kernel_size: The window's size, or one for each dimension. It must be odd, and for a Gaussian window
            at most 131,071.
        sigma: The Gaussian window's standard deviation, or one for each dimension.
        k1: Sets ``c1 = (k1 * data_range)²``.
        k2: Sets ``c2 = (k2 * data_range)²``.
        gaussian: If False, the window is uniform. As in ignite, it is then at most 5 pixels wide whatever
            ``kernel_size`` is, and a larger size gets a warning.
        ndims: 2 for images (N, C, H, W), or 3 for volumes (N, C, D, H, W).
    """

    terms_are_per_sample = True
    c1 = Setting(partial(check_scale, inclusive=True))
    c2 = Setting(partial(check_scale, inclusive=True))
    data_range = ReadOnly(lambda self: self._data_range, "Set c1 and c2, or build a new metric")
    kernel_size = ReadOnly(lambda self: list(self._sizes))
    sigma = ReadOnly(lambda self: list(self._sigmas))
    gaussian = ReadOnly(lambda self: self._is_gaussian)
    ndims = ReadOnly(lambda self: len(self._sizes))
    pad_h = ReadOnly(lambda self: self._sizes[0] // 2)
    pad_w = ReadOnly(lambda self: self._sizes[1] // 2)
    pad_d = ReadOnly(lambda self: self._sizes[2] // 2 if len(self._sizes) == 3 else None)

    def __init__(
        self,
        data_range: float,
        kernel_size: int | Sequence[int] = 11,
        sigma: float | Sequence[float] = 1.5,
        k1: float = 0.01,
        k2: float = 0.03,
        gaussian: bool = True,
        output_transform: Callable[..., Any] = identity,
        device: Device = "cpu",
        skip_unrolling: bool = False,
        ndims: int = 2,
        *,
        group: GroupLike = None,
    ) -> None:
        with also_value_error():
            check_choice("ndims", check_int("ndims", ndims), (2, 3))
            self._sizes = [
                _check_size(size, gaussian) for size in _for_each("kernel_size", kernel_size, ndims)
            ]
            self._sigmas = [
                check_number("sigma", s, 0, inclusive=False) for s in _for_each("sigma", sigma, ndims)
            ]
        if not gaussian and max(self._sizes) > _WIDEST_UNIFORM_WINDOW:
            warnings.warn(
                f"SSIM's uniform window is at most {_WIDEST_UNIFORM_WINDOW} pixels wide, as in ignite, and "
                f"not {max(self._sizes)}. Pass kernel_size={_WIDEST_UNIFORM_WINDOW}, or gaussian=True.",
                stacklevel=2,
            )
        self._data_range, self._is_gaussian = check_scale("data_range", data_range), gaussian
        self.c1 = (check_number("k1", k1, 0) * self._data_range) ** 2
        self.c2 = (check_number("k2", k2, 0) * self._data_range) ** 2
        self._windows = list(
            map(_gaussian, self._sizes, self._sigmas) if gaussian else map(_uniform, self._sizes)
        )
        self.inputs = Images(tuple(map(len, self._windows)), takes_extras=True)
        super().__init__(output_transform, device, skip_unrolling, group=group)

    def terms(self, batch: PairBatch) -> Terms:
        images, pixels = len(batch.tensors[0]), batch.tensors[0][0].numel()
        planes = [side.flatten(0, 1) for side in batch.tensors]
        by_plane = in_pieces(self._sum_over_plane, planes, planes[0][0].numel(), copies=8)
        return {"similarities": Sum(divided(sum_each_sample(by_plane.view(images, -1)), pixels))}

    def formula(self, total: Totals) -> Any:
        return total.similarities / total.count

    def _sum_over_plane(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        x, y = x.double(), y.double()
        moments = _blur(torch.stack([x, y, x * y, (x * x).add_(y * y)]), self._windows)
        # In each pair, the first goes into the numerator and the second into the denominator.
        means, of_pixels = moments[:2], moments[2:]
        product_of_means = means[0] * means[1]
        means.mul_(means)[1].add_(means[0])
        means[0] = product_of_means
        of_pixels -= means
        moments[::2].mul_(2)
        above, below = means.add_(self.c1).mul_(of_pixels.add_(self.c2))
        return sum_each_sample(above / below)


def _blur(planes: torch.Tensor, windows: Sequence[Sequence[float]]) -> torch.Tensor:
    """Filters each of the last dimensions with its symmetric window.

    A convolution's order of additions changes with the batch. That of shifted slices does not.
    """
    planes = pad(planes, [len(window) // 2 for window in reversed(windows) for _ in range(2)], "reflect")
    for dim, window in enumerate(windows, 2):
        radius = len(window) // 2
        shifted = [planes.narrow(dim, start, planes.shape[dim] - 2 * radius) for start in range(len(window))]
        planes = shifted[radius] * window[radius]
        for start in range(radius):
            planes += (shifted[start] + shifted[-1 - start]).mul_(window[start])
    return planes


def _gaussian(size: int, sigma: float) -> list[float]:
    weights = [math.exp(-0.5 * ((place - size // 2) / sigma) ** 2) for place in range(size)]
    total = math.fsum(weights)
    return [weight / total for weight in weights]


def _uniform(size: int) -> list[float]:
    size = min(size, _WIDEST_UNIFORM_WINDOW)
    return [1 / size] * size


def _check_size(size: Any, is_gaussian: bool) -> int:
    if check_int("kernel_size", size, 1) % 2 == 0:
        raise ValueError(f"kernel_size must be odd, got {size}")
    if is_gaussian:
        check_size("kernel_size", size, 1, _WIDEST_WINDOW, "About 7 times sigma is enough")
    return int(size)


def _for_each(name: str, value: Any, ndims: int) -> Sequence[Any]:
    values = value if isinstance(value, Sequence) else [value] * ndims
    if len(values) != ndims:
        raise ValueError(f"{name} must be one number, or one for each of {ndims} dimensions, got {value!r}")
    return values
