"""Takes a wrapper's samples in: one collector for each metric inside it.

An output travels along a route, through columns and transforms, to the metric (`routes`). If the metric's
terms have a row for each sample, they go into a ledger (`by_rows`). Otherwise each slice gets a copy of the
metric (`by_copies`). `choice` decides which.
"""
