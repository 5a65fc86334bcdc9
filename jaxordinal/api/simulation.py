"""`simulate`: responses drawn from a fit."""

from typing import Any

import numpy as np
import pandas as pd

from jaxordinal.api.prediction import as_levels, read_rows, sound_rows
from jaxordinal.api.result import Fit, record_of
from jaxordinal.errors import check_choice, check_count, seeded
from jaxordinal.runtime.devices import check_memory


def simulate(fit: Fit, data: Any = None, *, draws: int | None = None, random: str = "new", seed: Any = None) -> Any:
    """Draw a response for each row of `data`, or of the fitted rows, at the estimated parameters.

    A row gets one response whatever its weight, and a row with a missing value gets none.

    Args:
        draws: None gives a Series; a number gives a DataFrame with that many columns.
        random: "new" draws fresh effects for every group, which its rows share; "fitted" keeps
            the modes of known groups; "zero" leaves the effects out.
        seed: an integer, a NumPy generator or a JAX key.

    >>> import jaxordinal as jo
    >>> jo.simulate(jo.fit("rating ~ temp", jo.datasets.wine()), draws=3, seed=0).shape
    (72, 3)
    """
    check_choice("random", random, ("new", "fitted", "zero"))
    check_count("draws", 1 if draws is None else draws, 1)
    record, generator = record_of(fit), seeded(seed)
    table = record.table(data)
    check_memory(f"{draws} draws of {table.n_rows:,} rows", (draws or 1) * (2 * table.n_rows + 100), "Ask for fewer.")
    new = read_rows(record, table, "zero" if random == "zero" else "fitted")
    latent = record.latent(new.design())
    sound_rows(record.schema, latent, new.table, "raise")

    def draw() -> pd.Series:
        codes = np.full(table.n_rows, -1)
        codes[new.rows] = latent.with_new_effects(generator, keep=random == "fitted").draw(generator)
        return as_levels(record.schema.blueprint.response, codes, table.index)

    return draw() if draws is None else pd.DataFrame({number: draw().array for number in range(draws)}, table.index)
