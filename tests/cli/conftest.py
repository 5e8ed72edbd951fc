import sys

import pytest

from instep.cli import main
from instep.distributed.launcher.registry import launcher_for


@pytest.fixture
def instep(tmp_path, monkeypatch, capsys):
    """Runs the command in this process and an empty folder. Returns the status, the output and the errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PJRT_DEVICE", "CPU")

    def instep(*argv):
        with monkeypatch.context() as patch:
            # A script that runs on threads takes these over.
            patch.setattr(sys, "argv", list(sys.argv))
            patch.setattr(sys, "path", list(sys.path))
            for name in ("__main__", "__mp_main__"):
                patch.setitem(sys.modules, name, sys.modules["__main__"])
            try:
                status = main(argv)
            except SystemExit as request:
                status = request.code
        return status, *capsys.readouterr()

    return instep


@pytest.fixture(
    params=[
        pytest.param("gloo", marks=pytest.mark.gloo),
        pytest.param("threads", marks=pytest.mark.threads),
        pytest.param("horovod", marks=pytest.mark.horovod),
        pytest.param("xla", marks=pytest.mark.tpu),
    ]
)
def backend(request, monkeypatch):
    """Each backend that runs two ranks on a CPU. One that was asked for with --backend must be there."""
    monkeypatch.setenv("PJRT_DEVICE", "CPU")
    if reason := launcher_for(request.param).missing(2):
        (pytest.fail if request.param in (request.config.getoption("--backend") or ()) else pytest.skip)(
            reason
        )
    return request.param
