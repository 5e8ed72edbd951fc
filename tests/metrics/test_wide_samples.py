"""Distances, distributions and images: metrics whose samples have many elements."""

import math
from functools import partial

import pytest
import torch
from ignite.engine import Engine

from instep import metrics
from instep.metrics.statistics import Sum

from catalogue import seeded
from helpers import rise_in_memory

inf, nan = math.inf, math.nan
OF_LOGITS = [metrics.Entropy, metrics.JSDivergence, metrics.KLDivergence, metrics.MutualInformation]
WIDE = {kind.__name__: kind for kind in [*OF_LOGITS, metrics.CosineSimilarity, metrics.MeanAbsoluteError]} | {
    "PSNR": partial(metrics.PSNR, 1),
    "SSIM": partial(metrics.SSIM, 1),
    **{f"distance {p}": partial(metrics.MeanPairwiseDistance, p) for p in (1, 2, 2.5, inf)},
}
each_metric = pytest.mark.parametrize("make", WIDE.values(), ids=WIDE.keys())


def computed(metric, y_pred, y):
    metric.update((y_pred, y))
    return metric.compute()


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@each_metric
def test_terms_have_the_same_bits_in_any_batch_layout_and_thread_count(make, set_threads):
    """A rounded mean would hide a change in a term's last bit, so this compares the exact sums."""
    metric = make()

    def exact_sums(batches):
        states = {}
        for batch in batches:
            for name, terms in metric.terms(metric.inputs.read(*metric.inputs.unpack(batch))).items():
                if isinstance(terms, Sum):
                    states[name] = terms.add_to(states.get(name))
        return [Sum.value(Sum.export(state)) for state in states.values()]

    y_pred, y = torch.randn(2, 5, 3, 47, 53, generator=seeded(0), dtype=torch.float64)
    set_threads(1)
    expected = exact_sums(zip(y_pred.split(1), y.split(1), strict=True))
    assert expected
    assert exact_sums([tuple(side.to(memory_format=torch.channels_last) for side in (y_pred, y))]) == expected
    set_threads(3)
    assert exact_sums([(y_pred, y)]) == expected


@each_metric
def test_one_nan_gives_nan_and_a_warning_and_inputs_stay_as_they_were(make):
    pair = torch.rand(2, 2, 3, 7, 7, generator=seeded(0), dtype=torch.float64)
    pair[0, 1, 2, 3, 4] = nan
    before, metric = pair.clone(), make()
    metric.terms(metric.inputs.read(*metric.inputs.unpack(tuple(pair))))
    torch.testing.assert_close(pair, before, rtol=0, atol=0, equal_nan=True)
    with pytest.warns(RuntimeWarning, match="NaN.*: 1 on rank 0"):
        assert math.isnan(computed(metric, *pair))


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", [metrics.KLDivergence, metrics.JSDivergence, metrics.Entropy, metrics.Perplexity]
)
def test_a_language_models_logits_are_never_copied_whole(kind):
    y_pred, y = torch.randn(2, 1, 128_000, generator=seeded(0)).bfloat16().repeat(1, 256, 1)
    y = torch.arange(256) if kind is metrics.Perplexity else y
    computed(kind(), y_pred[:2], y[:2])
    assert rise_in_memory(lambda: computed(kind(), y_pred, y)) < y_pred.nbytes / 2**20


@pytest.mark.parametrize("kind", OF_LOGITS)
def test_a_masked_class_changes_nothing(kind):
    pair = torch.randn(2, 5, 2, generator=seeded(0))
    masked = torch.cat([pair, torch.full((2, 5, 1), -inf)], 2)
    assert computed(kind(), *masked) == computed(kind(), *pair)


@pytest.mark.parametrize("kind", OF_LOGITS)
@pytest.mark.parametrize("logits", [[0, inf], [-inf, -inf]])
def test_logits_that_give_no_distribution(kind, logits):
    with pytest.warns(RuntimeWarning, match="logits hold NaN, inf, or nothing but -inf"):
        assert math.isnan(computed(kind(), [logits], [[0, 0]]))


