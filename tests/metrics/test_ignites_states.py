"""States that ignite's metrics saved."""

import ignite.handlers
import ignite.metrics
import pytest
import torch
from ignite.engine import Engine, Events

import instep.metrics
from instep.distributed import world
from instep.handlers import Checkpoint, DiskSaver
from instep.metrics import Accuracy, RunningAverage

from custom_metrics import MeanError, mean_error_on

pytestmark = pytest.mark.filterwarnings("error")

KEY = "__metric_state_per_rank"
STEPS = [
    (torch.eye(2)[[1, 1, 0, 1]], torch.tensor(y))
    for y in ([1, 1, 0, 1], [0, 1, 0, 0], [1, 0, 0, 1], [0, 0, 1, 1])
]
AVERAGES = {
    "number": lambda m: m.RunningAverage(output_transform=lambda out: out[1].sum().item(), alpha=0.5),
    "tensor": lambda m: m.RunningAverage(output_transform=lambda out: out[1].float().mean(), alpha=0.5),
    "Accuracy": lambda m: m.RunningAverage(m.Accuracy(), alpha=0.5),
    "arithmetic": lambda m: m.RunningAverage(100 * m.Accuracy(), alpha=0.5),
    "Fbeta": lambda m: m.RunningAverage(m.Fbeta(1), alpha=0.5),
    "Precision": lambda m: m.RunningAverage(m.Precision(average=True), alpha=0.5),
}


def trainer_with(metric):
    trainer = Engine(lambda engine, _: STEPS[engine.state.iteration - 1])
    # ignite's average does not feed the operands of its source.
    if type(source := vars(metric).get("src")) is ignite.metrics.MetricsLambda:
        trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: source.update(trainer.state.output))
        source.iteration_completed = lambda engine: None
    metric.attach(trainer, "result")
    return trainer


def saved_by_ignite(folder, metric):
    """After the first of two epochs."""
    trainer, layer = trainer_with(metric), torch.nn.Linear(1, 1)
    torch.nn.init.constant_(layer.weight, 7)
    checkpoint = ignite.handlers.Checkpoint(
        {"trainer": trainer, "metric": metric, "layer": layer}, str(folder)
    )
    trainer.add_event_handler(Events.EPOCH_COMPLETED(once=1), checkpoint)
    return trainer.run(range(2), max_epochs=2).metrics["result"], checkpoint.last_checkpoint


@pytest.mark.parametrize("how", ["load_objects", "resume", "by hand"])
@pytest.mark.parametrize("source", AVERAGES)
def test_a_running_average_goes_on_from_ignites(tmp_path, source, how):
    expected, path = saved_by_ignite(tmp_path, AVERAGES[source](ignite.metrics))
    trainer = trainer_with(metric := AVERAGES[source](instep.metrics))
    objects = {"trainer": trainer, "metric": metric, "layer": torch.nn.Linear(1, 1)}
    if how == "resume":
        checkpoint = Checkpoint(objects, DiskSaver(tmp_path, require_empty=False), resume=True)
        checkpoint.attach(trainer)
    elif how == "load_objects":
        Checkpoint.load_objects(objects, path)
    else:
        for name, state in torch.load(path, weights_only=True).items():
            objects[name].load_state_dict(state)
    assert trainer.run(range(2), max_epochs=2).metrics["result"] == pytest.approx(expected, rel=1e-12)
    assert objects["layer"].weight.item() == 7


def test_at_another_world_size(ranks):
    def job():
        average, mean = RunningAverage(Accuracy(), alpha=0.5), MeanError()
        empty = {"_num_correct": torch.tensor(0), "_num_examples": 0}
        average.load_state_dict({KEY: [{"_value": 0.25, "src": empty}] * 2})
        average.update(([1], [int(world().rank == 0)]))
        mean.load_state_dict({KEY: [{"_sum": torch.tensor(s), "_rows": n} for s, n in ((1.0, 1), (8.0, 2))]})
        return average.compute(), mean.compute()

    assert ranks.run(job) == [(0.125 + 0.5 * (1 / ranks.size), 3)] * ranks.size


@pytest.mark.parametrize(
    "make",
    [
        lambda m: m.Accuracy(),
        lambda m: m.Fbeta(1),
        lambda m: 1 - m.Accuracy(),
        lambda m: m.ConfusionMatrix(2),
        lambda m: m.MetricGroup({"accuracy": m.Accuracy()}),
    ],
)
def test_a_state_that_is_not_enough_is_told_of_and_the_rest_loads(tmp_path, make):
    _, path = saved_by_ignite(tmp_path, make(ignite.metrics))
    objects = {"metric": make(instep.metrics), "layer": torch.nn.Linear(1, 1)}
    with pytest.warns(UserWarning, match="does not load the state that ignite's saved"):
        Checkpoint.load_objects(objects, path)
    assert objects["layer"].weight.item() == 7
    # Where there are no samples, none are lost.
    make(instep.metrics).load_state_dict(make(ignite.metrics).state_dict())


def test_samples_of_a_step_that_was_under_way_are_told_of():
    theirs, ours = ignite.metrics.RunningAverage(ignite.metrics.Accuracy()), RunningAverage(Accuracy())
    theirs.src.update(STEPS[1])
    theirs.update(None)
    theirs.src.update(STEPS[0])
    with pytest.warns(UserWarning, match="Accuracy does not load"):
        ours.load_state_dict(theirs.state_dict())
    assert ours.compute() == 0.5


@pytest.mark.parametrize(
    "wrap", [lambda m, own: own, lambda m, own: 2 * own + 1, lambda m, own: m.MetricGroup({"a": own})]
)
def test_a_metric_in_ignites_style_loads_what_it_saved_on_ignites_base(wrap):
    theirs, ours = wrap(ignite.metrics, mean_error_on("ignite")()), wrap(instep.metrics, MeanError())
    theirs.update((torch.zeros(2), torch.tensor([1.0, 4.0])))
    ours.load_state_dict(theirs.state_dict())
    assert ours.compute() == theirs.compute()


@pytest.mark.parametrize(
    ("make", "by_rank", "message"),
    [
        (MeanError, [], "has a dict for each rank"),
        (MeanError, [{"_sum": 1}], r"lacks \['_rows'\]"),
        (lambda: RunningAverage(Accuracy()), [{"_sum": 1}], "No RunningAverage saved this state"),
        (lambda: RunningAverage(Accuracy()), [{"_value": 1, "src": None}], "only one has a src"),
    ],
)
def test_the_state_of_another_metric_is_refused(make, by_rank, message):
    with pytest.raises(ValueError, match=message):
        make().load_state_dict({KEY: by_rank})
