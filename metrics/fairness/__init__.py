"""Differences between subgroups."""

from .by_subgroup import SubgroupMetric
from .differences import DemographicParityDifference, SubgroupAccuracyDifference, SubgroupDifference
from .selection_rate import SelectionRate

__all__ = [
    "DemographicParityDifference",
    "SelectionRate",
    "SubgroupAccuracyDifference",
    "SubgroupDifference",
    "SubgroupMetric",
]
