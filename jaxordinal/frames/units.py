"""A survey's strata and units, counted over the whole table: also its rows that a fit leaves out."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxordinal.errors import DataError, listing
from jaxordinal.frames.survey import Survey
from jaxordinal.frames.tables.columns import Labels, read_groups, read_numbers
from jaxordinal.frames.tables.labels import distinct
from jaxordinal.frames.tables.selection import Selection
from jaxordinal.frames.tables.spelling import check_spelling
from jaxordinal.frames.tables.table import Table
from jaxordinal.sources.sampling import Strata

_SAME_FPC = 1e-6


class Cells(NamedTuple):
    """The pairs of a stratum's and a unit's label that some rows have. A pair may be listed more than once.

    Attributes:
        drawn, fitted: how many rows of the table have it, and how many of those are fitted.
        least, most: of their fpc.
    """

    strata: np.ndarray
    units: np.ndarray
    drawn: np.ndarray
    fitted: np.ndarray
    least: np.ndarray
    most: np.ndarray

    @classmethod
    def of(cls, survey: Survey | None, table: Table, selection: Selection) -> "Cells | None":
        """`selection` holds the fitted rows of `table`. None without a survey, or if it has weights alone."""
        if survey is None or not (survey.strata or survey.psu or survey.fpc):
            return None
        fitted = _labels_of(survey, selection.labels("design"), selection.table.n_rows)
        if selection.table.n_rows == table.n_rows:
            return cls._counted(fitted, selection.numbers("fpc"), 1, 1)
        columns = {name: read_groups(table, name) for name in (survey.strata, survey.psu) if name}
        whole = _labels_of(survey, columns, table.n_rows)
        fpc = read_numbers(table, survey.fpc).values if survey.fpc else np.zeros(table.n_rows)
        # A row is in the design if it names its unit, or where no column does that, if it has an fpc.
        rows = np.flatnonzero((whole[0].codes >= 0) & (whole[1].codes >= 0) if columns else ~np.isnan(fpc))
        drawn = cls._counted([labels.take(rows) for labels in whole], fpc[rows] if survey.fpc else None, 1, 0)
        return drawn.joined(cls._counted(fitted, selection.numbers("fpc"), 0, 1))

    @classmethod
    def _counted(cls, labels: list[Labels], fpc: np.ndarray | None, drawn: int, fitted: int) -> "Cells":
        strata, units = labels
        cell, keys = pd.factorize(strata.codes * len(units.levels) + units.codes)
        stratum, unit = np.divmod(keys, max(len(units.levels), 1))
        count = np.bincount(cell, minlength=len(keys))
        ends = _extremes(cell, len(keys), fpc, fpc) if fpc is not None else np.zeros((2, len(keys)))
        return cls(
            strata.levels.to_numpy()[stratum], units.levels.to_numpy()[unit], drawn * count, fitted * count, *ends
        )

    def joined(self, other: "Cells") -> "Cells":
        parts = [cells for cells in (self, other) if len(cells.drawn)] or [self]
        both = Cells(*map(np.concatenate, zip(*parts, strict=True)))
        cell, keys = pd.MultiIndex.from_arrays(both[:2]).factorize()
        first = np.unique(cell, return_index=True)[1]
        counts = (np.bincount(cell, rows, len(keys)).astype(int) for rows in (both.drawn, both.fitted))
        return Cells(both.strata[first], both.units[first], *counts, *_extremes(cell, len(keys), both.least, both.most))


@dataclass(frozen=True)
class Units:
    """The units that have fitted rows, which are a problem's clusters. Without `psu`, those are the strata.

    Attributes:
        codes: for the strata and for the units, the code of each label.
        keys: of the clusters in order, each the stratum's code times the number of labels, plus the unit's.
    """

    survey: Survey
    strata: Strata
    codes: tuple[pd.Series, pd.Series]
    keys: np.ndarray

    @classmethod
    def of(cls, survey: Survey, cells: Cells) -> "Units":
        (of_strata, names), (of_units, _) = map(coded_labels, (survey.strata, survey.psu), cells[:2])
        stratum, unit = of_strata.reindex(cells.strata).to_numpy(), of_units.reindex(cells.units).to_numpy()
        key, fitted = stratum * len(of_units) + unit, cells.fitted > 0
        keys = np.unique(key[fitted])
        sizes = (
            np.bincount(np.unique(key) // len(of_units))
            if survey.psu
            else np.bincount(stratum, cells.drawn).astype(int)
        )
        used, of_cluster = np.unique(keys // len(of_units), return_inverse=True)

        unsampled = np.ones(len(used))
        if survey.fpc:
            least, most = (end[used] for end in _extremes(stratum, len(names), cells.least, cells.most))
            unsampled = _unsampled(survey, names[used], sizes[used], least, most)
        if (lonely := (sizes[used] == 1) & (unsampled > 0)).any():
            raise DataError(_lonely(survey, names[used][lonely]))
        n_units = len(keys) if survey.psu else int(cells.fitted.sum())
        strata = Strata(of_cluster, sizes[used], unsampled, not survey.psu, n_units, len(used))
        return cls(survey, strata, (of_strata, of_units), keys)

    def clusters(self, selection: Selection) -> np.ndarray:
        columns = _labels_of(self.survey, selection.labels("design"), selection.table.n_rows)
        stratum, unit = map(looked_up, self.codes, columns)
        return looked_up(
            pd.Series(np.arange(len(self.keys)), self.keys), Labels(*pd.factorize(stratum * len(self.codes[1]) + unit))
        )


def looked_up(codes: pd.Series, labels: Labels) -> np.ndarray:
    """Each row's code. The first pass saw every label, so a new one means that the rows have changed."""
    found = codes.index.get_indexer(labels.levels)[labels.codes]
    if (found < 0).any():
        raise DataError("The files changed while the fit was reading them.")
    return codes.to_numpy()[found]


