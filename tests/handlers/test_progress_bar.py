import io
import re

import pytest
import torch
from ignite.engine import Engine, Events

from instep.distributed import world
from instep.handlers import ProgressBar, Validation

from helpers import exchanges_so_far, on_device


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def frames(self):
        """The title, count and values of each bar that was drawn, without repeats."""
        pattern = r"([\w \[\]/?]+): \[(\d+/[\d?]+)\](?: +\d+%\|[^,\[]*)?(?:, (.*?))? \[\d\d:"
        return list(dict.fromkeys(re.findall(pattern, self.getvalue().replace("\x1b[A", "\r"))))


def watched(engine, *, persist=True, **attach):
    terminal = Terminal()
    ProgressBar(persist, file=terminal, mininterval=0, miniters=1).attach(engine, **attach)
    return terminal


def idle():
    return Engine(lambda engine, batch: None)


def test_the_job_has_one_bar(ranks):
    def job():
        before, terminal = exchanges_so_far(), Terminal()
        trainer = Engine(lambda engine, batch: on_device(batch + 10.0 * world().rank))
        bar = ProgressBar(file=terminal, mininterval=0)
        bar.attach(trainer)
        trainer.run([1, 2], max_epochs=2)
        bar.log_message("done")
        return terminal.frames(), terminal.getvalue(), exchanges_so_far() - before

    (frames, text, exchanges), *others = ranks.run(job)
    assert [frame for frame in frames if frame[2]] == [
        (f"Epoch [{epoch}/2]", f"{step}/2", f"loss={step}") for epoch in (1, 2) for step in (1, 2)
    ]
    assert (text.count("done"), exchanges) == (1, 0)
    assert others == [([], "", 0)] * (ranks.size - 1)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ""),
        ({"persist": True, "disable": True}, ""),
        (
            {"persist": True},
            r"Epoch \[1/2\]: \[3/3\], loss=0.5 \[.*\]\nEpoch \[2/2\]: \[3/3\], loss=0.5 \[.*\]\n",
        ),
        ({"disable": False}, r"(?s)\rEpoch \[1/2\]: \[1/3\].*"),
    ],
)
def test_in_a_log_file(capsys, options, expected):
    trainer = Engine(lambda engine, batch: 0.5)
    ProgressBar(**options).attach(trainer)
    trainer.run(range(3), max_epochs=2)
    assert re.fullmatch(expected, capsys.readouterr().err)


def test_the_values_beside_the_bar():
    trainer = Engine(lambda engine, batch: (0.25, None))
    metrics = {"iou": torch.tensor([0.5, 1.0]), "matrix": torch.eye(2), "report": {"f": 0.75}}
    trainer.on(Events.ITERATION_COMPLETED)(lambda: trainer.state.metrics.update(metrics))
    terminal = watched(
        trainer, metric_names="all", output_transform=lambda output: output[0], state_attributes=["epoch"]
    )
    trainer.run([0])
    expected = "iou_0=0.5, iou_1=1, report_f=0.75, output=0.25, epoch=1"
    assert terminal.frames()[-1] == ("Iteration", "1/1", expected)


def test_a_metric_of_the_epoch_is_on_the_finished_bar_and_only_a_wrong_name_warns():
    trainer = idle()
    terminal = watched(trainer, metric_names=["score", "typo"])
    trainer.on(Events.EPOCH_COMPLETED)(lambda: trainer.state.metrics.update(score=0.5))
    with pytest.warns(UserWarning, match=r"has \['typo'\]") as caught:
        trainer.run(range(2), max_epochs=2)
    assert len(caught) == 1
    assert ("Epoch [1/2]", "2/2", "score=0.5") in terminal.frames()


def test_one_handler_serves_a_trainer_and_its_evaluator():
    trainer, evaluator, terminal = idle(), idle(), Terminal()
    bar = ProgressBar(file=terminal, mininterval=0)
    bar.attach(trainer)
    bar.attach(evaluator)
    Validation(evaluator, range(2), event=Events.ITERATION_COMPLETED(once=2)).attach(trainer)
    trainer.run(range(3))
    assert [frame[:2] for frame in terminal.frames()] == [
        ("Iteration", "1/3"),
        ("Validation", "1/2"),
        ("Validation", "2/2"),
        ("Iteration", "2/3"),
        ("Iteration", "3/3"),
    ]
    assert bar.pbar is None


@pytest.mark.parametrize(
    ("attach", "counts"),
    [
        ({"closing_event_name": Events.COMPLETED}, ["1/4", "2/4", "3/4", "4/4"]),
        ({"event_name": Events.EPOCH_COMPLETED, "closing_event_name": Events.COMPLETED}, ["1/2", "2/2"]),
        ({"event_name": Events.ITERATION_COMPLETED(every=2)}, ["2/2", "2/2"]),
    ],
)
def test_other_events(attach, counts):
    trainer = idle()
    terminal = watched(trainer, **attach)
    trainer.run(range(2), max_epochs=2)
    assert [count for _, count, _ in terminal.frames()] == counts


def test_a_resumed_and_stopped_epoch_shows_only_its_own_steps():
    trainer = idle()
    terminal = watched(trainer)
    trainer.on(Events.ITERATION_COMPLETED(once=9))(lambda: trainer.terminate(skip_completed=True))
    trainer.load_state_dict({"iteration": 7, "epoch_length": 5, "max_epochs": 3})
    trainer.run(range(5))
    assert terminal.frames() == [("Epoch [2/3]", "3/5", ""), ("Epoch [2/3]", "4/5", "")]
    assert terminal.getvalue().endswith("\n")


def test_data_of_unknown_length():
    trainer = idle()
    terminal = watched(trainer, persist=False)
    trainer.run(iter(range(2)))
    assert [count for _, count, _ in terminal.frames()] == ["1/?", "2/?"]


def test_the_output_is_not_read_at_steps_that_are_not_drawn():
    trainer, read = Engine(lambda engine, batch: batch), []
    ProgressBar(file=Terminal(), mininterval=3600).attach(trainer, output_transform=read.append)
    trainer.run(range(50))
    assert read == [0, 49]


@pytest.mark.parametrize(
    ("attach", "message"),
    [
        ({"event_name": "step"}, "must be among"),
        ({"event_name": Events.EPOCH_COMPLETED}, "must come before"),
        ({"closing_event_name": Events.EPOCH_COMPLETED(every=2)}, "no filter"),
        ({"metric_names": "loss"}, "metric_names must be"),
        ({"output_transform": "loss"}, "must be callable"),
    ],
)
def test_bad_arguments(attach, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ProgressBar().attach(idle(), **attach)
