"""The checks that the parts of a file agree."""

from typing import Any

import numpy as np

from jaxordinal.errors import DataError


def require(condition: Any, subject: str) -> None:
    if not condition:
        raise DataError(f"Its parts disagree about {subject}.")


def shaped(array: np.ndarray, *shape: int) -> np.ndarray:
    require(array.shape == shape and array.dtype == float, "the sizes of its arrays")
    return array


def finite(array: np.ndarray, subject: str, *shape: int) -> np.ndarray:
    """Predictions rest on such an array, so a NaN in it would spread to them without a word."""
    require(np.isfinite(shaped(array, *shape)).all(), subject)
    return array
