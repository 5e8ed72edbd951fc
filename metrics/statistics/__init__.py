"""Statistics: what a metric's ``terms`` returns. They merge without rounding, so order cannot matter."""

from .base import Statistic
from .counts import Count, Histogram
from .extremes import Max, Min
from .flags import Invalid, NaNs, Suspect
from .samples import Samples
from .sums import Sum

__all__ = ["Count", "Histogram", "Invalid", "Max", "Min", "NaNs", "Samples", "Statistic", "Sum", "Suspect"]
