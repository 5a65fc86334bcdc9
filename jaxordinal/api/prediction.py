"""`Fit.predict`: new rows to labelled probabilities."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import pandas as pd

from jaxordinal.api.record import Model, Record
from jaxordinal.errors import CrossingError, DataError, check_choice, listing
from jaxordinal.frames.columns import as_numbers
from jaxordinal.frames.response import Response
from jaxordinal.frames.table import Table
from jaxordinal.inference.prediction import Latent

_READS: dict[str, Literal["none", "effects", "groups"]] = {"fitted": "groups", "zero": "none", "average": "effects"}
_KINDS = ("probability", "cumulative", "class", "mean", "quantile")


def predict(record: Record, data: Any, random: str, kind: str, q: float, on_crossing: str) -> Any:
    check_choice("kind", kind, _KINDS)
    check_choice("on_crossing", on_crossing, ("raise", "nan"))
    model, table = record.model, record.table(data)
    response = model.blueprint.response
    summarize = _summarizer(response, kind, q)
    latent, rows = latent_for(record, table, random)
    sound = sound_rows(model, latent, table, rows, on_crossing)
    values = latent.probabilities(model.family, model.link, summarize)
    if len(values) < table.n_rows or not sound.all():
        complete, values = values, np.full((table.n_rows, *values.shape[1:]), np.nan)
        values[rows[sound]] = complete[sound]
    if values.ndim == 2:
        return pd.DataFrame(values, table.index, response.levels.rename(response.name), copy=False)
    if kind == "mean":
        return pd.Series(values, table.index, name=response.name)
    return as_levels(response, np.nan_to_num(values, nan=-1).astype(int), table.index)


def latent_for(record: Record, table: Table, random: str) -> tuple[Latent, np.ndarray]:
    """The linear predictors of the complete rows, and their positions."""
    check_choice("random", random, _READS)
    design, rows = record.model.blueprint.design(table, _READS[random])
    return Latent.of(record.optimum.parameters, design, [effects.modes for effects in record.optimum.effects]), rows


def sound_rows(model: Model, latent: Latent, table: Table, rows: np.ndarray, on_crossing: str) -> np.ndarray:
    """Which of the complete rows have valid probabilities."""
    pairs = latent.crossed_pairs() if model.can_cross else np.full(len(rows), -1)
    crossed = np.flatnonzero(pairs >= 0)
    if crossed.size and on_crossing == "raise":
        pair = pairs[crossed[0]]
        raise CrossingError(
            f"Cumulative curves cross in {table.describe(rows[crossed])}: {model.crossing(pair)}, so level "
            f"{model.level_between(pair)} would have a negative probability. Refit with valid_on= covering these "
            "rows, with fewer nonparallel terms or with family='adjacent'; or pass on_crossing='nan' to blank them. "
            "jo.check_validity gives the safe range."
        )
    return pairs < 0


def as_levels(response: Response, codes: np.ndarray, index: pd.Index) -> pd.Series:
    """Codes into the seen levels, -1 for missing, as the response's own values."""
    codes = np.append(np.flatnonzero(response.seen), -1)[codes]
    if response.levels.dtype.kind in "iuf" and response.levels.is_monotonic_increasing:
        values = pd.api.extensions.take(response.levels.to_numpy(), codes, allow_fill=True)
    else:
        values = pd.Categorical.from_codes(codes, response.levels, ordered=True)
    return pd.Series(values, index, name=response.name)


def _summarizer(response: Response, kind: str, q: float) -> Callable[[np.ndarray], np.ndarray]:
    """From probabilities of the seen levels to the prediction."""

    def declared(probs: np.ndarray) -> np.ndarray:
        if response.seen.all():
            return probs
        full = np.zeros((len(probs), len(response.levels)))
        full[:, response.seen] = probs
        return full

    def running(probs: np.ndarray) -> np.ndarray:
        sums = probs.cumsum(1)
        return sums / sums[:, -1:]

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
    summaries: dict[str, Callable[[np.ndarray], np.ndarray]] = {
        "probability": declared,
        "cumulative": lambda probs: running(declared(probs)),
        "class": lambda probs: probs.argmax(1),
        "quantile": lambda probs: (running(probs) < q - 1e-12).sum(1),
    }
    return summaries[kind]
