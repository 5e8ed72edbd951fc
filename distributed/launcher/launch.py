"""`launch`: one call that runs a function on every rank."""

import atexit
import contextvars
import copy
import os
import signal
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, TypeVar

import torch

from ...common.arguments import check_callable, check_int
from ..backends import threads
from ..backends.base import Launcher
from ..backends.horovod import horovod_has_mpi
from ..backends.launcher_variables import OPEN_MPI
from ..discovery import channel_of, running_backend
from ..errors import JobExit, OutOfStepError
from ..exchange import wire
from ..horovod_config import horovod_env, launch_env
from .external import OuterLauncher, outer_launcher
from .job import Job
from .main_thread import ThreadHost
from .outcomes import Outcome, Outcomes, is_in_step, run_in_step
from .registry import launcher_for

T = TypeVar("T")

_BACKENDS_UNDER = {
    "torchrun": ("gloo", "nccl"),
    "srun": ("gloo", "nccl"),
    "horovodrun": ("horovod",),
    "mpirun": ("gloo", "nccl", "horovod"),
}


def launch(
    fn: Callable[..., T],
    *args: Any,
    backend: str | None = None,
    nprocs: int | None = None,
    config: str | os.PathLike[str] | Mapping[str, Any] | None = None,
) -> list[T]:
    """Starts ranks on this machine, runs ``fn(*args)`` on each, and returns the results in rank order.

    Call it under ``if __name__ == "__main__":``, because new ranks import the script. However the call
    ends, it leaves no process behind.

    It passes SIGTERM, SIGINT, SIGUSR1 and SIGUSR2 on to the processes that it starts, and a second Ctrl-C
    kills them. Each uses one CPU thread unless ``OMP_NUM_THREADS`` is set, because a model's outputs can
    change with the number of threads.

    Under torchrun, horovodrun, mpirun or srun, or inside a job that is already running, it starts nothing.
    It joins that job, and runs ``fn`` in this process. It warns if the job has another backend than
    ``backend``, or if ``nprocs`` is neither the job's size nor the number of its ranks on this machine.
    The ranks then send each other their results, so a result that `Group` cannot send is None on the other
    ranks, with a warning. The exception is ``backend="threads"``, which always starts ranks of its own.

    Example:
        >>> from instep.distributed import world
        >>> def job(base):
        ...     return world().all_reduce(base + world().rank)
        >>> launch(job, 10, backend="threads", nprocs=3)
        [33, 33, 33]

    Args:
        fn: The function to run. It may be a closure or a lambda. To reach new processes and come back,
            it, its arguments and its result must be picklable by cloudpickle.
        *args: Its arguments. Each rank gets a copy of its own.
        backend: "gloo", "nccl", "horovod", "xla" or "threads". The default is NCCL if there is a GPU, and
            otherwise Gloo. It is Horovod if ``config`` is given, under horovodrun, and under Open MPI if
            Horovod was built with MPI.
        nprocs: The number of ranks. The default is one for each GPU or XLA device, and one on Gloo or
            threads.
        config: The path of Horovod's YAML file, or a mapping like it. See `horovod_env`.

    Raises:
        RankFailedError: A rank raised an exception. The message has the rank and its traceback, and
            ``__cause__`` is the original. In a job that this call only joined, that rank raises the
            original itself.
        OutOfStepError: A rank died or the ranks fell out of step. The subclass says which. If a rank raised
            it, the message ends with that rank's traceback.
        SystemExit: `Preemption` stopped the ranks, and was given this ``exit_code``.
    """
    check_callable("fn", fn)
    if nprocs is not None:
        check_int("nprocs", nprocs, minimum=1)
    outer, asked = outer_launcher(), backend
    backend = backend or _default_backend(outer, config)
    launcher = launcher_for(backend)
    if config is not None and backend != "horovod":
        warnings.warn(f"config is Horovod's, and has no effect on the {backend} backend", stacklevel=2)
    # Under a launcher the controller is not ours to choose.
    translate = launch_env if outer is None else horovod_env
    environ = translate(config) if backend == "horovod" else {}
    call = partial(fn, *args)

    if backend == "threads":
        return _run_on_threads(fn, args, nprocs or 1)
    if _is_in_a_job(backend, nprocs):
        if not environ.items() <= os.environ.items():
            warnings.warn("config has no effect, since the job is already running", stacklevel=2)
        _warn_if_overruled("This job is already running", outer, asked, nprocs)
        return _run_as_member(call)
    if outer is not None:
        launcher = _join(outer, backend, environ)
        _warn_if_overruled(f"{outer.name} started this job", outer, backend, nprocs)
        return _run_as_joined(launcher, call)

    nprocs = nprocs or launcher.default_nprocs()
    if reason := launcher.missing(nprocs):
        raise RuntimeError(f"Cannot launch on {backend}: {reason}")
    with closing(Job(backend, nprocs, environ)) as job, _forwarding_signals(job):
        return job.run(call)


