"""Values as programs hold them, in JSON's plain forms. No library's types are imported."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import date, datetime, time, timezone
from decimal import Decimal
from enum import Enum
from numbers import Integral
from typing import Any
from uuid import UUID

_PLAIN = frozenset({str, int, float, bool, list, type(None)})
_MOST_DIGITS = 4000  # an exponent can stand for more than memory holds


def plain(value: Any) -> Any:
    """What a value stands for, or else the value itself. What it contains is not looked at."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, Mapping):
        return _untyped(value) if "__type__" in value else dict(value)
    if isinstance(value := unwrapped(value), UUID):
        return str(value)
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, bytes):
        with suppress(UnicodeDecodeError):
            return value.decode()
    return value


def unwrapped(value: Any) -> Any:
    """The Python value in a NumPy scalar, an array or tensor, an enum member or a `Decimal`."""
    if isinstance(value, Enum):
        return unwrapped(value.value)
    if isinstance(value, Decimal) and value.is_finite():
        is_whole = value.adjusted() < _MOST_DIGITS and value == value.to_integral_value()
        return int(value) if is_whole else float(value)
    if not hasattr(type(value), "tolist"):
        return int(value) if type(value) is not bool and isinstance(value, Integral) else value
    # In nanoseconds, NumPy's times would come out as bare integers.
    if (kind := getattr(getattr(value, "dtype", None), "kind", None)) in ("m", "M"):
        value = value.astype(f"{kind}8[us]").tolist()
        return value.replace(tzinfo=timezone.utc) if isinstance(value, datetime) else value
    return value.tolist()


def _untyped(value: Mapping[Any, Any]) -> Any:
    """kombu writes what JSON lacks as `{"__type__": ..., "__value__": ...}`."""
    kind, inner = value["__type__"], value.get("__value__")
    with suppress(ValueError, TypeError, KeyError, AttributeError, ArithmeticError):
        if len(value) == 2 and kind == "uuid":
            return str(UUID(value["__value__"]["hex"]))
        if len(value) == 2 and isinstance(inner, str):
            if kind == "decimal":
                return unwrapped(Decimal(inner))
            if kind in ("datetime", "date", "time", "bytes"):
                return inner
    return dict(value)
