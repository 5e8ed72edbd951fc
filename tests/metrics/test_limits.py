"""Where a metric cannot give the number that was meant, it says so. Near that edge it says nothing."""

import pytest
import torch
from ignite.engine import Engine

from instep.distributed import world
from instep.handlers import Validation
from instep.metrics import ROC_AUC, SSIM, Average, RunningAverage
from instep.metrics.regression import PearsonCorrelation, R2Score

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")

Y_PRED, Y = torch.tensor([1, 2, 3, 4]), torch.tensor([1, 3, 2, 4])


def result(metric, y_pred, y):
    """The last rank has all the samples."""
    if world().rank == world().size - 1:
        metric.update((y_pred, y))
    return metric.compute()


@pytest.mark.parametrize(("build", "expected"), [(R2Score, 0.6), (lambda: PearsonCorrelation(eps=0), 0.8)])
@pytest.mark.parametrize(
    ("sound", "unsound", "text"),
    [
        (lambda x: x.double() * 2.0**500, lambda x: x.double() * 2.0**520, "too large"),
        (lambda x: x.double() * 2.0**-480, lambda x: x.double() * 2.0**-540, "too small"),
        (lambda x: x * 2**10 + 2**60, lambda x: x + 2**60, "integers that float64 rounds"),
    ],
    ids=["large", "small", "integers"],
)
def test_values_beyond_float64(build, expected, sound, unsound, text):
    assert result(build(), sound(Y_PRED), sound(Y)) == expected
    with pytest.warns(RuntimeWarning, match=text):
        result(build(), unsound(Y_PRED), unsound(Y))


def test_integer_scores_that_would_tie_warn_on_all_ranks(ranks):
    def job(offset):
        return result(ROC_AUC(), Y_PRED + offset, torch.tensor([0, 0, 1, 1]))

    assert ranks.run(job, 2**52) == [1.0] * ranks.size
    with pytest.warns(RuntimeWarning, match="integer scores that float64 rounds"):
        ranks.run(job, 2**60)
    assert all(ranks.warnings)


def test_the_default_eps_warns_where_it_shrinks_the_correlation():
    small = Y_PRED * 2.0**-20, Y * 2.0**-20
    with pytest.warns(RuntimeWarning, match="Pass eps=0"):
        assert result(PearsonCorrelation(), *small) < 0.001
    assert result(PearsonCorrelation(eps=0), *small) == 0.8
    assert result(PearsonCorrelation(), torch.ones(4), Y) == 0


def test_a_uniform_window_that_is_cut_warns():
    SSIM(1, kernel_size=5, gaussian=False)
    with pytest.warns(UserWarning, match="at most 5 pixels wide, as in ignite, and not 7"):
        SSIM(1, kernel_size=7, gaussian=False)


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_running_averages_source_must_serve_nothing_else(is_shared):
    trainer, evaluator = Engine(lambda engine, batch: batch), Engine(lambda engine, batch: batch)
    RunningAverage(source := Average()).attach(trainer, "running")
    (source if is_shared else Average()).attach(evaluator, "mean")
    Validation(evaluator, [100.0]).attach(trainer)
    if is_shared:
        with pytest.warns(RuntimeWarning, match="its own src"):
            trainer.run([1.0], max_epochs=2)
    else:
        assert trainer.run([1.0], max_epochs=2).metrics["running"] == 1
