"""The base of metrics that are worked out from the counts of other metrics."""

from typing import Any

from ..core import results
from ..core.metric import Metric
from ..core.metrics_lambda import MetricsLambda


class FromCounts(MetricsLambda):
    """Shares its operands as any `MetricsLambda` does. But their results are rounded already, so
    `formula` gets their totals, one argument for each."""

    def __init__(self, *operands: Metric, metrics_result_mode: str = "both") -> None:
        for operand in operands:
            if type(operand).compute is not Metric.compute:
                raise TypeError(
                    f"{type(self).__name__} reads the counts of {type(operand).__name__}, and would pass "
                    "over its own compute. Use MetricsLambda."
                )
        super().__init__(self.formula, *operands, metrics_result_mode=metrics_result_mode)

    def _combine(self) -> Any:
        result = self.function(*(operand._merged_totals(type(self).__name__) for operand in self.args))
        saw_nan = any(operand._rank_state.saw_nan for operand in self.args)
        return results.finish(results.spoil(result) if saw_nan else result, self._device)
