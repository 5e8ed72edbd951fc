"""What a wrapper stores. A *ledger* holds a metric's exact totals apart by slice, cluster or sample.

So the totals of any slice or resample can be added up from it, and given to the metric's formula.
"""
