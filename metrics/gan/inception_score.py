"""How sure a classifier is of each generated image, and how much its answers vary."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from ..core.inputs import Batch
from ..core.metric import Terms, Totals
from ..core.tensors import as_batch
from ..exact import exponential, to_float
from ..general.means import quotients
from ..kernels.terms import product
from ..row_sums import sum_each_sample, sum_terms
from ..statistics import Invalid, NaNs, Sum, Suspect
from .features import FeatureMetric

_EPS = 1e-16
# bfloat16 rounds a probability by up to 0.4%.
_MOST_OFF_ONE = 0.02
_CURE = "end feature_extractor with a softmax"


class InceptionScore(FeatureMetric):
    """The inception score of generated images, as a float.

    ::

        exp(mean(KL(p ‖ mean(p))))

    p are the class probabilities of one image. The score is high if the classifier is sure of each image and
    its answers vary. As in ignite, all samples are one split, and 1e-16 is added inside each logarithm.

    It takes the images alone, or as the ``y_pred`` of a pair or a dict.

    >>> metric = InceptionScore(num_features=2)
    >>> metric.update([[1.0, 0.0], [0.0, 1.0]])
    >>> round(metric.compute(), 12)
    2.0

    A negative or infinite probability makes ``compute`` raise, and probabilities that do not add up to 1 get
    a warning. It works with `Weighted`, `BySlice` and `Bootstrap`.

    Args:
        num_features: The number of classes. If it is given without an extractor, the inputs are the
            probabilities.
        feature_extractor: A module that gives probabilities (N, num_features) for N images. It is run as in
            `FID`. Without either argument it is torchvision's Inception v3.
        device: Where the extractor runs, by default the CPU. The images are copied there.
    """

    terms_are_per_sample = True
    required_output_keys = ("y_pred",)
    _reads_tables = True

    def terms(self, batch: Batch) -> Terms:
        given = batch.tensors[0]
        p = given.double()
        lowest, totals = given.amin(1), sum_each_sample(p)
        is_invalid = (lowest < 0) | (totals == math.inf)
        return {
            "entropies": Sum(-sum_terms(product, p, (p + _EPS).log_())),
            "probabilities": Sum(given),
            "nan": NaNs(lowest.isnan()),
            "invalid": Invalid(is_invalid, f"samples with negative or infinite probabilities ({_CURE})"),
            "unnormalized": Suspect(
                (totals - 1).abs() > _MOST_OFF_ONE, f"probabilities whose sum is not 1 ({_CURE})", totals
            ),
        }

    def formula(self, total: Totals) -> Any:
        means = quotients(total.probabilities, total.count).tolist()
        entropy_of_mean = -math.fsum(p * math.log(p + _EPS) for p in means)
        return exponential(entropy_of_mean - to_float(total.entropies / total.count))

    @staticmethod
    def _pick_images(output: Any) -> tuple[torch.Tensor, ...]:
        """A list of tensors of one shape holds single images. Any other starts with the batch."""
        if isinstance(output, Mapping) and "y_pred" in output:
            output = output["y_pred"]
        elif isinstance(output, tuple | list) and output:
            shapes = {getattr(each, "shape", None) for each in output}
            output = output[0] if isinstance(output, tuple) or len(shapes) > 1 else output
        return (as_batch(output, "y_pred"),)
