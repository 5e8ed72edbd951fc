"""Scores of shape (batch, tokens, classes)."""

from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from instep import metrics as m
from instep.metrics.classification import class_dim

from catalogue import assert_close, seeded
from kernel_paths import with_kernels, without_kernels

CLASSES = 40
WITH_LABELS = {
    "Accuracy": m.Accuracy,
    "TopK": partial(m.TopKCategoricalAccuracy, 3),
    "Precision": m.Precision,
    "Recall": partial(m.Recall, ignore_index=0),
    "Fbeta": partial(m.Fbeta, 1),
    "ClassificationReport": m.ClassificationReport,
    "ConfusionMatrix": partial(m.ConfusionMatrix, CLASSES, "samples"),
    "CohenKappa": m.CohenKappa,
    "MatthewsCorrCoef": m.MatthewsCorrCoef,
    "CalibrationError": partial(m.CalibrationError, from_logits=True),
    "Perplexity": m.Perplexity,
}
OF_LOGITS = {kind.__name__: kind for kind in (m.Entropy, m.MutualInformation, m.KLDivergence, m.JSDivergence)}
MAKERS = WITH_LABELS | OF_LOGITS


def computed(metric, output):
    metric.update(output)
    return metric.compute()


def output_for(name, *shape):
    scores, others = torch.randn(2, *shape, CLASSES, generator=seeded(0))
    return scores, others if name in OF_LOGITS else (scores + others).argmax(-1)


def transposed(output):
    return tuple(each.movedim(-1, 1).contiguous() if each.is_floating_point() else each for each in output)


def in_pieces_of(scores):
    return mock.patch.object(class_dim, "_SCORES_AT_A_TIME", scores)


@pytest.mark.parametrize("shape", [(5,), (900,), (3, 7), (2, CLASSES), (2, 3, 4), (3, 600)], ids=str)
@pytest.mark.parametrize("name", MAKERS)
def test_it_gives_the_bits_of_the_transposed_input(name, shape):
    output = output_for(name, *shape)
    expected = computed(MAKERS[name](), transposed(output))
    assert_close(computed(MAKERS[name](class_dim=-1), output), expected, 0, typed=True)


class LargestNewTensor(TorchDispatchMode):
    def __init__(self, inputs):
        super().__init__()
        self.known, self.elements = [each.untyped_storage() for each in inputs], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if torch.is_tensor(result) and not any(result.untyped_storage() is each for each in self.known):
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.slow
@pytest.mark.parametrize("path", [without_kernels, with_kernels])
@pytest.mark.parametrize("name", MAKERS)
def test_a_large_input_is_not_copied_even_if_its_last_token_is_cut_off(name, path):
    output = tuple(each[:, :-1] for each in output_for(name, 8, 1500))
    expected, metric = computed(MAKERS[name](), transposed(output)), MAKERS[name](class_dim=-1)
    with path(), in_pieces_of(1000), LargestNewTensor(output) as largest:
        metric.update(output)
    assert largest.elements < output[0].numel() / 3
    assert_close(metric.compute(), expected, 0)


def test_a_wrapper_does_not_copy_it_either():
    output = *(each[:, :-1] for each in output_for("Perplexity", 8, 1500)), torch.arange(8) % 3
    expected = computed(m.BySlice(m.Perplexity(), 2), transposed(output))
    with in_pieces_of(1000), LargestNewTensor(output) as largest:
        assert computed(m.BySlice(m.Perplexity(class_dim=-1), 2), output) == expected
    assert largest.elements < output[0].numel() / 3


@pytest.mark.parametrize(
    "make",
    [
        partial(m.Accuracy, is_multilabel=True),
        partial(m.Precision, average="samples", is_multilabel=True),
        partial(m.MultiLabelConfusionMatrix, 3, ignore_index=-1),
    ],
)
@pytest.mark.parametrize("tokens", [4, 3000])
def test_several_labels_for_each_token(make, tokens):
    output = tuple(torch.randint(2, (2, 5, tokens, 3), generator=seeded(0)).float())
    assert_close(computed(make(class_dim=-1), output), computed(make(), transposed(output)), 0)


def test_binary_inputs_have_no_classes_to_move():
    y_pred, y = torch.tensor([[[1, 1, 0], [0, 0, 0]], [[1, 1, 0], [0, 0, 1]]])
    assert computed(m.Accuracy(class_dim=-1), (y_pred, y)) == 5 / 6
    assert computed(m.Accuracy(class_dim=-1), (y_pred[..., None], y)) == 5 / 6


@pytest.mark.parametrize("name", WITH_LABELS)
def test_a_shape_error_names_the_cure(name):
    output = output_for(name, 3, 7)
    with pytest.raises(ValueError, match=r"got \(3, 7, 40\) and \(3, 7\)\. .* give class_dim=-1"):
        MAKERS[name]().update(output)
    with pytest.raises(ValueError, match=r"\(N, \.\.\., \w+\).* give class_dim=1"):
        MAKERS[name](class_dim=-1).update(transposed(output))
    with pytest.raises(ValueError, match=r"got \(3, 7, 40\) and \(3, 6\)$"):
        MAKERS[name]().update((output[0], output[1][:, 1:]))


@pytest.mark.parametrize("make", [m.MutualInformation, partial(m.Accuracy, is_multilabel=True)])
def test_sequences_of_another_length_name_the_cure(make):
    metric = make()
    metric.update((torch.ones(2, 5, 3),) * 2)
    with pytest.raises(ValueError, match=r"has had 5 .* has 6 .* give class_dim=-1"):
        metric.update((torch.ones(2, 6, 3),) * 2)


@pytest.mark.parametrize(("value", "error"), [(0, ValueError), (2, ValueError), (True, TypeError)])
@pytest.mark.parametrize("name", MAKERS)
def test_other_dimensions_are_refused(name, value, error):
    with pytest.raises(error, match="class_dim must be"):
        MAKERS[name](class_dim=value)


def test_members_of_a_group_keep_their_own_dimension():
    scores, y = output_for("Accuracy", 2, CLASSES)
    group = m.MetricGroup({"second": m.Accuracy(), "last": m.Accuracy(class_dim=-1)})
    right = {name: (scores.argmax(dim) == y).sum().item() for name, dim in [("second", 1), ("last", -1)]}
    assert computed(group, (scores, y)) == {name: count / y.numel() for name, count in right.items()}
