"""Runs attempts in another Python, since torch-xla needs an environment of its own.

That Python runs this file as a script. It lives as long as the campaign, so it imports torch only once.
"""

import os
import subprocess
import sys
from multiprocessing.connection import Connection, Pipe

import attempts


class XlaInterpreter:
    def __init__(self, python):
        self._python, self._process = python, None

    def run(self, launcher, size, order):
        """As `attempts.run`."""
        if self._process is None:
            self._start()
        try:
            self._connection.send((launcher, size, order))
            return self._connection.recv()
        except (EOFError, ConnectionError):
            raise RuntimeError(f"{self._python} ended with status {self._process.wait()}") from None

    def close(self):
        if self._process is not None:
            self._connection.close()
            self._process.wait()

    def _start(self):
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [self._python, __file__, str(theirs.fileno())],
                env=os.environ | {"PJRT_DEVICE": "CPU"},
                pass_fds=[theirs.fileno()],
            )


def has_xla(python):
    probe = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('torch_xla'))"
    try:
        return subprocess.run([python, "-c", probe]).returncode == 0
    except OSError:
        return False


def _serve(connection):
    while True:
        try:
            request = connection.recv()
        except EOFError:
            return
        connection.send(attempts.run(*request))


if __name__ == "__main__":
    # A rank that inherited it would keep the campaign from seeing this process end.
    os.set_inheritable(int(sys.argv[1]), False)
    _serve(Connection(int(sys.argv[1])))
