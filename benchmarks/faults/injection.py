"""Brings a fault about inside a rank, with real signals and real failures of the file system."""

import errno
import faulthandler
import os
import resource
import signal
import subprocess
import sys
import time
from functools import partial

import journal
import sticking
from changes import Changes
from ignite.engine import Events
from plan import ORDINARY
from plan_of_saves import actor_of

from instep.distributed import world
from instep.distributed.launcher.main_thread import call_on_main_thread

ERROR_TEXT = "an injected error"
SHORT_PAUSE_SECONDS = 1
# The campaign makes it once it has cut the network.
CUT_FILE = "cut"
# Longer than the ranks take to agree on a stop.
_SLOW_WRITE_SECONDS = 1.5


class Injector:
    """Arms the order's fault, if it has one. It strikes at the first chance from the order's step on."""

    def __init__(self, order, job, notes):
        self._order, self._trial, self._step = order, order.trial, order.step
        self._job, self._notes = job, notes
        self._has_struck = False
        self._file_limit = resource.getrlimit(resource.RLIMIT_FSIZE)

    def __enter__(self):
        if self._order.saving != ORDINARY:
            point = self._order.point if self._trial and actor_of(self._trial) == world().rank else None
            Changes(self._job.trainer, self._notes, point, self._strike_in_a_save).watch()
        if self._trial is None or self._order.point is not None:
            return
        kind, form = self._trial.kind, self._trial.form
        if kind == "damage" and self._order.saving.is_in_background:
            # It is a finished checkpoint that gets damaged.
            self._job.trainer.add_event_handler(
                Events.ITERATION_STARTED(once=self._step), self._job.latest.wait
            )
        if self._trial.short_deadline:
            self._shorten_the_deadline_in_time()
        if kind == "unequal steps" and self._trial.has_fewer_steps(world().rank):
            trainer = self._job.trainer
            end = trainer.terminate if form == "a shorter run" else trainer.terminate_epoch
            self._at("after a step", end)
        if kind == "unequal steps" or world().rank != self._trial.rank:
            return
        if kind in ("kill the writer", "full disk"):
            sys.addaudithook(self._watch_files)
            self._job.trainer.add_event_handler(Events.ITERATION_STARTED, self._free_the_disk)
        elif kind == "sigterm":
            self._at("before a step", self._give_notice)
        elif kind == "damage":
            # The campaign damages the file once the job is gone.
            self._at("after a step", _kill)
        elif kind == "stuck in a step":
            self._at("in the model", sticking.WAYS[form])
        elif kind == "stuck in the loader":
            self._in_the_data_set(sticking.WAYS[form])
        elif form == "between parts":
            self._at("before a step", partial(self._order.bucket.server.fail, "PUT", "partNumber=2"))
        elif kind == "network cut":
            self._at("before a step", self._wait_for_the_cut)
        else:
            actions = {
                "kill": _kill,
                "elastic restart": _kill,
                "short pause": _pause_briefly,
                "long pause": _pause,
            }
            self._at(form, actions.get(kind, _raise))

    def __exit__(self, *_):
        self._free_the_disk()

    def _free_the_disk(self):
        resource.setrlimit(resource.RLIMIT_FSIZE, self._file_limit)

    def _shorten_the_deadline_in_time(self):
        """On all ranks, and as late as can be, since until the fault a busy machine must cause no alarm."""
        if self._trial.form == "in validation":
            engine, event, ahead = self._job.evaluator, Events.STARTED, 0
        else:
            engine, event, ahead = self._job.trainer, Events.GET_BATCH_STARTED, 1

        def shorten():
            if self._is_due(ahead):
                os.environ["INSTEP_TIMEOUT"] = str(self._trial.short_deadline)
                if self._trial.needs_the_watchdog_to_end:
                    os.environ["INSTEP_WATCHDOG"] = "end"
                # If a rank overstays the deadline, its log shows where it was.
                faulthandler.dump_traceback_later(5 * self._trial.short_deadline)

        engine.add_event_handler(event, shorten)

    def _is_due(self, ahead=0):
        return not self._has_struck and self._job.trainer.state.iteration + ahead >= self._step

    def _strike(self, action, **facts):
        self._has_struck = True
        self._notes.write("fault", step=self._job.trainer.state.iteration, **facts)
        action()

    def _strike_in_a_save(self, name):
        action = {
            "kill in a save": partial(self._signal_the_faulty_rank, signal.SIGKILL),
            "sigterm": self._give_notice_and_write_slowly,
            "failed write": _refuse_the_write,
            "failed store": partial(self._break_the_store, name),
        }[self._trial.kind]
        if self._trial.is_slow:
            time.sleep(_SLOW_WRITE_SECONDS)
        self._strike(action, at=name)

    def _signal_the_faulty_rank(self, number):
        (process,) = (
            note for note in journal.read(self._order.folder, "process") if note.rank == self._trial.rank
        )
        os.kill(process.pid, number)

    def _give_notice_and_write_slowly(self):
        self._signal_the_faulty_rank(signal.SIGTERM)
        time.sleep(_SLOW_WRITE_SECONDS)

    def _break_the_store(self, name):
        form, server = self._trial.form, self._order.bucket.server
        if form == "goes down":
            server.fail(drops_connection=True)
        else:
            times = 1 if form == "drops a file once" else None
            server.fail("PUT", name, times=times, drops_connection=form != "refuses a file")

    def _at(self, moment, action):
        def strike_if_due(*_):
            if self._is_due():
                self._strike(action)

        if moment == "in the model":
            self._job.model.register_forward_hook(strike_if_due)
            return
        engine, event = {
            "before a step": (self._job.trainer, Events.ITERATION_STARTED),
            "after a step": (self._job.trainer, Events.ITERATION_COMPLETED),
            "after an epoch": (self._job.trainer, Events.EPOCH_COMPLETED),
            "in validation": (self._job.evaluator, Events.ITERATION_COMPLETED),
        }[moment]
        engine.add_event_handler(event, strike_if_due)

    def _in_the_data_set(self, action):
        dataset, injector = self._job.loader.dataset, self

        class Faulty(type(dataset)):
            def __getitem__(self, index):
                # An engine counts an iteration once it has the batch.
                if injector._is_due(ahead=1):
                    injector._strike(action)
                return super().__getitem__(index)

        dataset.__class__ = Faulty

    def _wait_for_the_cut(self):
        """The campaign watches the journal, and cuts from outside the host."""
        while not (self._order.folder / CUT_FILE).exists():
            time.sleep(0.01)

    def _give_notice(self):
        if self._trial.form != "to the whole job":
            signal.raise_signal(signal.SIGTERM)
        elif self._trial.launcher == "torchrun":
            for pid in {note.parent for note in journal.read(self._order.folder, "process")}:
                os.kill(pid, signal.SIGTERM)
            # The job is so short that it could end before the launchers have passed the signal on.
            time.sleep(1)
        else:
            for note in journal.read(self._order.folder, "process"):
                os.killpg(note.group, signal.SIGTERM)
        if self._trial.form == "twice":
            self._job.trainer.add_event_handler(Events.TERMINATE, lambda: signal.raise_signal(signal.SIGTERM))

    def _watch_files(self, event, arguments):
        """Python's audit events tell of each file operation just before it happens."""
        awaited = {
            "in the write": "open",
            "before the rename": "os.rename",
            "before the removal": "os.remove",
        }
        if event != awaited[self._trial.form] or not self._is_due():
            return
        path = str(arguments[0])
        if not path.startswith(f"{self._order.run_folder}{os.sep}") or "tfevents" in path:
            return
        if event == "os.rename" or (event == "os.remove" and path.endswith(".pt")):
            self._strike(_kill)
        elif event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            self._strike(self._limit_file_size)

    def _limit_file_size(self):
        """The kernel refuses the write that passes the limit, or kills the writer there."""
        if self._trial.kind == "kill the writer":
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            call_on_main_thread(partial(signal.signal, signal.SIGXFSZ, signal.SIG_DFL))
        # Every checkpoint holds the weights, so the limit is inside the file.
        weights = sum(parameter.nbytes for parameter in self._job.model.parameters())
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(self._trial.where * weights), self._file_limit[1]))


def _kill():
    os.kill(os.getpid(), signal.SIGKILL)


def _pause():
    os.kill(os.getpid(), signal.SIGSTOP)


def _pause_briefly():
    script = f"kill -STOP $PPID; sleep {SHORT_PAUSE_SECONDS}; kill -CONT $PPID"
    subprocess.run(["sh", "-c", script], check=True)


def _refuse_the_write():
    raise OSError(errno.ENOSPC, ERROR_TEXT)


def _raise():
    raise RuntimeError(ERROR_TEXT)
