"""What TextLog says of a run, and when."""

import io
import itertools
import math
import os
import re
import signal
import struct
import subprocess
import sys
from contextlib import suppress
from functools import partial

import pytest
import torch
from ignite.engine import Engine, Events
from torch.overrides import TorchFunctionMode

from instep.distributed import eval_loader, local, world
from instep.handlers import (
    Checkpoint,
    EarlyStopping,
    Preemption,
    TerminateOnNan,
    TextLog,
    TimeLimit,
    Validation,
    evaluate,
)
from instep.metrics import Average, RunningAverage

from helpers import error_of, exchanges_so_far, on_device

pytestmark = pytest.mark.filterwarnings("error")


def without_times(text):
    return re.sub(r"( in|, after) [\d.]+ s( \(\S+/s\))?", "", text).splitlines()


def logged(*engines):
    """Returns what reads the lines so far."""
    file = io.StringIO()
    for engine in engines:
        TextLog(file).attach(engine)
    return lambda: without_times(file.getvalue())


def echo():
    return Engine(lambda engine, batch: batch)


def scoring(*scores):
    evaluator, scores = Engine(lambda engine, batch: None), iter(scores)
    evaluator.on(Events.EPOCH_COMPLETED)(lambda engine: engine.state.metrics.update(score=next(scores)))
    return evaluator


def test_rank_0_tells_of_the_whole_job(ranks, tmp_path):
    def job():
        trainer = Engine(lambda engine, batch: on_device(batch + 10.0 * world().rank))
        evaluator = Engine(lambda engine, batch: on_device(batch) * [1, 2, 2][trainer.state.epoch - 1])
        Average()[0].attach(evaluator, "score")
        lines = logged(trainer)
        Validation(evaluator, eval_loader(torch.arange(7.0)[:, None], batch_size=2)).attach(trainer)
        EarlyStopping(1, "score").attach(evaluator)
        Checkpoint({"model": torch.nn.Identity()}, tmp_path, score_name="score").attach(evaluator)
        trainer.run([1, 2], max_epochs=5)
        return lines()

    first, *others = ranks.run(job)
    epoch = "Epoch {}/5: loss 1.500" + " (rank 0)" * (ranks.size > 1) + ", 2 steps"
    assert first == [
        epoch.format(1),
        "Validation at epoch 1, iteration 2: score 3.000",
        f"New best at epoch 1, iteration 2: score 3.000, saved as {tmp_path}/model_score=3.0000.pt",
        epoch.format(2),
        "Validation at epoch 2, iteration 4: score 6.000",
        f"New best at epoch 2, iteration 4: score 6.000, saved as {tmp_path}/model_score=6.0000.pt",
        epoch.format(3),
        "Validation at epoch 3, iteration 6: score 6.000",
        "Stopped by EarlyStopping at epoch 3, iteration 6: "
        "the best score is 6.0, and the last 1 did not improve",
    ]
    assert others == [[]] * (ranks.size - 1)


def test_it_does_not_communicate_and_each_group_has_its_rank_0(ranks, tmp_path):
    def job():
        before, trainer = exchanges_so_far(), echo()
        TextLog(tmp_path / "all").attach(trainer)
        TextLog(tmp_path / str(world().rank), group=local()).attach(trainer)
        trainer.run([1.0 + world().rank])
        return exchanges_so_far() - before

    assert ranks.run(job) == [0] * ranks.size
    assert (tmp_path / "all").read_text().count("Finished") == 1
    for rank in range(ranks.size):
        assert (tmp_path / str(rank)).read_text().startswith(f"Epoch 1/1: loss {rank + 1}.000, 1 step in")


def test_a_running_average_stands_for_rank_0s_loss(ranks):
    def job():
        trainer = Engine(lambda engine, batch: on_device(2.0 * world().rank))
        lines = logged(trainer)
        RunningAverage(output_transform=lambda loss: loss).attach(trainer, "loss")
        trainer.run([0])
        return lines()

    assert ranks.run(job)[0][0] == f"Epoch 1/1: loss {ranks.size - 1}.000, 1 step"


