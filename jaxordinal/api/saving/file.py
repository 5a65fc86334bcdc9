"""The file of a fit: JSON with a format version and a checksum, written atomically."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jaxordinal.api.record import Record
from jaxordinal.api.saving import json_values
from jaxordinal.api.saving.document import described, needed_functions, rebuilt
from jaxordinal.api.saving.migration import migrated
from jaxordinal.api.table_to_record import refit
from jaxordinal.errors import DataError
from jaxordinal.frames.tables.labels import label
from jaxordinal.runtime.drafts import replacing

FORMAT, VERSION = "jaxordinal fit", 2
_ITERATIVE_SHARE = 0.05  # Of the largest of some estimates, variances or modes.


def save(record: Record, path: str | os.PathLike[str]) -> None:
    record.schema.blueprint.check_unchanged()
    body = json_values.encoded(described(record))
    text = json.dumps({"format": FORMAT, "version": VERSION, "sha256": checksum(body), "fit": body}, indent=1)
    # A file that could not be loaded must fail now, while the fit still exists.
    rebuilt(json_values.decoded(body, len(text)), needed_functions(record))
    with replacing(path) as file:
        file.write(text.encode("ascii"))


def load(path: str | os.PathLike[str], functions: Mapping[str, Any]) -> Record:
    content, name = Path(path).read_bytes(), repr(os.fspath(path))
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{name} is cut short, damaged, or not a file that Fit.save wrote: {error}") from error
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise DataError(f"{name} is not a file that Fit.save wrote.")
    version: Any = document.get("version")
    if version not in range(1, VERSION + 1):
        cause = "Upgrade jaxordinal" if isinstance(version, int) and version > VERSION else "It is damaged"
        raise DataError(f"{name} has format version {version!r}, but this jaxordinal reads up to {VERSION}. {cause}.")
    try:
        if document.get("sha256") != checksum(document.get("fit")):
            raise DataError("It was altered or damaged after it was saved: its checksum does not match.")
        return rebuilt(migrated(json_values.decoded(document["fit"], len(content)), version), functions)
    except DataError as error:
        raise DataError(f"{name} cannot be loaded. {error}") from error
    except Exception as error:  # Anyone can forge a checksum, and then any part may be anything.
        raise DataError(f"{name} does not describe a fit: {error!r}") from error


def with_rows(record: Record, data: Any) -> Record:
    """The saved estimates, with all that a refit of the same rows knows."""
    changes = {"data": data, "quadrature": record.optimum.nodes}
    # In version 1, fractional weights could have the model's errors by default.
    if not record.robust and not record.schema.shrinkage.selects:
        changes["covariance"] = "model"
    again = refit(record, changes)
    saved, found = record.optimum, again.optimum
    if not _same_fit(record, again):
        raise DataError(
            f"These are not the rows that were fitted: their fit, of {again.tally.used:,} rows with log-likelihood "
            f"{found.loglik:.6f}, differs from the saved one, of {record.tally.used:,} with {saved.loglik:.6f}, "
            "in that or in its labels, units or errors. To fit other rows, use update(data=...)."
        )
    optimum = replace(saved, scaling=found.scaling, scale_means=found.scale_means, internal=found.internal)
    return replace(again, schema=record.schema, optimum=optimum)


def _same_fit(saved: Record, again: Record) -> bool:
    """The likelihood alone would not notice other units or other labels."""

    def labels(record: Record) -> list[Any]:
        absorbed = record.schema.blueprint.absorbed
        groups = [list(map(label, factor.levels)) for factor in record.schema.blueprint.factors]
        groups += [list(map(label, levels)) for levels in (absorbed.levels.values() if absorbed else ())]
        return [record.schema.flat_names, record.tally.used, record.optimum.clusters, groups]

    def numbers(record: Record) -> list[np.ndarray]:
        optimum, modes = record.optimum, (effects.modes for effects in record.optimum.effects)
        return [optimum.parameters.flat(), optimum.covariance.variances(), *modes]

    def close(first: np.ndarray, second: np.ndarray, share: float = 0) -> bool:
        largest = np.abs(np.nan_to_num(first, posinf=0, neginf=0)).max(initial=1e-3)
        return first.shape == second.shape and np.allclose(
            first, second, 1e-4, (1e-6 + share) * largest, equal_nan=True
        )

    # The iterative solver agrees with the exact one, or with itself under other probes, only to within its error.
    optima = saved.optimum, again.optimum
    error, share = sum(each.loglik_error for each in optima), _ITERATIVE_SHARE * any(each.probes for each in optima)
    if labels(saved) != labels(again) or not np.isclose(optima[0].loglik, optima[1].loglik, 1e-10, 1e-6 + 6 * error):
        return False
    same_columns = close(saved.schema.blueprint.probe(), again.schema.blueprint.probe())
    return same_columns and all(map(partial(close, share=share), numbers(saved), numbers(again)))


def checksum(body: Any) -> str:
    return hashlib.sha256(json.dumps(body, separators=(",", ":")).encode()).hexdigest()
