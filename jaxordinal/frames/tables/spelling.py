"""The checks that catch labels which are slips of typing, or numbers that were read as text."""

import re
from numbers import Real

import numpy as np

from jaxordinal.errors import DataError, listing, warn
from jaxordinal.frames.tables.columns import Labels
from jaxordinal.frames.tables.labels import as_numbers, likeness

_NUMBER_LIKE = re.compile(
    r"[<>~]?\s*[-+\N{MINUS SIGN}(]?[$€£]?\s*[-+]?(\d[\d\s.,'_]*|[.,]\d+)([eE][-+]?\d+)?\s*[%$€£)]?"
)
_WITH_UNIT = re.compile(r"[-+]?\d[\d.,]* ?[^\W\d_][\w/]{,7}")
_GAP_MARKS = {".", "?", "-", "--", "na", "n/a", "nan", "null"}


def check_spelling(name: str, labels: Labels) -> None:
    """Levels that look alike are more often a typing slip than distinct."""
    if labels.levels.dtype != object:
        return
    spellings: dict[str, list[str]] = {}
    for level in labels.levels[labels.seen()]:
        spellings.setdefault(likeness(level), []).append(level)
    clashes = [level for variants in spellings.values() if len(variants) > 1 for level in variants]
    if not clashes:
        return
    problem = f"Column {name!r} has levels that differ only in capitals, spacing or notation: {listing(clashes)}."
    if not labels.declared:
        raise DataError(f"{problem} Unify them, or if they do differ, make it categorical with .astype('category').")
    warn(f"{problem} They are kept apart, as the categorical declares.")


def check_not_numbers(name: str, labels: Labels) -> None:
    """Text that is mostly numbers is a misread numeric column, or codes: only the user knows which."""
    if not labels.declared and labels.levels.inferred_type.startswith(("date", "time", "period")):
        raise DataError(
            f"Column {name!r} holds dates or times. Make it a number, such as days since a start, or write C({name})."
        )
    if labels.declared:
        return
    levels = labels.levels[labels.seen()]
    numeric = np.array([isinstance(level, Real) or bool(_NUMBER_LIKE.fullmatch(str(level))) for level in levels])
    share_of_rows = np.isin(labels.codes, np.flatnonzero(labels.seen())[numeric]).mean() if numeric.any() else 0
    only_gaps = all(likeness(level) in _GAP_MARKS for level in levels[~numeric])
    measured = len(levels) > 20 and np.mean([bool(_WITH_UNIT.fullmatch(str(level))) for level in levels]) > 0.5
    if measured or numeric.mean() > 0.5 or (numeric.sum() > 1 and (share_of_rows > 0.5 or only_gaps)):
        odd = levels[np.isnan(as_numbers(levels))]
        raise DataError(
            f"Column {name!r} holds numbers as text, such as {listing(odd if len(odd) else levels, 3)}. If it is "
            "numeric, convert it with pd.to_numeric, or read the file with the right decimal=, thousands= and "
            f"na_values=. If these are categories, write C({name}) in the formula."
        )