def test_a_nan_on_the_last_rank(ranks):
    def job():
        trainer = Engine(lambda engine, loss: loss if world().rank == world().size - 1 else 1.0)
        lines = logged(trainer)
        TerminateOnNan().attach(trainer)
        trainer.run([1.0, math.nan, 1.0], max_epochs=2)
        return lines()

    epoch, end = ranks.run(job)[0]
    assert re.fullmatch(r"Epoch 1/2, unfinished: loss .*, 2 steps", epoch)
    cause = f"output has a NaN on rank {ranks.size - 1}"
    assert end == f"Stopped by TerminateOnNan at epoch 1, iteration 2: {cause}"


def test_the_order_of_attaching_does_not_matter(tmp_path):
    def lines_of(order, folder):
        trainer, evaluator, file = echo(), scoring(1.0, 2.0), io.StringIO()
        best = Checkpoint({"model": torch.nn.Identity()}, folder, score_name="score")
        calls = [
            partial(TextLog(file).attach, trainer),
            partial(Validation(evaluator, [0]).attach, trainer),
            partial(Average().attach, trainer, "mean"),
            partial(best.attach, evaluator),
        ]
        for index in order:
            calls[index]()
        trainer.run([1.0], max_epochs=2)
        return tuple(without_times(file.getvalue().replace(str(folder), "")))

    (lines,) = {lines_of(order, tmp_path / str(order)) for order in itertools.permutations(range(4))}
    assert [line.split()[0] for line in lines] == ["Epoch", "Validation", "New"] * 2 + ["Finished"]
    assert lines[0] == "Epoch 1/2: loss 1.000, mean 1.000, 1 step"


class Validator:
    def __init__(self, evaluator):
        self.evaluator = evaluator

    def __call__(self):
        self.evaluator.run([0])


@pytest.mark.parametrize(
    "handler",
    [
        lambda evaluator: [lambda: evaluator.run([0])],
        lambda evaluator: [lambda: evaluate(evaluator, [0])],
        lambda evaluator: [lambda: evaluate(scoring(0.5), [0])],
        lambda evaluator: [lambda trainer, other: other.run([0]), evaluator],
        lambda evaluator: [Validator(evaluator)],
    ],
    ids=["run", "evaluate", "built in the handler", "an argument", "an attribute"],
)
def test_an_evaluator_that_a_handler_runs(handler):
    trainer = echo()
    lines = logged(trainer)
    trainer.add_event_handler(Events.ITERATION_COMPLETED(every=3), *handler(scoring(0.5, 0.5)))
    trainer.run([1.0, 1.0], max_epochs=3)
    assert lines() == [
        "Epoch 1/3: loss 1.000, 2 steps",
        "Validation at epoch 2, iteration 3: score 0.5000",
        "Epoch 2/3: loss 1.000, 2 steps",
        "Validation at epoch 3, iteration 6: score 0.5000",
        "Epoch 3/3: loss 1.000, 2 steps",
        "Finished at epoch 3, iteration 6",
    ]


def test_an_evaluator_that_is_built_as_the_trainer_starts():
    trainer, built = echo(), {}
    lines = logged(trainer)
    trainer.on(Events.STARTED)(lambda: built.update(evaluator=scoring(0.5)))
    trainer.on(Events.EPOCH_COMPLETED)(lambda: built["evaluator"].run([0]))
    trainer.run([1.0])
    assert lines()[1] == "Validation at epoch 1, iteration 1: score 0.5000"


def test_two_validations_at_one_step_are_numbered_and_no_line_comes_twice():
    trainer, first, second = echo(), scoring(1), scoring(2, 3)
    lines, of_second = logged(first, trainer, trainer, second), logged(second)
    Validation(first, [0]).attach(trainer)
    Validation(second, [0]).attach(trainer)
    trainer.run([1.0])
    evaluate(second, [0])
    assert lines() == [
        "Epoch 1/1: loss 1.000, 1 step",
        "Validation at epoch 1, iteration 1: score 1",
        "Validation 2 at epoch 1, iteration 1: score 2",
        "Finished at epoch 1, iteration 1",
        "Evaluation: score 3",
    ]
    assert of_second() == ["Validation at epoch 1, iteration 1: score 2", "Evaluation: score 3"]