def coded_labels(name: str | None, found: np.ndarray) -> tuple[pd.Series, pd.Index]:
    """The code of each distinct label among those that were found, and the levels that the codes stand for."""
    found = np.sort(pd.unique(found))
    labels = pd.Index(found, found.dtype)
    codes, levels = distinct(labels)
    check_spelling(str(name), Labels(codes, levels))
    return pd.Series(codes, labels), levels


def _labels_of(survey: Survey, columns: Mapping[str, Labels], n_rows: int) -> list[Labels]:
    """Of the strata and of the units. A column that the survey lacks has one label."""
    return [
        columns[name] if name else Labels(np.zeros(n_rows, int), pd.Index([0])) for name in (survey.strata, survey.psu)
    ]


def _extremes(codes: np.ndarray, count: int, lows: np.ndarray, highs: np.ndarray) -> np.ndarray:
    """For each code, the least and the most that is not missing."""
    ends = np.full((2, count), np.nan)
    np.fmin.at(ends[0], codes, lows)
    np.fmax.at(ends[1], codes, highs)
    return ends


def _unsampled(survey: Survey, names: pd.Index, sizes: np.ndarray, least: np.ndarray, most: np.ndarray) -> np.ndarray:
    def where(faulty: np.ndarray) -> str:
        return f"stratum {listing(names[faulty])} of {survey.strata!r}" if survey.strata else "the sample"

    if (varies := most - least > _SAME_FPC * abs(most)).any():
        raise DataError(f"The fpc {survey.fpc!r} varies within {where(varies)}. It must describe the whole stratum.")
    if (most <= 1).all() and (least >= 0).all():
        return 1 - most
    if (small := most < sizes).any():
        raise DataError(
            f"The fpc {survey.fpc!r} is {most[small][0]:g} in {where(small)}, but {sizes[small][0]:,} units were drawn "
            "there. Give every stratum the number of units in its population, or give every one a share from 0 to 1."
        )
    return 1 - sizes / most


def _lonely(survey: Survey, names: pd.Index) -> str:
    unit = f"unit of {survey.psu!r}" if survey.psu else "row"
    if not survey.strata:
        return f"The sample has one {unit}, but its errors need several."
    return (
        f"Stratum {listing(names)} of {survey.strata!r} has one {unit}, which cannot show the variance within it. "
        "Merge it with a similar stratum. If that unit was certain to be drawn, give its stratum an fpc of 1, or make "
        "it a stratum of its own next stage. If rows were removed before the fit, pass them all, with subset=."
    )
