"""`Fit.predict`: new rows to labelled probabilities."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxordinal.api.record import Record, Schema
from jaxordinal.errors import CrossingError, DataError, UnseenLevelError, check_choice, listing
from jaxordinal.frames.new_rows import NewRows, Reads, needed_columns
from jaxordinal.frames.response import Response
from jaxordinal.frames.tables.labels import as_numbers
from jaxordinal.frames.tables.table import Table
from jaxordinal.inference.freedom import check_level
from jaxordinal.inference.prediction import Latent
from jaxordinal.inference.summaries import Summaries
from jaxordinal.runtime.devices import check_memory
from jaxordinal.sources.problem import Design

_READS: dict[str, Reads] = {"fitted": "groups", "zero": "none", "average": "effects"}
_KINDS = ("probability", "cumulative", "exceedance", "class", "mean", "quantile")


class Request(NamedTuple):
    """The arguments of `Fit.predict` that say what to predict."""

    random: str
    kind: str
    q: float
    y: Any
    interval: float | None
    on_crossing: str
    on_unknown: str

    def checked(self) -> "Request":
        check_choice("random", self.random, _READS)
        check_choice("kind", self.kind, _KINDS)
        check_choice("on_crossing", self.on_crossing, ("raise", "nan"))
        check_choice("on_unknown", self.on_unknown, ("raise", "nan"))
        if self.y is None:
            return self
        values = list(self.y) if pd.api.types.is_list_like(self.y) else np.atleast_1d(self.y).tolist()
        if not values or not all(pd.api.types.is_scalar(value) and pd.notna(value) for value in values):
            raise DataError("y must be one value of the response or a list of them, and none may be missing.")
        return self._replace(y=values)


def predict(record: Record, table: Table, request: Request) -> Any:
    response, kind, interval = record.schema.blueprint.response, request.kind, request.interval
    columns = result_columns(response, request)
    if columns is not None:
        size, numbers = f"{table.n_rows:,} rows of {len(columns):,} levels", table.n_rows * len(columns)
        check_memory(size, (2 if interval is None else 9) * numbers, "Ask for a mean or a quantile, or for fewer rows.")
    rows, new, design = known_rows(record, table, request.random, request.on_unknown)
    latent = record.latent(design)
    sound = sound_rows(record.schema, latent, new.table, request.on_crossing)
    summaries = (
        Summaries(latent) if interval is None else _with_intervals(record, latent, kind, request.random, interval)
    )

    def labelled(values: np.ndarray) -> Any:
        if len(values) < table.n_rows or not sound.all():
            complete, values = values, np.full((table.n_rows, *values.shape[1:]), np.nan)
            values[rows[sound]] = complete[sound]
        if columns is not None:
            return pd.DataFrame(values, table.index, columns, copy=False)
        if kind == "mean":
            return pd.Series(values, table.index, name=response.name)
        return as_levels(response, np.nan_to_num(values, nan=-1).astype(int), table.index)

    lines = [labelled(values) for values in predicted_lines(summaries, response, request)]
    return lines[0] if interval is None else pd.concat(lines, axis=1, keys=["estimate", "lower", "upper"])


def known_rows(record: Record, table: Table, random: str, on_unknown: str) -> tuple[np.ndarray, NewRows, Design]:
    """The positions of the complete rows whose levels the fit knows, those rows, and their design."""
    kept, known = np.arange(table.n_rows), table
    while True:
        new = None
        try:
            new = read_rows(record, known, random)
            return kept[new.rows], new, new.design()
        except UnseenLevelError as error:
            if on_unknown == "raise" or not len(error.rows):
                raise DataError(f"{error} To blank such rows, pass on_unknown='nan'.") from None
            kept = np.delete(kept, error.rows if new is None else new.rows[error.rows])
            known = table.take(kept)


def columns_read(record: Record, random: str) -> list[str]:
    return needed_columns(record.schema.blueprint, _READS[random])


def read_rows(record: Record, table: Table, random: str) -> NewRows:
    check_choice("random", random, _READS)
    return NewRows(record.schema.blueprint, table, _READS[random])


def read_all_rows(record: Record, table: Table, random: str) -> NewRows:
    """For an average, which would silently change if a row were left out."""
    rows = read_rows(record, table, random)
    if len(rows.rows) < table.n_rows or not table.n_rows:
        raise DataError("The data must have rows, and no missing values. Drop the incomplete rows first.")
    return rows


def sound_rows(schema: Schema, latent: Latent, table: Table, on_crossing: str) -> np.ndarray:
    """Which rows have probabilities that the fit can estimate, and that are valid."""
    pairs = latent.crossed_pairs() if schema.can_cross else np.full(table.n_rows, -1)
    crossed = np.flatnonzero(pairs >= 0)
    if crossed.size and on_crossing == "raise":
        pair = pairs[crossed[0]]
        raise CrossingError(
            f"Cumulative curves cross in {table.describe(crossed)}: {schema.crossing(pair)}, so level "
            f"{schema.level_between(pair)} would have a negative probability. Refit with valid_on= covering these "
            "rows, with fewer nonparallel terms or with family='adjacent'; or pass on_crossing='nan' to predict to "
            "blank them. jo.check_validity gives the safe range."
        )
    return (pairs < 0) & latent.design.estimable


def as_levels(response: Response, codes: np.ndarray, index: pd.Index) -> pd.Series:
    """Codes into the seen levels, -1 for missing, as the response's own values."""
    codes = np.append(np.flatnonzero(response.seen), -1)[codes]
    if response.levels.dtype.kind in "iuf" and response.levels.is_monotonic_increasing:
        values = pd.api.extensions.take(response.levels.to_numpy(), codes, allow_fill=True)
    else:
        values = pd.Categorical.from_codes(codes, response.levels, ordered=True)
    return pd.Series(values, index, name=response.name)


