"""The Fréchet distance between the features of generated and of real images."""

import math
import sys
from typing import Any

import torch

from ...distributed.discovery import channel_of
from ..core.inputs import Batch
from ..core.limits import cells_that_fit, check_size
from ..core.metric import Terms, Totals
from ..core.partial_results import warn_of_result
from ..core.tensors import unpack_pair
from ..one_thread import one_thread
from ..statistics import NaNs
from ..statistics.outer_products import LIMIT, Moments, OuterProducts, moments_in
from .features import FeatureMetric

# For each entry of a covariance, at the height of compute.
_BYTES_PER_ENTRY = 200
# Beyond it, the rounding of the features may reach the sixth digit of the result.
_MOST_MEAN_OVER_SPREAD = 2.0**20


class FID(FeatureMetric):
    """The Fréchet inception distance between generated and real images, as a float.

    ::

        |μ₁ - μ₂|² + tr(Σ₁ + Σ₂ - 2 √(Σ₁Σ₂))

    μ and Σ are the mean and the covariance of each set's features. It takes ``(y_pred, y)``: equally many
    generated and real images, in either order.

    >>> metric = FID(num_features=1)
    >>> metric.update(([[-1.0], [0.0], [1.0]], [[0.0], [3.0], [6.0]]))
    >>> metric.compute()
    13.0

    The same features give the same bits at any world size, batch size and number of threads. Each sample's
    features are rounded to a common grid, whose step is at most 2⁻³⁷ of the largest of them, and then summed
    exactly. A warning says if that rounding can show in the result. The last bits of the matrix root depend
    on the processor and on torch's BLAS, so ``compute`` communicates a second time, and all ranks take the
    first rank's value.

    It keeps no samples. Its state takes about ``40 * num_features²`` bytes, and as much again for each slice
    of `BySlice`. It sums on the host, so ``update`` waits for the device once in 2,048 samples.

    A covariance may be singular, as with fewer samples than features. A single sample gives NaN and a
    warning, and so do features that are not finite. `Weighted`, `Bootstrap` and ``per_sample`` refuse this
    metric.

    Args:
        num_features: The length of a sample's features. If it is given without an extractor, the inputs are
            the features.
        feature_extractor: A module that gives (N, num_features) for N images. It is moved to ``device``, runs
            in each ``update`` without gradients, and is not saved with the state. Call its ``eval()``, since
            BatchNorm or Dropout in training mode gets a warning. Without either argument it is torchvision's
            Inception v3, whose features are its 1,000 probabilities, as in ignite. Published FID scores use
            another network and its 2,048 pooled features.
        device: Where the extractor runs, by default the CPU. The images are copied there.
    """

    _unfit_for = ("Weighted", "per_sample")
    _pick_images = staticmethod(unpack_pair)

    def terms(self, batch: Batch) -> Terms:
        y_pred, y = batch.tensors
        largest = torch.maximum(y_pred.abs().amax(1), y.abs().amax(1)).double()
        return {
            "y_pred": OuterProducts(y_pred),
            "y": OuterProducts(y),
            "nan": NaNs(~(largest < LIMIT), f"samples whose features are NaN, infinite or above {LIMIT:g}"),
        }

    def formula(self, total: Totals) -> Any:
        if total.count < 2:
            warn_of_result(f"{type(self).__name__} needs at least 2 samples for a covariance, so it is NaN")
            return math.nan
        if self._rank_state.saw_nan:
            return math.nan
        channel, tag = channel_of(self._group), self._tag("the result")
        with channel.guard(tag), one_thread():
            first, second = (
                moments_in(vars(total), side, total.count, self._num_features) for side in ("y_pred", "y")
            )
            distance = _frechet_distance(first, second)
        distance = channel.gather(tag, distance)[0]
        if _is_blurred_by_rounding(first, second):
            warn_of_result(
                f"{type(self).__name__} has lost digits, since its features are tiny, or vary by less than a "
                "millionth of their size. Subtract a common offset from them, or scale them up."
            )
        return distance

    @staticmethod
    def _checked_width(num_features: int) -> int:
        limit = math.isqrt(cells_that_fit(_BYTES_PER_ENTRY))
        return check_size("num_features", num_features, 1, limit, "Pool the features")


def _frechet_distance(first: Moments, second: Moments) -> float:
    """If Σ₁ = AAᵀ and Σ₂ = BBᵀ, the singular values of AᵀB are the eigenvalues of √(Σ₁Σ₂)."""
    roots = torch.linalg.svdvals(_factor(first.covariance).T @ _factor(second.covariance))
    gaps = (first.mean - second.mean).sum(0)
    parts = [*gaps.square().tolist(), *_variances(first, second), *(-2 * roots).tolist()]
    return max(math.fsum(parts), 0.0)


def _factor(covariance: torch.Tensor) -> torch.Tensor:
    """A matrix whose product with its own transpose is the covariance."""
    lower, failure = torch.linalg.cholesky_ex(covariance)
    # The root of a rounding error would be half the digits of the result.
    noise = math.sqrt(len(covariance)) * sys.float_info.epsilon
    if not failure and (lower.diagonal().square() > 2**10 * noise * covariance.diagonal()).all():
        return lower
    variances, directions = torch.linalg.eigh(covariance)
    is_real = variances > noise * variances.abs().max()
    return directions[:, is_real] * variances[is_real].sqrt()


def _variances(*sides: Moments) -> list[float]:
    return [variance for side in sides for variance in side.covariance.diagonal().tolist()]


def _is_blurred_by_rounding(*sides: Moments) -> bool:
    spread = math.sqrt(max(math.fsum(_variances(*sides)), 0.0))
    return any(
        side.was_rounded and max(float(side.mean.abs().max()), 1 / LIMIT) > _MOST_MEAN_OVER_SPREAD * spread
        for side in sides
    )
