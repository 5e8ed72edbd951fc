import math

import pytest
import torch
from ignite.engine import Engine

from instep.metrics import InceptionScore

from catalogue.generative import inception_score, probabilities
from helpers import on_thread_counts

pytestmark = pytest.mark.filterwarnings("error")

P = probabilities()()


def computed(output, classes=7):
    metric = InceptionScore(classes)
    metric.update(output)
    return metric.compute()


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.bfloat16, torch.float64])
def test_it_runs_from_one_to_the_number_of_classes(dtype):
    sure = torch.eye(7).to(dtype)
    assert computed(sure) == pytest.approx(7, rel=1e-14)
    assert computed(sure[[2, 2, 2]]) == 1


def test_low_precision_is_no_cause_for_a_warning():
    rounded = P.bfloat16()
    assert computed(rounded) == pytest.approx(inception_score(rounded.double().numpy()), rel=1e-12)


@pytest.mark.parametrize(
    "output",
    [P, (P, torch.arange(23)), [P, torch.arange(23)], {"y_pred": P}, list(P), P.numpy(), P.tolist()],
    ids=["alone", "pair", "pair as a list", "dict", "samples", "array", "numbers"],
)
def test_forms_of_output(output):
    engine = Engine(lambda *_: output)
    InceptionScore(7).attach(engine, "score")
    assert engine.run([0]).metrics["score"] == computed(output) == computed(P)


@pytest.mark.parametrize("bad", [-0.1, math.inf, -math.inf])
def test_what_is_no_probability_is_refused(bad):
    p = P.clone()
    p[3, 1] = bad
    with pytest.raises(ValueError, match=r"negative or infinite .*with a softmax\): 1 on rank 0"):
        computed(p)


def test_probabilities_that_do_not_add_up_are_told_of():
    with pytest.warns(RuntimeWarning, match="sum is not 1.*softmax.*such as 2: 7 on rank 0"):
        assert computed(2 * torch.eye(7)) == pytest.approx(49)


def test_nan():
    p = P.clone()
    p[3, 1] = math.nan
    with pytest.warns(RuntimeWarning, match="samples with NaN: 1 on rank 0"):
        assert math.isnan(computed(p))


def test_same_bits_on_any_number_of_threads():
    p = probabilities(60, 1000)()
    assert len(set(on_thread_counts(lambda: computed(p, 1000)))) == 1
