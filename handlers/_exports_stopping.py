from .preemption import Preemption
from .terminate_on_nan import TerminateOnNan
from .time_limit import TimeLimit

__all__ = ["Preemption", "TerminateOnNan", "TimeLimit"]