def test_an_evaluator_that_serves_two_trainers_is_in_the_log_of_each():
    evaluator, logs = scoring(1, 2), []
    for trainer in echo(), echo():
        logs.append(logged(trainer))
        Validation(evaluator, [0]).attach(trainer)
        trainer.run([1.0])
    assert [[line[-7:] for line in lines() if "score" in line] for lines in logs] == [
        ["score 1"],
        ["score 2"],
    ]


def test_an_evaluation_that_is_cut_short_does_not_show_the_results_before_it():
    evaluator = scoring(0.5)
    lines = logged(evaluator)
    evaluator.run([0])
    evaluator.on(Events.ITERATION_COMPLETED)(lambda: evaluator.terminate())
    evaluator.run([0])
    assert lines() == [
        "Evaluation: score 0.5000",
        "Evaluation, unfinished: no results",
        "Stopped by terminate() at epoch 1, iteration 1",
    ]


@pytest.mark.parametrize("background", [False, True])
def test_only_the_best_file_so_far_is_told_with_the_step_that_it_is_from(tmp_path, background):
    trainer, evaluator, model = echo(), scoring(3, 4, 1), torch.nn.Linear(1, 1)
    lines = logged(trainer)
    Validation(evaluator, [0]).attach(trainer)
    Checkpoint({"model": model}, tmp_path / "latest").attach(trainer)
    options = {"n_saved": 3, "mode": "min", "background": background}
    Checkpoint({"model": model}, tmp_path, score_name="score", **options).attach(evaluator)
    trainer.run([1.0, 1.0], max_epochs=3)
    assert [line for line in lines() if "saved" in line] == [
        f"New best at epoch 1, iteration 2: score 3, saved as {tmp_path}/model_score=3.pt",
        f"New best at epoch 3, iteration 6: score 1, saved as {tmp_path}/model_score=1.pt",
    ]
    assert lines()[-1] == "Finished at epoch 3, iteration 6"


def test_a_preempted_job_and_its_resumes_share_a_file(tmp_path):
    def run():
        trainer = echo()
        TextLog(tmp_path / "logs" / "log.txt").attach(trainer)
        Checkpoint({"trainer": trainer}, tmp_path, resume=True).attach(trainer)
        Preemption(exit_code=75).attach(trainer)
        trainer.on(Events.ITERATION_COMPLETED(once=4))(lambda: signal.raise_signal(signal.SIGTERM))
        trainer.run([1.0, 2.0, 6.0], max_epochs=2)

    with pytest.raises(SystemExit):
        run()
    run()
    run()
    assert without_times((tmp_path / "logs" / "log.txt").read_text()) == [
        "Epoch 1/2: loss 3.000, 3 steps",
        "Epoch 2/2, unfinished: loss 1.000, 1 step",
        "Stopped by Preemption at epoch 2, iteration 4: SIGTERM was received on rank 0",
        f"Resumed at epoch 2, iteration 4, from {tmp_path}/trainer_4.pt",
        "Epoch 2/2: loss 4.000, 2 steps",
        "Finished at epoch 2, iteration 6",
        f"Resumed at epoch 2, iteration 6, from {tmp_path}/trainer_6.pt",
        "Finished at epoch 2, iteration 6",
    ]


def test_a_state_that_is_loaded_by_hand():
    trainer = echo()
    lines = logged(trainer)
    trainer.load_state_dict({"epoch": 1, "epoch_length": 2, "max_epochs": 2})
    trainer.run([1.0, 1.0])
    assert lines()[:2] == ["Resumed at epoch 1, iteration 2", "Epoch 2/2: loss 1.000, 2 steps"]


def fail(trainer):
    raise OSError("no\t\x1b[31mspace at s3://me:secret@bucket")


