"""A transform or a loss function may make other rows of the samples. They still belong to those samples."""

import math
import warnings
from operator import itemgetter

import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

import instep.metrics as m
from instep.metrics import Bootstrap, BySlice, Weighted

from catalogue import seeded

# Each sequence is mostly right or mostly wrong.
Y = torch.randint(2, (40, 30), generator=seeded(1))
Y_PRED = Y ^ (torch.rand(40, 30, generator=seeded(2)) < torch.rand(40, 1, generator=seeded(3)))


class Undeclared(m.Accuracy):
    def terms(self, batch):
        return super().terms(batch)


def computed(metric, *outputs):
    for output in outputs:
        metric.update(output)
    return metric.compute()


def flattened(output):
    return output["y_pred"].flatten(), output["y"].flatten()


def masked(output):
    kept = output["y"] != -100
    return output["y_pred"][kept], output["y"][kept]


def test_whole_sequences_are_drawn_also_without_a_column():
    output = {"loss": torch.tensor(0.5), "y_pred": Y_PRED, "y": Y}
    whole = computed(Bootstrap(m.Accuracy(), 100), output)
    assert computed(Bootstrap(m.Accuracy(flattened), 100), output) == whole
    group = m.MetricGroup({"flat": m.Accuracy(flattened), "whole": m.Accuracy()})
    assert len(set(computed(Bootstrap(group, 100), output).values())) == 1
    loss = computed(Bootstrap(m.Loss(lambda y_pred, y: (y_pred == y).double().flatten()), 100), output)
    assert loss.high - loss.low > (whole.high - whole.low) * 0.7 > 0.1


@pytest.mark.parametrize("make", [m.Accuracy, Undeclared])
def test_per_sample_has_a_row_for_each_sequence(make):
    expected = [int(row.sum()) / 30 for row in Y_PRED == Y]
    assert make(flattened).per_sample({"y_pred": Y_PRED, "y": Y}).tolist() == expected


def test_the_first_entry_need_not_be_a_batch():
    output = {"priors": torch.ones(7), "heads": [Y_PRED, Y_PRED], "y": Y}
    assert len(m.Accuracy(lambda output: (output["heads"][0], output["y"])).per_sample(output)) == 40


@pytest.mark.filterwarnings("ignore:In the slice 'de'")
def test_a_mask_that_keeps_as_many_tokens_as_there_are_sequences():
    output = {
        "y_pred": torch.tensor([[1, 1, 0], [0, 0, 0], [0, 0, 0]]),
        "y": torch.tensor([[1, 1, -100], [-100] * 3, [1, -100, -100]]),
        "language": ["en", "de", "fr"],
        "weight": [1, 5, 1],
    }
    assert computed(Weighted(m.Accuracy(masked), "weight"), output) == 2 / 3
    loss = m.Loss(lambda y_pred, y: (y_pred == y)[y != -100].double())
    assert computed(Weighted(loss, "weight"), output) == 2 / 3
    for make in (m.Accuracy, Undeclared):
        result = computed(BySlice(make(masked), "language"), output)
        assert (result["en"], result["fr"], math.isnan(result.get("de", math.nan))) == (1, 0, True)


@pytest.mark.parametrize("make", [m.Accuracy, Undeclared])
def test_a_transform_that_cannot_take_one_sample(make):
    def squeezed(output):
        return output[0].squeeze(), output[1].squeeze()

    def with_targets_from_elsewhere(output):
        return output[0][:, 0], Y

    output = Y_PRED[:, None], Y[:, None], [0, 1] * 20
    expected = computed(BySlice(m.Accuracy(), 2), output)
    for transform in (squeezed, with_targets_from_elsewhere):
        assert computed(BySlice(make(transform), 2), output) == expected


def test_a_transform_is_tried_only_on_the_first_samples():
    sizes = []

    def noting(output):
        sizes.append(len(output[0]))
        return output[:2]

    computed(BySlice(m.Accuracy(noting), 2), *[(Y_PRED, Y, [0] * 40)] * 3)
    assert sizes == [40, *[1] * 32, 40, 40]


@pytest.mark.parametrize("container", [tuple, list])
def test_a_last_batch_with_as_many_samples_as_heads(container):
    def batch(rows):
        return {"heads": container([Y_PRED[rows], Y[rows]]), "y": Y[rows], "site": torch.arange(40)[rows]}

    metric = m.Accuracy(lambda output: (output["heads"][0].flatten(), output["y"].flatten()))
    result = computed(BySlice(metric, "site"), batch(slice(3)), batch(slice(3, 5)))
    assert list(result.values()) == [int(row.sum()) / 30 for row in (Y_PRED == Y)[:5]]


def test_a_batch_with_as_many_samples_as_classes():
    def loss_fn(y_pred, y, pos_weight):
        return binary_cross_entropy_with_logits(y_pred, y, pos_weight=pos_weight, reduction="none")

    def sliced(*sizes):
        logits, by_class = (
            torch.randn(7, 3, generator=seeded(4)),
            {"pos_weight": torch.tensor([1.0, 10, 100])},
        )
        parts = torch.arange(sum(sizes)).split(sizes)
        return computed(
            BySlice(m.Loss(loss_fn), 3), *((logits[i], torch.ones(len(i), 3), by_class, i) for i in parts)
        )

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert sliced(4, 3) == sliced(2, 5)
    with pytest.warns(UserWarning, match="'pos_weight' may have a value for each sample"):
        assert sliced(3) == sliced(2, 1)


def test_one_number_for_each_batch_is_not_resampled():
    with pytest.raises(ValueError, match="1 rows for 40 samples"):
        Bootstrap(m.Average(itemgetter("loss"))).update({"y": Y, "loss": torch.tensor(0.5)})


def test_as_many_steps_as_sequences_do_not_pass_for_them():
    output = Y_PRED[:30], Y[:30], torch.ones(30)
    for metric in (m.Loss(lambda y_pred, y: (y_pred - y).T), m.Accuracy(lambda out: (out[0].T, out[1].T))):
        with pytest.raises(ValueError, match="not the first dimension"):
            Weighted(metric, 2).update(output)
    from_elsewhere = m.Accuracy(lambda _: output[:2])
    assert computed(Weighted(from_elsewhere, 2), output) == computed(m.Accuracy(), output[:2])
