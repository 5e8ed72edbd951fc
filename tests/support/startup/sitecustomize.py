"""Every interpreter that a test starts runs this first. It makes a short job about a third cheaper.

Importing torch and ignite makes hundreds of thousands of objects that live for good. By default the garbage
collector walks through them many times during the import, and again at exit.
"""

import atexit
import gc

gc.set_threshold(50_000)
atexit.register(gc.freeze)
