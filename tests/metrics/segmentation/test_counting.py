"""The quick way of counting on the host, and the plain one, against counts by hand."""

import numpy as np
import pytest
import torch

from instep.metrics.segmentation import masks

from catalogue import seeded

DTYPES = torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.uint8, torch.int16, torch.int64


@pytest.fixture(params=[100, 1 << 18], ids=["small tiles", "one tile"])
def tiles(request, monkeypatch):
    monkeypatch.setattr(masks, "_TILE_IN_CACHE", request.param)


def as_one_hot(labels, classes):
    """The channels are last in memory."""
    return torch.nn.functional.one_hot(labels[:, 0], classes).movedim(-1, 1)


@pytest.mark.parametrize("seed", range(28))
def test_both_ways_count_rightly(seed, tiles):
    random = np.random.RandomState(seed)
    classes, size = [(2, (45, 46)), (3, (3, 1, 5)), (5, (8, 8)), (40, (3, 7))][seed % 4]
    labels = torch.randint(classes, (2, 3, 1, *size), generator=seeded(seed))
    # A mask that fills its image is where a narrow count would overflow.
    labels[:, 0] = classes - 1
    scored = range(random.randint(2), classes)
    predicted, true = (as_one_hot(each, classes)[:, scored.start :].flatten(2) for each in labels)
    expected = torch.stack([predicted, true, predicted * true]).sum(3)
    output = [(x if random.rand() < 0.5 else as_one_hot(x, classes)).to(DTYPES[seed % 7]) for x in labels]
    for count in (masks.count_overlaps, masks.count_plainly):
        overlaps = count(*output, scored)
        assert overlaps.counts.tolist() == expected.tolist()
        assert not overlaps.strays.any()


@pytest.mark.parametrize("width", [2040, 2041, 2048])
def test_full_rows_around_the_limit_of_a_byte(width):
    full = torch.ones(1, 1, 1, width, dtype=torch.bool)
    assert masks.count_overlaps(full, full, range(1)).counts.flatten().tolist() == [width] * 3


def test_more_classes_than_a_byte_holds():
    y = torch.tensor([0, 255, 256, 299]).view(1, 1, 2, 2)
    for y_pred in (y, as_one_hot(y, 300)):
        both = masks.count_overlaps(y_pred, y, range(300)).counts[2, 0]
        assert both.nonzero().flatten().tolist() == [0, 255, 256, 299]


@pytest.mark.parametrize("stray", [-1, 0.5, 1 + 2**-40, 3, 256, np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("channels", [1, 3], ids=["label map", "one-hot"])
def test_one_stray_value_is_found_in_its_image(stray, channels, tiles):
    y_pred, y = torch.ones(2, 3, channels, 9, 9, dtype=torch.float64)
    y[1, -1, 2, 3] = stray
    strays = masks.count_overlaps(y_pred, y, range(3)).strays
    np.testing.assert_array_equal(strays, [[0, 0], [0, stray], [0, 0]])
