"""`Fit.to_jax` and `Fit.design`: from a record and a table to pytrees."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxordinal.api.prediction import known_rows
from jaxordinal.api.record import Record
from jaxordinal.api.regions import compile_domain
from jaxordinal.errors import DataError, check_choice
from jaxordinal.fitting.constraints import gap_rounding, is_slight, widened
from jaxordinal.frames.blueprint import Blueprint
from jaxordinal.frames.tables.table import Table
from jaxordinal.kernels.families import FAMILIES
from jaxordinal.model.scaling import Parameters
from jaxordinal.pipelines.fitted import DesignRows, FittedModel
from jaxordinal.runtime.devices import check_memory
from jaxordinal.sources.problem import Columns, stacked

_LARGEST_OFFSET = 1e18  # An infinite absorbed effect becomes this, whose square float32 still holds.


def fitted_model(record: Record) -> FittedModel:
    return model_at(record, record.optimum.parameters if jnp.result_type(float) == np.float64 else _for_float32(record))


def model_at(record: Record, parameters: Parameters) -> FittedModel:
    """The fit's model with any parameters, which may be traced."""
    blueprint, options, dtype = record.schema.blueprint, record.schema.options, jnp.result_type(float)
    order, names = _formula_order(blueprint), [*blueprint.varying.column_names, *blueprint.shared.column_names]
    model = FittedModel(
        parameters.thresholds,
        parameters.slopes(by_cutpoint=not FAMILIES[options.family].ordered)[order],
        parameters.scale,
        parameters.random,
        tuple(effects.modes for effects in record.optimum.effects),
        options.family,
        options.link,
        columns=tuple(names[at] for at in order),
        unseen=tuple(np.flatnonzero(~blueprint.response.seen).tolist()),
        has_offset=any(part is not None for part in (blueprint.offset, blueprint.absorbed, blueprint.dependence)),
    )
    return jax.tree.map(lambda leaf: jnp.array(leaf, dtype), model)


def design_rows(record: Record, table: Table, random: str, on_unknown: str) -> DesignRows:
    check_choice("on_unknown", on_unknown, ("raise", "nan"))
    width = len(record.schema.blueprint.column_names)
    check_memory(f"{table.n_rows:,} rows of {width:,} columns", 2 * table.n_rows * width, "Pass fewer rows at once.")
    rows, _, design = known_rows(record, table, random, on_unknown)
    latent = record.latent(design)
    design = latent.design

    def in_place(values: np.ndarray, blank: float = np.nan) -> np.ndarray:
        full = np.full((table.n_rows, *values.shape[1:]), blank, values.dtype)
        full[rows] = values
        return full

    def matrix(columns: Columns) -> np.ndarray:
        return in_place(stacked(columns, len(rows)).T)

    location, pairs = design.location, zip(design.groupings, latent.effects, strict=False)
    offset = np.zeros(len(rows)) if design.offset is None else np.asarray(design.offset, float)
    return DesignRows(
        matrix([location[at] for at in _formula_order(record.schema.blueprint)]),
        matrix(design.scale),
        in_place(np.clip(offset, -_LARGEST_OFFSET, _LARGEST_OFFSET)),
        tuple(matrix(grouping.columns) for grouping in design.groupings),
        tuple(in_place(np.where(g.index < len(modes), g.index, -1).astype(np.int32), -1) for g, modes in pairs),
        np.ones(table.n_rows, bool) if record.schema.blueprint.absorbed and random != "zero" else None,
    )


def _formula_order(blueprint: Blueprint) -> np.ndarray:
    """Where each column of the formula lies among the cutpoint-specific and then the shared ones."""
    rank = {term: place for place, term in enumerate(blueprint.terms)}
    terms = {**blueprint.varying.names, **blueprint.shared.names}
    return np.argsort([rank[term] for term, names in terms.items() for _ in names], kind="stable")


def _for_float32(record: Record) -> Parameters:
    """With gaps so wide that rounding closes none where the fit is valid."""
    optimum, limits = record.optimum, np.finfo(np.float32)
    parameters, unit = optimum.parameters, np.exp(optimum.log_unit)
    widening = _widening_of_old_file(record) if optimum.float32_widening is None else optimum.float32_widening
    in_range = np.sqrt(limits.tiny) < unit < np.sqrt(limits.max) and abs(parameters.flat()).max() < limits.max
    if not (in_range and is_slight(widening, unit, np.float32)):
        raise DataError(
            "float32 cannot hold this fit: its columns or its domain lie too far from 0. Centre them and refit, or "
            "call jax.config.update('jax_enable_x64', True) before to_jax."
        )
    return widened(parameters, widening)


def _widening_of_old_file(record: Record) -> float:
    """A file of version 1 says neither how large its rows were nor how near to crossing, so assume the worst."""
    schema, parameters = record.schema, record.optimum.parameters
    if not schema.can_cross:
        return 0.0
    domains = [{}, *([schema.options.valid_on] if isinstance(schema.options.valid_on, dict) else [])]
    regions = [compile_domain(domain, schema.blueprint, FAMILIES[schema.options.family]) for domain in domains]
    worst = np.stack([each.region(np.diff(parameters.varying)).sum(1) for each in regions if each is not None])
    unit = np.exp(record.optimum.log_unit)
    return float(gap_rounding(parameters, worst, abs(worst).max((0, 1)), unit, np.float32).max())
