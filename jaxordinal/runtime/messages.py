"""What hosts send each other: the bytes of arrays, after a JSON header that says how they nest. No code is sent."""

import dataclasses
import json
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

_HEADER_LENGTH_BYTES = 8


class Kind(NamedTuple):
    """A type that can be sent, as some simpler `parts` from which the receiver can `make` it."""

    matches: Callable[[Any], bool]
    parts: Callable[[Any], Any]
    make: Callable[..., Any]


def _is_record(value: Any) -> bool:
    is_ours = type(value).__module__.startswith("jaxordinal.")
    return is_ours and (dataclasses.is_dataclass(value) or hasattr(value, "_fields"))


def _record_parts(record: Any) -> list[Any]:
    names = getattr(record, "_fields", None) or [field.name for field in dataclasses.fields(record)]
    return [type(record).__module__, type(record).__name__, *(getattr(record, name) for name in names)]


def _record(module: str, name: str, *fields: Any) -> Any:
    kind = getattr(sys.modules[module], name)
    if not (kind.__module__.startswith("jaxordinal.") and (dataclasses.is_dataclass(kind) or hasattr(kind, "_fields"))):
        raise TypeError(f"{module}.{name} is not a record of jaxordinal.")
    return kind(*fields)


def _is_plain_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject


def _sparse(entries: Any, shape: tuple[int, int]) -> Any:
    from scipy import sparse  # Slow to import, and array users never need it.

    return sparse.csr_array(entries, shape)


KINDS = {
    "array": Kind(
        _is_plain_array,
        lambda array: [array.dtype.str, list(array.shape), array.tobytes()],
        lambda dtype, shape, raw: np.frombuffer(raw, dtype).reshape(shape).copy()[()],
    ),
    "sparse": Kind(
        lambda value: type(value).__name__ == "csr_array",
        lambda matrix: [(matrix.data, matrix.indices, matrix.indptr), tuple(map(int, matrix.shape))],
        _sparse,
    ),
    "record": Kind(_is_record, _record_parts, _record),
    "list": Kind(lambda value: isinstance(value, list), list, lambda *items: list(items)),
    "tuple": Kind(lambda value: isinstance(value, tuple), list, lambda *items: items),
    "set": Kind(lambda value: isinstance(value, set), list, lambda *items: set(items)),
    "dict": Kind(lambda value: isinstance(value, dict), dict.items, lambda *pairs: dict(pairs)),
}
"""The first that matches is used. `frames/parquet/messages.py` adds the types of Arrow and pandas."""


def to_message(value: Any) -> bytes:
    """
    >>> from_message(to_message({"sums": (np.arange(2.0), None)}))
    {'sums': (array([0., 1.]), None)}
    """
    body = bytearray()

    def described(value: Any) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, bytes):
            body.extend(value)
            return ["bytes", len(body) - len(value), len(body)]
        for name, kind in KINDS.items():
            if kind.matches(value):
                return [name, *map(described, kind.parts(value))]
        raise TypeError(f"A {type(value).__name__} cannot be sent to another host.")

    header = json.dumps(described(value)).encode()
    return len(header).to_bytes(_HEADER_LENGTH_BYTES) + header + body


def from_message(message: bytes) -> Any:
    end = _HEADER_LENGTH_BYTES + int.from_bytes(message[:_HEADER_LENGTH_BYTES])

    def made(description: Any) -> Any:
        if not isinstance(description, list):
            return description
        name, *parts = description
        return message[end + parts[0] : end + parts[1]] if name == "bytes" else KINDS[name].make(*map(made, parts))

    return made(json.loads(message[_HEADER_LENGTH_BYTES:end]))
