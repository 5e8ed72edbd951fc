"""check_metric passes a sound metric, and rejects each kind of broken one."""

import ignite.metrics
import pytest
import torch

from instep.distributed import local, world
from instep.metrics import MeanAbsoluteError, Metric
from instep.metrics.statistics import Count, Sum
from instep.testing import check_metric

OUTPUT = torch.zeros(30, dtype=torch.float64), 1 / torch.arange(1.0, 31, dtype=torch.float64)


class MeanOfBatchMeans(Metric):
    def update(self, output):
        super().update((output[0].mean()[None], output[1].mean()[None]))

    def terms(self, batch):
        return {"errors": Sum(batch.error), "batches": Count(len(batch.y))}

    def formula(self, total):
        return total.errors / total.batches


class KeepsTheFirst(MeanAbsoluteError):
    first = None

    def update(self, output):
        self.first = output[1][0].item() if self.first is None else self.first
        super().update(output)

    def formula(self, total):
        return self.first


class NeverResets(MeanAbsoluteError):
    def reset(self):
        pass


class HoldsItsInputs(MeanAbsoluteError):
    def reset(self):
        self.held = []
        super().reset()

    def update(self, output):
        self.held.append(output)

    def compute(self):
        while self.held:
            super().update(self.held.pop())
        return super().compute()


class NeedsSamplesOnEachRank(MeanAbsoluteError):
    is_empty = True

    def update(self, output):
        self.is_empty = False
        super().update(output)

    def compute(self):
        return 0.0 if self.is_empty and world().size > 1 else super().compute()


class ResetsAtCompute(MeanAbsoluteError):
    def compute(self):
        result = super().compute()
        self.reset()
        return result


class LoadsNothing(MeanAbsoluteError):
    def load_state_dict(self, state_dict):
        pass


def test_a_sound_metric_passes_and_its_result_is_returned():
    assert check_metric(MeanAbsoluteError, ([0, 0, 0, 0], [1, 2, 3, 6]), expected=3) == 3


def test_a_wrong_result_is_rejected():
    with pytest.raises(AssertionError, match=r"The result is 3\.0, but 4 was expected"):
        check_metric(MeanAbsoluteError, ([0, 0, 0, 0], [1, 2, 3, 6]), expected=4)


@pytest.mark.parametrize(
    ("broken", "scenario"),
    [
        (MeanOfBatchMeans, "batches of"),
        (KeepsTheFirst, "shuffled samples"),
        (NeverResets, "a reset"),
        (HoldsItsInputs, "inputs that are overwritten"),
        (lambda: MeanAbsoluteError(group=local()), "uneven shares"),
        (NeedsSamplesOnEachRank, "all samples on the last"),
        (ResetsAtCompute, "compute called before the last update"),
        (LoadsNothing, "a state saved on 2 ranks and loaded on 1"),
        (ignite.metrics.MeanSquaredError, "batches of"),
    ],
)
def test_a_broken_metric_is_rejected(broken, scenario):
    with pytest.raises(AssertionError, match=f"With {scenario}"):
        check_metric(broken, OUTPUT)


@pytest.mark.ranks(min_size=2)
def test_a_metric_that_ignores_other_ranks_is_rejected_on_real_backends(ranks):
    with pytest.raises(AssertionError, match=f"With uneven shares on {ranks.size} ranks"):
        check_metric(lambda: MeanAbsoluteError(group=local()), OUTPUT, ranks=ranks)


def test_the_callers_samples_are_left_alone():
    output = list(torch.zeros(3, 2)), list(torch.ones(3, 2))
    assert check_metric(MeanAbsoluteError, output) == 2
    assert output[1][0].tolist() == [1, 1]
