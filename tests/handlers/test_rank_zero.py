import ignite.distributed
import ignite.handlers
import ignite.metrics
import pytest
import torch
from ignite.engine import Engine, Events
from ignite.handlers.tensorboard_logger import OutputHandler

from instep.distributed import world
from instep.handlers import RankZero, TensorBoard

from event_files import event_files, steps
from helpers import error_of, exchanges_so_far


class Recorder:
    def __init__(self):
        self.seen = []

    def attach(self, engine, events=None):
        engine.add_event_handler(events or Events.STARTED | Events.ITERATION_COMPLETED(every=2), self)

    def __call__(self, engine):
        self.seen.append(engine.state.iteration)

    def close(self):
        self.seen.append("closed")


def echo():
    return Engine(lambda engine, batch: batch)


def test_the_factory_runs_once_on_rank_0_when_the_engine_starts(ranks):
    def job():
        before, built, engine = exchanges_so_far(), [], echo()
        wrapper = RankZero(lambda: built.append(Recorder()) or built[-1])
        wrapper.attach(engine)
        assert built == []
        engine.run(range(4))
        engine.run(range(2))
        wrapper.close()
        return [each.seen for each in built], exchanges_so_far() - before

    assert ranks.run(job) == [([[0, 2, 4, 0, 2, "closed"]], 0)] + [([], 0)] * (ranks.size - 1)


def forget_ignites_view():
    """Workers live on between tests, and only ignite's first look at the ranks is a collective."""
    ignite.distributed.utils._set_model(ignite.distributed.utils._SerialModel())


def test_ignites_own_handlers_do_not_wait_for_the_other_ranks(ranks, tmp_path):
    def job():
        forget_ignites_view()
        engine, model = echo(), torch.nn.Linear(1, 1)
        saver = RankZero(lambda: ignite.handlers.ModelCheckpoint(tmp_path / "saved"), event=Events.COMPLETED)
        saver.attach(engine, {"model": model})
        logger = RankZero(lambda: ignite.handlers.TensorboardLogger(tmp_path / "logs"))
        logger.attach(engine, OutputHandler("train", output_transform=float), Events.ITERATION_COMPLETED)
        engine.run(range(2))
        logger.close()

    ranks.run(job)
    assert [path.name for path in (tmp_path / "saved").iterdir()] == ["model_2.pt"]
    assert len(event_files(tmp_path / "logs")) == 1
    assert steps(tmp_path / "logs") == {"train/output": [1, 2]}


@pytest.mark.ranks(backends=["gloo", "horovod"], min_size=2)
@pytest.mark.parametrize("has_looked", [False, True])
def test_the_users_own_ignite_metrics_still_span_all_ranks(ranks, has_looked):
    def job():
        forget_ignites_view()
        if has_looked:
            ignite.distributed.get_rank()
        engine, sizes = echo(), []
        RankZero(
            lambda: lambda: sizes.append(ignite.distributed.get_world_size()), event=Events.STARTED
        ).attach(engine)
        ignite.metrics.Average().attach(engine, "mean")
        return engine.run([2.0 * world().rank]).metrics["mean"], sizes

    assert ranks.run(job) == [(ranks.size - 1, [1])] + [(ranks.size - 1, [])] * (ranks.size - 1)


@pytest.mark.ranks(backends=["gloo"], min_size=2, max_size=2)
@pytest.mark.slow
def test_monais_own_handlers_do_not_wait_for_the_other_ranks(ranks, tmp_path):
    pytest.importorskip("monai")

    def job():
        from monai.handlers import CheckpointSaver

        forget_ignites_view()
        engine, to_save = echo(), {"model": torch.nn.Linear(1, 1)}
        RankZero(lambda: CheckpointSaver(str(tmp_path), to_save, save_interval=1)).attach(engine)
        engine.run([0])

    ranks.run(job)
    assert [path.name for path in tmp_path.iterdir()] == ["model_epoch=1.pt"]


@pytest.mark.ranks(min_size=2, max_size=2)
def test_the_others_hear_of_a_factory_that_raises(ranks):
    def job():
        engine = echo()
        RankZero(lambda: 1 / 0).attach(engine)
        engine.add_event_handler(Events.COMPLETED, lambda: world().barrier())
        return error_of(engine.run, [0])

    assert all("ZeroDivisionError" in error for error in ranks.run(job))


def test_one_handler_serves_two_engines():
    first, second, wrapper = echo(), echo(), RankZero(Recorder)
    wrapper.attach(first, Events.COMPLETED)
    wrapper.attach(second, events=Events.ITERATION_COMPLETED)
    first.run(range(5))
    second.run(range(2))
    assert wrapper.handler.seen == [5, 1, 2]


def test_a_factory_that_takes_the_engine_does_the_attaching():
    engine, recorder = echo(), Recorder()
    RankZero(lambda engine: recorder.attach(engine)).attach(engine)
    engine.run(range(2))
    assert recorder.seen == [0, 2]


def test_a_wrapped_handler_runs_after_the_metrics_and_can_be_removed():
    engine, seen = echo(), []
    wrapper = RankZero(
        lambda: lambda: seen.append(engine.state.metrics["mean"]), event=Events.EPOCH_COMPLETED
    )
    wrapper.attach(engine)
    ignite.metrics.MetricsLambda(lambda: 0.5).attach(engine, "mean")
    engine.run([0])
    engine.remove_event_handler(wrapper.handler, Events.EPOCH_COMPLETED)
    engine.run([0])
    assert seen == [0.5]


def test_it_can_wrap_a_reporting_handler_of_ours(tmp_path):
    engine = echo()
    RankZero(lambda: TensorBoard(tmp_path)).attach(engine)
    engine.run([0.5], max_epochs=2)
    assert steps(tmp_path) == {"train/loss": [1, 2]}


def test_bad_factories():
    with pytest.raises(TypeError, match="must build the handler"):
        RankZero(Recorder())
    with pytest.raises(TypeError, match="must be callable"):
        RankZero("logger")
    engine = echo()
    RankZero(lambda: print).attach(engine)
    with pytest.raises(TypeError, match="pass event="):
        engine.run([0])
