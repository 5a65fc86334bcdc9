"""Values as JSON and back, exactly. Anything that JSON lacks is an object with one key, which names its kind."""

import base64
import datetime
import decimal
import math
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxordinal.errors import DataError

_LONGEST_RANGE = 10**6


class _Kind(NamedTuple):
    type: Any
    parts: Callable[[Any], list[Any]]
    make: Callable[..., Any]


def _array_parts(array: np.ndarray) -> list[Any]:
    if array.dtype.kind not in "biuf":
        raise DataError(f"An array of {array.dtype} cannot be saved.")
    little = array.astype(array.dtype.newbyteorder("<"))
    return [little.dtype.str, list(array.shape), base64.b64encode(little.tobytes()).decode()]


def _array(dtype: str, shape: list[int], text: str) -> np.ndarray:
    if np.dtype(dtype).kind not in "biuf":
        raise ValueError(f"an array of {dtype}")
    return np.frombuffer(base64.b64decode(text, validate=True), dtype).reshape(shape).astype(dtype.lstrip("<|"))


def _index_parts(index: pd.Index) -> list[Any]:
    return [index.to_numpy() if index.dtype.kind in "biuf" else index.tolist(), bool(index.dtype == object)]


def _instant_parts(instant: datetime.datetime) -> list[Any]:
    zone = instant.tzinfo
    return [pd.Timestamp(instant).isoformat(), getattr(zone, "key", None) or getattr(zone, "zone", None)]


def _instant(text: str, zone: str | None) -> pd.Timestamp:
    return pd.Timestamp(text).tz_convert(zone) if zone else pd.Timestamp(text)


# The names are part of the file format. A subclass comes before its base.
_KINDS = {
    "float": _Kind(float, lambda value: [repr(value)], float),
    "array": _Kind(np.ndarray, _array_parts, _array),
    "index": _Kind(
        pd.Index, _index_parts, lambda labels, mixed: pd.Index(labels, object if mixed else None, tupleize_cols=False)
    ),
    "tuple": _Kind(tuple, list, lambda *items: items),
    "set": _Kind(set | frozenset, lambda items: sorted(items, key=repr), lambda *items: set(items)),
    "range": _Kind(range, lambda span: [span.start, span.stop, span.step], range),
    "pairs": _Kind(dict, lambda mapping: [list(pair) for pair in mapping.items()], lambda *pairs: dict(pairs)),
    "instant": _Kind(datetime.datetime, _instant_parts, _instant),
    "date": _Kind(datetime.date, lambda day: [day.isoformat()], datetime.date.fromisoformat),
    "time": _Kind(datetime.time, lambda time: [time.isoformat()], datetime.time.fromisoformat),
    "duration": _Kind(datetime.timedelta, lambda span: [pd.Timedelta(span).isoformat()], pd.Timedelta),
    "period": _Kind(
        pd.Period, lambda period: [period.ordinal, period.freqstr], lambda at, freq: pd.Period(ordinal=at, freq=freq)
    ),
    "interval": _Kind(pd.Interval, lambda span: [span.left, span.right, span.closed], pd.Interval),
    "decimal": _Kind(decimal.Decimal, lambda number: [str(number)], decimal.Decimal),
    "bytes": _Kind(bytes, lambda raw: [raw.hex()], bytes.fromhex),
    "uuid": _Kind(uuid.UUID, lambda key: [str(key)], uuid.UUID),
}


def encoded(value: Any) -> Any:
    if isinstance(value, np.datetime64 | np.timedelta64):
        value = pd.Index([value])[0]
    if isinstance(value, np.ndarray) and value.dtype.kind in "OU":
        value = value.tolist()
    value = value.item() if isinstance(value, np.generic) else value
    if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
        return value
    if isinstance(value, list):
        return [encoded(item) for item in value]
    if isinstance(value, dict) and all(type(key) is str and not key.startswith("$") for key in value):
        return {key: encoded(item) for key, item in value.items()}
    for name, kind in _KINDS.items():
        if isinstance(value, kind.type):
            return {f"${name}": encoded(kind.parts(value))}
    raise DataError(f"{value!r} is a {type(value).__name__}, which cannot be saved as plain data.")


def decoded(value: Any, n_bytes: float = 0) -> Any:
    """`n_bytes` is the size of the file, which no length that it states has any need to exceed."""
    if isinstance(value, list):
        return [decoded(item, n_bytes) for item in value]
    if not isinstance(value, dict):
        return value
    if len(value) == 1 and (key := next(iter(value))).startswith("$"):
        found = _KINDS[key[1:]].make(*decoded(value[key], n_bytes))
        # A range, or an array with no entries, can state any length in a few bytes.
        lengths = (len(found),) if isinstance(found, range) else getattr(found, "shape", ())
        if (length := max(lengths, default=0)) > max(n_bytes, _LONGEST_RANGE):
            raise DataError(f"It holds a range or an array of length {length:,}, which is too long to be saved.")
        return found
    # The caller's own objects are exempt, since a formula may ask whether a number is in a long range.
    return {key: decoded(item, np.inf if key == "constants" else n_bytes) for key, item in value.items()}


def is_plain(value: Any) -> bool:
    try:
        encoded(value)
    except DataError:
        return False
    return True