@pytest.mark.parametrize(
    ("make", "y_pred", "y", "expected"),
    [
        (metrics.KLDivergence, [[0, -inf]], [[0, 0]], inf),
        (metrics.KLDivergence, [[1e4, 0]], [[0, 1e4]], 1e4),
        (metrics.JSDivergence, [[0.1, 0.7, 3]], [[0.1, 0.7, 3]], 0),
        (metrics.MutualInformation, [[1e4, 0], [1e4, 0]], None, 0),
        (metrics.CosineSimilarity, [[0, 0]], [[1, 2]], 0),
        (metrics.CosineSimilarity, [[1, 1, 1]], [[1, 1, 1]], 1),
        (partial(metrics.MeanPairwiseDistance, 3, 0), [[1, 2]], [[1, 2]], 0),
        (partial(metrics.MeanPairwiseDistance, 3, 0), [[1e300, 0]], [[0, 0]], 1e300),
        (partial(metrics.MeanPairwiseDistance, 3, 0), [[inf, 0]], [[0, 0]], inf),
        (partial(metrics.PSNR, torch.tensor(1.0)), [[0.5]], [[0.5]], pytest.approx(100, abs=1e-12)),
        (partial(metrics.PSNR, 1), [[inf]], [[0.5]], -inf),
        (partial(metrics.SSIM, 1, 1), [[[[0.3]]]], [[[[0.3]]]], 1),
    ],
)
def test_degenerate_input(make, y_pred, y, expected):
    assert computed(make(), y_pred, y) == expected


@pytest.mark.parametrize(
    "wrap", [lambda x: x, lambda x: (x, None), lambda x: [x, "y"], lambda x: {"y_pred": x}]
)
def test_entropy_needs_no_targets_and_counts_positions(wrap):
    engine, metric = Engine(lambda _, logits: wrap(logits)), metrics.Entropy()
    metric.attach(engine, "entropy")
    assert engine.run([torch.zeros(2, 4, 3)]).metrics["entropy"] == pytest.approx(math.log(4), abs=1e-15)
    assert metric.num_samples == 6


def test_mutual_information_needs_one_number_of_classes():
    metric = metrics.MutualInformation()
    metric.update(torch.zeros(2, 3))
    with pytest.raises(ValueError, match="has had 3 classes so far, but this batch has 4 classes"):
        metric.update(torch.zeros(2, 4))


@pytest.mark.parametrize(
    ("name", "shape", "other", "message"),
    [
        ("Entropy", (3,), (3,), r"shape \(N, classes, ...\), got \(3,\)"),
        ("KLDivergence", (3, 2), (3, 4), r"same shape, got \(3, 2\) and \(3, 4\)"),
        ("CosineSimilarity", (3,), (3,), r"shape \(N, D, ...\)"),
        ("distance 2", (3, 2), (1, 2), "same shape"),
        ("PSNR", (1, 2, 3), (1, 6), "same shape"),
        ("SSIM", (1, 9, 9), (1, 9, 9), r"shape \(N, C, H, W\), got \(1, 9, 9\)"),
        ("SSIM", (1, 1, 5, 9), (1, 1, 5, 9), r"larger than half of kernel_size \(11, 11\)"),
    ],
)
def test_a_wrong_shape_raises_at_once(name, shape, other, message):
    with pytest.raises(ValueError, match=message):
        WIDE[name]().update((torch.ones(shape), torch.ones(other)))


def test_images_of_floats_and_of_integers_are_not_compared():
    with pytest.raises(TypeError, match=r"got torch\.float32 and torch\.uint8"):
        metrics.PSNR(1).update((torch.ones(1, 4), torch.ones(1, 4, dtype=torch.uint8)))


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("distance 2", {"eps": -1}, "eps must be at least 0"),
        ("SSIM", {"kernel_size": 4}, "kernel_size must be odd, got 4"),
        ("SSIM", {"kernel_size": (3, 3, 3)}, "one for each of 2 dimensions"),
        ("SSIM", {"sigma": (1.0, 0.0)}, "sigma must be above 0"),
        ("SSIM", {"ndims": 1}, "ndims must be one of 2, 3"),
    ],
)
def test_bad_arguments(name, arguments, message):
    with pytest.raises(ValueError, match=message):
        WIDE[name](**arguments)
