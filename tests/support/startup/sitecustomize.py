"""Every interpreter that a test starts runs this first. It makes a short job about a third cheaper.

Importing torch and ignite makes hundreds of thousands of objects that live for good. By default the garbage
collector walks through them many times during the import, and again at exit.
"""

import atexit
import gc
import os


def finish_starting():
    """For a process that runs many tests, and should not keep one's garbage for the next."""
    gc.freeze()
    gc.set_threshold(700)  # the default of Python 3.10


gc.set_threshold(50_000)
atexit.register(gc.freeze)
os.register_at_fork(after_in_child=finish_starting)
