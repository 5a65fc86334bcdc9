"""`Fit.predict`: new rows to labelled probabilities."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from jaxordinal.api.record import Record, Schema
from jaxordinal.errors import CrossingError, DataError, check_choice, listing
from jaxordinal.frames.new_rows import NewRows, Reads
from jaxordinal.frames.response import Response
from jaxordinal.frames.tables.labels import as_numbers
from jaxordinal.frames.tables.table import Table
from jaxordinal.inference import delta
from jaxordinal.inference.prediction import Latent
from jaxordinal.runtime.devices import check_memory

_READS: dict[str, Reads] = {"fitted": "groups", "zero": "none", "average": "effects"}
_KINDS = ("probability", "cumulative", "class", "mean", "quantile")
Summarize = Callable[[np.ndarray], np.ndarray]


def predict(
    record: Record, data: Any, random: str, kind: str, q: float, interval: float | None, on_crossing: str
) -> Any:
    check_choice("kind", kind, _KINDS)
    check_choice("on_crossing", on_crossing, ("raise", "nan"))
    response, table = record.schema.blueprint.response, record.table(data)
    if kind in ("probability", "cumulative"):
        size = f"{table.n_rows:,} rows of {len(response.levels):,} levels"
        check_memory(size, 2 * table.n_rows * len(response.levels), "Ask for a mean or a quantile, or for fewer rows.")
    summarize, new = _summarizer(response, kind, q), read_rows(record, table, random)
    latent = record.latent(new.design())
    sound = sound_rows(record.schema, latent, new.table, on_crossing)

    def labelled(parts: list[np.ndarray]) -> Any:
        values = np.concatenate([summarize(np.zeros((0, record.schema.n_categories))), *parts])
        if len(values) < table.n_rows or not sound.all():
            complete, values = values, np.full((table.n_rows, *values.shape[1:]), np.nan)
            values[new.rows[sound]] = complete[sound]
        if values.ndim == 2:
            return pd.DataFrame(values, table.index, response.levels.rename(response.name), copy=False)
        if kind == "mean":
            return pd.Series(values, table.index, name=response.name)
        return as_levels(response, np.nan_to_num(values, nan=-1).astype(int), table.index)

    if interval is None:
        finish = _at_most_one if kind == "cumulative" else lambda values: values
        return labelled(latent.summaries(lambda _, probs: finish(summarize(probs))))
    slabs = _intervals(record, latent, summarize, kind, random, interval)
    names = ["estimate", "lower", "upper"]
    return pd.concat({name: labelled([slab[at] for slab in slabs]) for at, name in enumerate(names)}, axis=1)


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


def _intervals(
    record: Record, latent: Latent, summarize: Summarize, kind: str, random: str, level: float
) -> list[tuple[np.ndarray, ...]]:
    """For each slab, the estimate and its bounds. The summary is linear, so it applies to changes too."""
    if kind in ("class", "quantile"):
        raise DataError(f"kind={kind!r} has no interval. Ask for one of kind='cumulative'.")
    if random == "fitted" and record.schema.blueprint.factors:
        raise DataError("An interval would take each group's mode as known. Pass random='average' or random='zero'.")
    critical, count = record.critical(level), record.schema.n_categories
    extremes = summarize(np.eye(count))
    least, span = extremes.min(), np.ptp(extremes)

    def bounded(probs: np.ndarray, changes: np.ndarray) -> tuple[np.ndarray, ...]:
        estimate = _at_most_one(summarize(probs)) if kind == "cumulative" else summarize(probs)
        error = np.linalg.norm(summarize(changes), axis=0)
        ends = delta.bounded_interval((estimate - least) / span, error / span, critical)
        return estimate, *(least + span * end for end in ends)

    return delta.probability_changes(latent, delta.dense_root(record.optimum.covariance, count), bounded)


def _at_most_one(sums: np.ndarray) -> np.ndarray:
    """Running sums that end at exactly 1, whatever they rounded to."""
    return sums / sums[:, -1:]


def _summarizer(response: Response, kind: str, q: float) -> Summarize:
    """From probabilities of the seen levels, along the last axis, to the prediction."""

    def declared(probs: np.ndarray) -> np.ndarray:
        if response.seen.all():
            return probs
        full = np.zeros((*probs.shape[:-1], len(response.levels)))
        full[..., response.seen] = probs
        return full

    if kind == "mean":
        scores = as_numbers(response.levels[response.seen])
        if np.isnan(scores).any():
            raise DataError(
                f"The levels {listing(response.levels)} are not numbers, so they have no mean. "
                "Multiply the predicted probabilities by scores of your own, or ask for a quantile."
            )
        return lambda probs: probs @ scores
    if kind == "quantile" and not (isinstance(q, float | np.floating) and 0 < q < 1):
        raise DataError(f"q={q!r} must be one probability between 0 and 1.")
    summaries: dict[str, Summarize] = {
        "probability": declared,
        "cumulative": lambda probs: declared(probs).cumsum(-1),
        "class": lambda probs: probs.argmax(-1),
        "quantile": lambda probs: (_at_most_one(probs.cumsum(-1)) < q - 1e-12).sum(-1),
    }
    return summaries[kind]
