"""The exceptions and warnings of jaxordinal, and the wording that they share."""

import difflib
import sys
import warnings
from collections.abc import Collection, Iterable
from numbers import Integral
from typing import Any

import jax
import numpy as np


class OrdinalError(Exception):
    """Base of every error that jaxordinal raises."""


class DataError(OrdinalError, ValueError):
    """The data, the formula or an option cannot be used as given."""


class UnseenLevelError(DataError):
    """Some rows of new data have a level that the fit never saw. `rows` are their positions."""

    def __init__(self, message: str, rows: Any = ()) -> None:
        super().__init__(message)
        self.rows = rows


class SeparationError(OrdinalError):
    """The likelihood keeps rising as some slopes grow, so no finite estimate exists."""

    def __init__(self, message: str, supremum: tuple[float, int] | None = None) -> None:
        super().__init__(message)
        self._supremum = supremum  # The log-likelihood's limit and the number of parameters, for a test.


class CrossingError(OrdinalError):
    """Cumulative curves cross, so a category would have a negative probability."""


class ConvergenceError(OrdinalError):
    """The optimiser stopped before it reached a maximum."""


class OrdinalWarning(UserWarning):
    """Base of every warning that jaxordinal gives."""


def warn(message: str) -> None:
    """An `OrdinalWarning` that points at the caller's own line, however deep it arises."""
    frame, depth = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(f"{__package__}."):
        frame, depth = frame.f_back, depth + 1
    warnings.warn(message, OrdinalWarning, stacklevel=depth)


def listing(values: Iterable[object], limit: int = 6) -> str:
    """The first few values as a user would type them, with a count of the rest."""
    items = list(values)
    shown = ", ".join(repr(item) if type(item) is str else str(item) for item in items[:limit])
    return shown if len(items) <= limit else f"{shown} and {len(items) - limit:,} more"


def suggestion(word: object, known: Iterable[object]) -> str:
    """A sentence that offers the nearest known spelling, or nothing."""
    spellings = {str(item).strip().casefold(): item for item in known}
    close = difflib.get_close_matches(str(word).casefold(), spellings, n=1)
    return f" Did you mean {spellings[close[0]]!r}?" if close else ""


def check_choice(option: str, value: object, choices: Collection[str]) -> None:
    """Refuse a value that is not one of an option's choices."""
    if not isinstance(value, str) or value not in choices:
        raise DataError(f"{option}={value!r} is not one of {listing(choices)}.{suggestion(value, choices)}")


def seeded(seed: Any) -> np.random.Generator:
    """From an integer, None, a NumPy generator or a JAX key."""
    if isinstance(seed, jax.Array):
        seed = np.asarray(jax.random.key_data(seed) if jax.dtypes.issubdtype(seed.dtype, jax.dtypes.prng_key) else seed)
    try:
        return np.random.default_rng(seed)
    except (TypeError, ValueError) as error:
        raise DataError(
            f"seed={seed!r} must be an integer that is 0 or more, a NumPy generator or a JAX key."
        ) from error


def check_count(option: str, value: Any, least: int = 0) -> None:
    """Refuse a value that is not a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise DataError(f"{option}={value!r} must be an integer that is {least} or more.")