def swallow(trainer):
    trainer.on(Events.EXCEPTION_RAISED)(lambda engine, error: None)
    trainer.on(Events.EPOCH_COMPLETED)(fail)


@pytest.mark.parametrize(
    ("at_step_3", "ending"),
    [
        (lambda trainer: None, "Finished at epoch 2, iteration 4"),
        (Engine.terminate, "Stopped by terminate() at epoch 2, iteration 3"),
        (partial(Engine.terminate, skip_completed=True), "Stopped by terminate() at epoch 2, iteration 3"),
        (partial(Engine.terminate_epoch, skip_epoch_completed=True), "Finished at epoch 2, iteration 3"),
        (Engine.interrupt, "Paused by interrupt() at epoch 2, iteration 3"),
        (TimeLimit(1e-9), "Stopped by TimeLimit at epoch 2, iteration 3: the limit of 1e-09 s has passed"),
        (fail, r"Failed at epoch 2, iteration 3: OSError: no \x1b[31mspace at s3://***@bucket"),
        (swallow, "Failed at epoch 2, iteration 4: a handler of EXCEPTION_RAISED took the error"),
    ],
)
def test_why_the_run_ended(at_step_3, ending):
    trainer = echo()
    lines = logged(trainer)
    trainer.on(Events.ITERATION_COMPLETED(once=3))(lambda: at_step_3(trainer))
    error = error_of(trainer.run, [1.0, 1.0], 2)
    *epochs, last = lines()
    assert last.startswith(ending)
    assert all(line.startswith("Epoch") for line in epochs)
    assert (error is not None) == (at_step_3 is fail)


@pytest.mark.parametrize("start", ["", "\n"])
def test_only_the_first_line_of_an_error_is_logged(start):
    def step(engine, batch):
        raise RuntimeError(f"{start}Waited for rank 1.\n  rank 0: barrier")

    trainer = Engine(step)
    lines = logged(trainer)
    error_of(trainer.run, [1.0], 2)
    assert lines()[-1].endswith(": RuntimeError: Waited for rank 1. ...")


def test_max_iters_is_no_termination():
    trainer = echo()
    lines = logged(trainer)
    trainer.run([1.0, 2.0], max_iters=3)
    assert lines()[1:] == ["Epoch 2, unfinished: loss 1.000, 1 step", "Finished at epoch 2, iteration 3"]


def test_an_error_at_the_end_of_an_epoch_loses_no_line():
    trainer = echo()
    lines = logged(trainer)
    Validation(scoring(1), [0]).attach(trainer)
    trainer.on(Events.EPOCH_COMPLETED)(fail)
    with pytest.raises(OSError, match="space"):
        trainer.run([1.0])
    assert [line.split()[0] for line in lines()] == ["Epoch", "Validation", "Failed"]


def test_the_learning_rates_are_those_that_the_epoch_ended_with():
    layer = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD([{"params": layer.weight}, {"params": layer.bias, "lr": 0.5}], lr=0.1)
    trainer = Engine(lambda engine, batch: optimizer.step() or {"loss": 1.0, "aux": 2, "y": torch.ones(2)})
    trainer.on(Events.EPOCH_COMPLETED)(lambda: optimizer.param_groups[0].update(lr=0.5))
    lines = logged(trainer)
    trainer.run([0], max_epochs=2)
    assert lines()[:2] == [
        "Epoch 1/2: loss 1.000, aux 2.000, lr 0.1/0.5, 1 step",
        "Epoch 2/2: loss 1.000, aux 2.000, lr 0.5, 1 step",
    ]


