"""The base of metrics that are worked out from the counts of other metrics."""

from typing import Any

from ignite.exceptions import NotComputableError

from .. import results
from ..metric import Metric, Totals
from ..metrics_lambda import MetricsLambda


class FromCounts(MetricsLambda):
    """Shares its operands as any `MetricsLambda` does. But their results are rounded already, so
    `formula` gets their totals, one argument for each."""

    def __init__(self, *operands: Metric, metrics_result_mode: str = "both") -> None:
        super().__init__(self.formula, *operands, metrics_result_mode=metrics_result_mode)

    def _combine(self) -> Any:
        result = self.function(*map(self._total_of, self.args))
        saw_nan = any(operand._saw_nan for operand in self.args)
        return results.finish(results.spoil(result) if saw_nan else result, self._device)

    def _total_of(self, operand: Metric) -> Totals:
        name, merged = type(self).__name__, operand._merged
        assert merged is not None, "compute merges the operands first"
        operand._saw_nan = results.report_flags(name, merged)
        total = Totals(**merged.values())
        if not getattr(total, "count", 0):
            raise NotComputableError(f"{name} has no samples on any rank")
        operand.num_samples = total.count
        return total
