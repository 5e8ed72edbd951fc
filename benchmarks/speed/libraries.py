"""One way to attach and compute the metrics of each library, used as its own documentation advises."""

import torch
from ignite.engine import Events


class Attachable:
    """Metrics of instep or ignite, which attach themselves."""

    def __init__(self, package, metrics, grouped):
        self._metrics = {"group": package.MetricGroup(metrics)} if grouped else metrics

    def attach(self, engine):
        for name, metric in self._metrics.items():
            metric.attach(engine, name)

    def update(self, output):
        for metric in self._metrics.values():
            metric.update(output)

    def compute(self):
        results = {name: metric.compute() for name, metric in self._metrics.items()}
        return results.get("group", results)


class ByHand:
    """Metrics of torchmetrics or torcheval, with one handler for each event."""

    def __init__(self, metrics, device, compute=lambda metric: metric.compute()):
        self._metrics = {name: metric.to(device) for name, metric in metrics.items()}
        self._compute = compute

    def attach(self, engine):
        engine.add_event_handler(Events.EPOCH_STARTED, self.reset)
        engine.add_event_handler(Events.ITERATION_COMPLETED, lambda: self.update(engine.state.output))
        engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: engine.state.metrics.update(self.compute()))

    def reset(self):
        for metric in self._metrics.values():
            metric.reset()

    def update(self, output):
        for metric in self._metrics.values():
            metric.update(*output)

    def compute(self):
        results = {name: self._compute(metric) for name, metric in self._metrics.items()}
        return results.get("group", results)


def check_agreement(ours, theirs, library):
    """The peers work in float32, which sets the tolerance."""
    for name in theirs.keys() - {"group"}:
        a, b = (torch.as_tensor(results[name]).double().cpu() for results in (ours, theirs))
        if not torch.allclose(a, b, rtol=1e-3, atol=1e-6):
            raise SystemExit(f"{name}: instep gives {ours[name]}, but {library} gives {theirs[name]}")