def result_columns(response: Response, request: Request) -> pd.Index | None:
    """Those of a prediction that is a table."""
    kind, y = request.kind, request.y
    if y is None:
        return response.levels.rename(response.name) if kind in ("probability", "cumulative", "exceedance") else None
    if kind != "exceedance":
        raise DataError(f"y= gives the values for kind='exceedance', and has no meaning for kind={kind!r}.")
    return pd.Index(y, name=response.name)


def _with_intervals(record: Record, latent: Latent, kind: str, random: str, level: float) -> Summaries:
    if kind == "class":
        raise DataError("kind='class' has no interval. Ask for one of kind='probability'.")
    if random == "fitted" and record.schema.blueprint.factors:
        raise DataError("An interval would take each group's mode as known. Pass random='average' or random='zero'.")
    record.require_no_absorbed("An interval", random)
    check_level(level)
    return Summaries(latent, record.optimum.covariance, level)


def predicted_lines(summaries: Summaries, response: Response, request: Request) -> np.ndarray:
    """The estimate and any bounds, for the declared levels. Only the seen ones are modelled."""
    seen, kind, q = response.seen, request.kind, request.q
    if kind == "class":
        return summaries.classes()
    if kind == "mean":
        return summaries.means(level_scores(response))
    if kind == "quantile":
        if not (isinstance(q, float | np.floating) and 0 < q < 1):
            raise DataError(f"q={q!r} must be one probability between 0 and 1.")
        return summaries.quantiles(float(q))
    if kind == "probability":
        found = summaries.probabilities()
        if seen.all():
            return found
        full = np.zeros((*found.shape[:2], len(seen)))
        full[..., seen] = found
        return full

    # How many modelled levels lie below each column's boundary. With none or all, its probability is certain.
    above, values = kind == "exceedance", result_columns(response, request)
    below = np.cumsum(seen) - above * seen if request.y is None else response.first_at_least(values)  # type: ignore[arg-type]
    inner = (below > 0) & (below < seen.sum())
    found = summaries.tails(below[inner] - 1, above=above)
    full = np.empty((*found.shape[:2], len(below)))
    full[..., inner], full[..., ~inner] = found, np.where(below < 0, np.nan, (below == 0) == above)[~inner]
    return full


def level_scores(response: Response, *, ranks: bool = False) -> np.ndarray:
    """The seen levels as numbers. With `ranks`, levels that are text count 1, 2, ... among the declared ones."""
    levels = response.seen_levels
    scores = as_numbers(levels)
    if np.isnan(scores).any() and response.censoring and response.censoring.bounds is not None:
        raise DataError(
            f"The response has no mean: the data do not say where the mass of {listing(levels[np.isnan(scores)])} "
            "lies. Ask for a quantile, or for kind='exceedance'."
        )
    if np.isnan(scores).any() and ranks:
        return 1.0 + np.flatnonzero(response.seen)
    if np.isnan(scores).any():
        raise DataError(
            f"The levels {listing(response.levels)} are not numbers, so they have no mean, and nothing lies between "
            "them. Multiply the predicted probabilities by scores of your own, or ask predict for a quantile."
        )
    return scores
