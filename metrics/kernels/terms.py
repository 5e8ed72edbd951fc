"""Elementwise terms, each written once: kernels give them floats, and the plain path float64 tensors.

They may use + - * / and abs, which round alike everywhere. The last bit of exp and log is torch's own.
"""

from typing import Any

from .elements import absolute, zero_where


def itself(x: Any) -> Any:
    return x


# These are for `sum_over_elements`, which gives them copies to work on in place.


def squared_error(y_pred: Any, y: Any) -> Any:
    y -= y_pred
    y *= y
    return y


def absolute_error(y_pred: Any, y: Any) -> Any:
    y -= y_pred
    return absolute(y)


def squared_gap(y_pred: Any, y: Any, eps: float) -> Any:
    y -= y_pred
    y -= eps
    y *= y
    return y


def absolute_gap(y_pred: Any, y: Any, eps: float) -> Any:
    y -= y_pred
    y -= eps
    return absolute(y)


def squares_and_product(a: Any, b: Any) -> Any:
    return a * a, b * b, a * b


# These are for `sum_terms`, and leave their arguments as they are. A class of probability 0 adds 0.


def difference(a: Any, b: Any) -> Any:
    return a - b


def expected(p: Any, value: Any) -> Any:
    return zero_where(p == 0, p * value)


def expected_log(weight: Any, total: Any, logit: Any, largest: Any, log_total: Any) -> Any:
    """p log p"""
    return expected(weight / total, logit - largest - log_total)


def expected_log_ratio(
    weight: Any,
    total: Any,
    p_logit: Any,
    p_largest: Any,
    p_log: Any,
    q_logit: Any,
    q_largest: Any,
    q_log: Any,
) -> Any:
    """p (log p - log q)"""
    return expected(weight / total, (p_logit - p_largest - p_log) - (q_logit - q_largest - q_log))
