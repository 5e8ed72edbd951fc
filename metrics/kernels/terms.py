"""Elementwise terms, each written once: kernels give them floats, and the plain path float64 tensors.

They may use + - * / and abs, which round alike everywhere. The last bit of exp and log is torch's own.
"""

from typing import Any

from .elements import absolute, copy_in_float64, zero_unless_finite, zero_where


def itself(x: Any) -> Any:
    return x


def square(x: Any) -> Any:
    return x * x


def product(a: Any, b: Any) -> Any:
    return a * b


def square_remainder(x: Any) -> Any:
    high, low = _halves(x)
    return zero_unless_finite(_remainder(x * x, high, low, high, low))


def product_remainder(a: Any, b: Any) -> Any:
    """What rounding takes from a * b, by Dekker's method. It is lost where that overflows or is subnormal."""
    return zero_unless_finite(_remainder(a * b, *_halves(a), *_halves(b)))


def remainder_if_exact(a: Any, b: Any) -> Any:
    """As `product_remainder`, but it is not finite where it would be lost."""
    return _remainder(a * b, *_halves(a), *_halves(b)) / ((abs(a * b) > 2.0**-900) | (a == 0))


def _remainder(rounded: Any, a_high: Any, a_low: Any, b_high: Any, b_low: Any) -> Any:
    return ((a_high * b_high - rounded) + a_high * b_low + a_low * b_high) + a_low * b_low


def _halves(x: Any) -> tuple[Any, Any]:
    """Two parts of at most 26 bits each, whose products are exact."""
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def relative(error: Any, scale: Any) -> Any:
    """error / scale, where an exact prediction has no error even on a scale of 0."""
    return zero_where(error == 0, error / scale)


def error(y_pred: Any, y: Any) -> Any:
    return y - y_pred


def absolute_error(y_pred: Any, y: Any) -> Any:
    return absolute(y - y_pred)


def squared_error(y_pred: Any, y: Any) -> Any:
    return square(y - y_pred)


# These are for `sum_in_blocks`, which gives them copies to work on in place.


def squared_error_in_place(y_pred: Any, y: Any) -> Any:
    y -= y_pred
    y *= y
    return y


def absolute_error_in_place(y_pred: Any, y: Any) -> Any:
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
    both = a * b
    a *= a
    b *= b
    return a, b, both


# These are for the softmax. A class of probability 0 adds 0.


def quotient(weight: Any, total: Any) -> Any:
    return weight / total


def expected(p: Any, value: Any) -> Any:
    """It changes ``value``."""
    value *= p
    return zero_where(p == 0, value)


def expected_log(weight: Any, total: Any, logit: Any, largest: Any, log_total: Any) -> Any:
    """p log p"""
    return expected(weight / total, _log_of_probability(logit, largest, log_total))


def expected_log_ratio(
    weight: Any,
    total: Any,
    p_logit: Any,
    p_largest: Any,
    p_log_total: Any,
    q_logit: Any,
    q_largest: Any,
    q_log_total: Any,
) -> Any:
    """p (log p - log q)"""
    log_ratio = _log_of_probability(p_logit, p_largest, p_log_total)
    log_ratio -= _log_of_probability(q_logit, q_largest, q_log_total)
    return expected(weight / total, log_ratio)


def _log_of_probability(logit: Any, largest: Any, log_total: Any) -> Any:
    log_p = copy_in_float64(logit)
    log_p -= largest
    log_p -= log_total
    return log_p
