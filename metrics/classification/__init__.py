"""Classification metrics. They are exported by instep.metrics."""