def _default_backend(outer: OuterLauncher | None, config: object) -> str:
    if config is not None or (outer is not None and outer.name == "horovodrun"):
        return "horovod"
    if outer is not None and outer.variables is OPEN_MPI and horovod_has_mpi():
        return "horovod"
    return "nccl" if torch.cuda.is_available() else "gloo"


def _warn_if_overruled(
    cause: str, outer: OuterLauncher | None, backend: str | None, nprocs: int | None
) -> None:
    """In a job that this call did not start. ``nprocs`` may count all its ranks, or this machine's."""
    job = channel_of(None).backend
    if backend not in (None, job.name):
        warnings.warn(f"{cause}, so it runs on {job.name} and not on {backend}", stacklevel=3)
    if job.name == "xla":
        local_size = launcher_for("xla").default_nprocs()
    else:
        local_size = outer.local_size if outer is not None and outer.size == job.size else None
    if nprocs not in (None, job.size, local_size):
        warnings.warn(f"{cause}, so its size is {job.size} and nprocs={nprocs} has no effect", stacklevel=3)


def _is_in_a_job(wanted: str, nprocs: int | None) -> bool:
    running = running_backend()
    if running is not None and running.name == "xla" and running.size == 1:
        # A lone XLA device is in use as soon as anything touches it, which is no sign of a job.
        return (wanted == "xla" and nprocs in (None, 1)) or "PJRT_LOCAL_PROCESS_RANK" in os.environ
    return running is not None


def _run_on_threads(fn: Callable[..., T], args: tuple[Any, ...], size: int) -> list[T]:
    outcomes, host = Outcomes(size), ThreadHost()

    def run_rank(become: Callable[[], None], own_args: tuple[Any, ...]) -> None:
        become()
        outcomes.add(Outcome.of(partial(fn, *own_args), outcomes.add))

    # Each rank gets arguments of its own, as it would in a process.
    copies = [contextvars.Context().run(copy.deepcopy, args) for _ in range(size)]
    for rank, become in enumerate(threads.new_world(size)):
        host.start(rank, partial(run_rank, become, copies[rank]))
    while not outcomes.are_complete():
        host.serve()
    return outcomes.results()


def _join(outer: OuterLauncher, backend: str, horovod_environ: Mapping[str, str]) -> Launcher:
    """On that backend, or on the default one if this launcher cannot run it."""
    if backend not in _BACKENDS_UNDER[outer.name]:
        backend = _default_backend(outer, None)
    is_horovod_on_mpi = backend == "horovod" and outer.name == "mpirun"
    if is_horovod_on_mpi and not horovod_has_mpi():
        raise _horovod_outside_mpi("it is not installed with MPI")
    os.environ.update(horovod_environ if backend == "horovod" else outer.torch_environ())
    launcher = launcher_for(backend)
    launcher.join()
    # With another MPI library than mpirun's, each process takes itself for a whole job.
    if is_horovod_on_mpi and (size := channel_of(None).size) != outer.size:
        launcher.leave()
        raise _horovod_outside_mpi(f"it finds {size} of the {outer.size} ranks")
    return launcher


def _horovod_outside_mpi(cause: str) -> RuntimeError:
    return RuntimeError(
        f"Horovod cannot join the job that mpirun started: {cause}. Build it against this MPI library, "
        'with HOROVOD_WITH_MPI=1, or start the job with horovodrun --gloo, or pass backend="gloo" or "nccl".'
    )


def _run_as_joined(launcher: Launcher, call: Callable[[], T]) -> list[T]:
    try:
        results = _run_as_member(call)
    except JobExit:
        atexit.register(launcher.leave)
        raise
    # The job stays joined for a next launch. A new group would find stale addresses in torchrun's store.
    atexit.register(launcher.leave)
    return results


def _run_as_member(call: Callable[[], T]) -> list[T]:
    """No parent collects the results here, so they cross the wire, which takes only plain data."""
    channel = channel_of(None)
    result = sent = run_in_step(call)
    try:
        wire.encode(result)
    except TypeError:
        sent = None
        warnings.warn(
            f"A {type(result).__name__} cannot be sent, so other ranks get None for it", stacklevel=1
        )
    results: list[Any] = [None] * channel.size
    if is_in_step(channel):
        results = channel.gather("the results of launch", sent)
    results[channel.rank] = result
    return results


@contextmanager
def _forwarding_signals(job: Job) -> Iterator[None]:
    """The ranks decide what a signal means. A second Ctrl-C ends them whatever they decide."""
    interrupted = False

    def forward(number: int, _: object) -> None:
        nonlocal interrupted
        if number == signal.SIGINT:
            if interrupted:
                raise KeyboardInterrupt
            interrupted = True
        job.signal(number)

    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
    is_main = threading.current_thread() is threading.main_thread()
    earlier = {number: signal.signal(number, forward) for number in numbers if is_main}
    try:
        yield
    except OutOfStepError:
        if interrupted:
            raise KeyboardInterrupt from None
        raise
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler or signal.SIG_DFL)
