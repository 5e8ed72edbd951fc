"""Says who is stuck and where, when ranks have waited long in any collective.

`observer` sees where one rank is, `inquiry` collects that from all ranks, `findings` makes the report,
and `thread` runs them and acts on it.
"""

from .findings import Findings
from .inquiry import Timing
from .observer import Stay
from .thread import Report, Watchdog, supervised, watchdog_of

__all__ = ["Findings", "Report", "Stay", "Timing", "Watchdog", "supervised", "watchdog_of"]
