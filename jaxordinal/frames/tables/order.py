"""An order of levels that the user lists."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxordinal.errors import DataError, listing
from jaxordinal.frames.tables.labels import distinct, lookalikes, positions


def checked_levels(levels: Sequence[Any]) -> pd.Index:
    if isinstance(levels, str | set | frozenset | dict) or not np.iterable(levels):
        raise DataError(f"levels={levels!r} must be a list of the response's levels, lowest first.")
    given = pd.Index(list(levels))
    if given.hasnans or not given.is_unique or len(distinct(given)[1]) < len(given):
        raise DataError(f"levels has a repeated or missing entry: {listing(given, 12)}.")
    return given


def places_among(name: str, values: pd.Index, given: pd.Index) -> np.ndarray:
    """Where each value of a response is listed, under its own spelling or the only one that looks like it."""
    codes = positions(values, given)
    if (codes < 0).any():
        alike = lookalikes(values[codes < 0], given)
        codes[codes < 0] = [twins[0] if len(twins) == 1 else -1 for twins in alike]
    if (codes < 0).any():
        raise DataError(
            f"The response {name!r} has {listing(values[codes < 0])}, which levels does not list "
            f"({listing(given, 12)}). Add them, or set them to missing."
        )
    return codes