def test_the_loss_is_read_once_in_a_thousand_steps_and_keeps_its_digits():
    class Reads(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("item", "tolist", "cpu", "numpy", "__float__", "__bool__"):
                read_at.append(trainer.state.iteration)
            return function(*args, **kwargs or {})

    loss, read_at = torch.zeros((), dtype=torch.bfloat16), []
    trainer = Engine(lambda engine, batch: loss.fill_(batch))
    lines = logged(trainer)
    with Reads():
        trainer.run([1, 2, 6] * 400)
    assert (read_at, lines()[0]) == ([1000, 1200], "Epoch 1/1: loss 3.000, 1200 steps")


def test_a_failed_write_warns_once_and_the_run_goes_on(tmp_path):
    trainer, obstacle = echo(), tmp_path / "logs"
    obstacle.touch()
    TextLog(obstacle / "log.txt").attach(trainer)
    trainer.on(Events.EPOCH_STARTED(once=3))(lambda: obstacle.unlink())
    with pytest.warns(UserWarning, match="TextLog cannot write") as caught:
        trainer.run([1.0], max_epochs=3)
    assert len(caught) == 1
    assert (obstacle / "log.txt").read_text().startswith("Epoch 3/3")


def test_a_stream_that_cannot_encode_a_name():
    trainer, stream = Engine(lambda engine, batch: {"Δ": 1.0}), io.TextIOWrapper(io.BytesIO(), "ascii")
    TextLog(stream).attach(trainer)
    trainer.run([0])
    assert stream.buffer.getvalue().startswith(rb"Epoch 1/1: \u0394 1.000")


@pytest.mark.parametrize(
    ("file", "message"),
    [(3, "text stream"), (io.BytesIO(), "text stream"), ("s3://bucket/log", "local path")],
)
def test_bad_files(file, message):
    with pytest.raises((TypeError, ValueError), match=message):
        TextLog(file)


WITH_BARS = """
from ignite.engine import Engine, Events
from instep.handlers import ProgressBar, TerminateOnNan, TextLog, Validation

trainer = Engine(lambda engine, batch: 1.0 if engine.state.iteration < 6 else float("nan"))
evaluator = Engine(lambda engine, batch: None)
TerminateOnNan().attach(trainer)
Validation(evaluator, range(2), event=Events.ITERATION_COMPLETED(every=2)).attach(trainer)
TextLog().attach(trainer)
for engine in trainer, evaluator:
    ProgressBar(mininterval=0, ncols=100).attach(engine)
trainer.run(range(3), max_epochs=2)
"""


def screen_after(output):
    """As a terminal shows it. tqdm moves the cursor with carriage returns and "line up" alone."""
    rows, row, column = {}, 0, 0
    for code in re.findall(r"(?s)\x1b\[A|.", output):
        if code == "\r":
            column = 0
        elif code in ("\n", "\x1b[A"):
            row += 1 if code == "\n" else -1
        else:
            rows.setdefault(row, {})[column], column = code, column + 1
    lines = ("".join(cells.get(index, " ") for index in range(max(cells) + 1)) for cells in rows.values())
    return "\n".join(line.rstrip() for _, line in sorted(zip(rows, lines, strict=True))).rstrip()


@pytest.mark.slow
def test_on_a_terminal_the_bars_leave_the_lines_whole():
    fcntl, termios = map(pytest.importorskip, ["fcntl", "termios"])
    reader, terminal = os.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 40, 120, 0, 0))
    with subprocess.Popen([sys.executable, "-c", WITH_BARS], stdout=terminal, stderr=terminal) as job:
        os.close(terminal)
        output = b""
        # Linux reports the end of a terminal's output as an error.
        with suppress(OSError), open(reader, "rb", buffering=0) as screen:
            while chunk := screen.read(4096):
                output += chunk
    assert job.returncode == 0
    assert b"Epoch [2/2]: [3/3] 100%" in output
    assert without_times(screen_after(output.decode())) == [
        "Validation at epoch 1, iteration 2: no results",
        "Epoch 1/2: loss 1.000, 3 steps",
        "Validation at epoch 2, iteration 4: no results",
        "Validation at epoch 2, iteration 6: no results",
        "TerminateOnNan stops the run at epoch 2, iteration 6: output has a NaN on rank 0",
        "Epoch 2/2, unfinished: loss nan, 3 steps",
        "Stopped by TerminateOnNan at epoch 2, iteration 6: output has a NaN on rank 0",
    ]
