"""`check_validity`: is a fit valid on a domain that is stated in the user's own variables?"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxordinal.api.record import Record, Schema
from jaxordinal.api.resampling import Bootstrap
from jaxordinal.api.result import Fit, record_of
from jaxordinal.api.validity_report import ValidityReport
from jaxordinal.errors import DataError, check_count, listing
from jaxordinal.frames.domains.extents import Extents, read_extents, read_patterns
from jaxordinal.frames.domains.gaps import GapDomain, tabulate
from jaxordinal.frames.domains.safe_ranges import Finding, Gaps
from jaxordinal.frames.tables.table import Table
from jaxordinal.inference.freedom import check_level
from jaxordinal.inference.gap_draws import drawn_cuts, smallest_gaps
from jaxordinal.kernels.families import FAMILIES
from jaxordinal.runtime.compilation import in_float64
from jaxordinal.runtime.devices import check_memory
from jaxordinal.validity.additive import MAX_CELLS
from jaxordinal.validity.domains import Grid, Points
from jaxordinal.validity.sweep.sweep import Sweep, sweep

_TOUCHING = 1e-8  # A replicate whose constraint binds has a gap of 0, to within this.
_DRAWS_TOLERANCE = 1e-4  # Far below the noise of a quantile of draws.


def check_validity(
    fit: Fit,
    domain: Any = None,
    *,
    grid: int | None = None,
    first: int = 0,
    map_axes: Sequence[str] = (),
    draws: Any = 0,
    level: float = 0.95,
    seed: int = 0,
    mesh: Mesh | None = None,
) -> ValidityReport:
    """Prove or refute that a fit's probabilities are valid on a domain, through its formula.

    The answer is exact for factors, linear terms, and polynomials and splines of one variable. Other terms are bounded
    by branch and bound. Only a function of your own is merely searched, and then the report is never true.

    Args:
        domain: a mapping from variables to an interval or to levels, such as
            {"dose": (0, 50), "arm": ["placebo", "drug"]}, in which a variable that is left out keeps
            its observed range or levels; or a table of covariate patterns.
        grid: sweep this many evenly spaced values of each numeric variable, instead of proving.
        first: how many invalid points of a grid or a table to return.
        map_axes: two variables of a grid, over which to map the smallest gap.
        draws: how many parameter vectors to draw from the fit's normal approximation, for
            `gap_interval` (at `level`) and `crossing_share`. Or a `Bootstrap`, or a table of your own draws with
            columns named as `params` are.
        mesh: devices to shard a grid or a table over.

    >>> import jaxordinal as jo
    >>> fit = jo.fit("rating ~ temp + contact", jo.datasets.wine(), nonparallel="contact")
    >>> report = jo.check_validity(fit)
    >>> report.valid, report.proven, round(report.min_gap, 3)
    (True, True, 1.11)
    """
    record, domain, map_axes = record_of(fit), {} if domain is None else domain, list(map_axes)
    schema = record.schema
    gaps = Gaps.of(schema.blueprint, record.optimum.parameters, record.optimum.log_unit)
    check_level(level)
    given = _given_cuts(schema, draws)
    if grid is not None and not (isinstance(domain, Mapping) and isinstance(grid, int | np.integer) and grid > 1):
        raise DataError(f"grid={grid!r} must be a number of values above 1, with a mapping as the domain.")
    if grid is None and (map_axes or (first and isinstance(domain, Mapping))):
        raise DataError("first and map_axes describe a sweep, so they need grid=.")

    extents = read_extents(schema.blueprint, domain) if isinstance(domain, Mapping) else None
    if not FAMILIES[schema.options.family].can_cross or not gaps.at_zero.size:
        return ValidityReport(schema, gaps, extents, Finding(np.inf, -1, {}, np.inf))
    if extents is None:
        table = Table(domain)
        rows = read_patterns(schema.blueprint, table).T
        report = _on_patterns(record, gaps, table, rows, first, mesh)
    elif grid is None:
        report = ValidityReport(schema, gaps, extents, gaps.smallest(extents))
    else:
        report = _on_grid(record, gaps, extents, [*domain, *map_axes], grid, first, map_axes, mesh)
    if given is None and not draws:
        return report

    compiled = None if extents is None else GapDomain(schema.blueprint, extents)

    def lowest(differences: np.ndarray) -> np.ndarray:
        if compiled is None:
            return -(rows @ differences).max(0)
        worst = compiled.worst(differences, zooms=0, tolerance=_DRAWS_TOLERANCE)
        return np.where(worst.unbounded, -np.inf, -(worst.rows * differences.T).sum(1))

    size = len(rows) if compiled is None else max(compiled.gap.cells, len(gaps.differences) ** 2)
    step = max(MAX_CELLS // (size * len(schema.cutpoints)), 1)
    if given is None:
        centred, unit = record.optimum.at_mean_scale(), np.exp(record.optimum.log_unit)
        batches = drawn_cuts(centred.parameters, centred.covariance, draws, seed, step)
    else:
        batches, unit = iter(np.split(given / gaps.unit, range(step, len(given), step))), gaps.unit
    drawn = np.concatenate([smallest_gaps(cuts, lowest) for cuts in batches])
    if isinstance(draws, Bootstrap):
        drawn[abs(drawn) < _TOUCHING] = 0
    drawn *= unit
    lower, upper = np.quantile(drawn, [(1 - level) / 2, (1 + level) / 2], method="inverted_cdf")
    return replace(
        report, gap_interval=(float(lower), float(upper)), crossing_share=float((drawn < 0).mean()), level=level
    )


def _given_cuts(schema: Schema, draws: Any) -> np.ndarray | None:
    """The thresholds and cutpoint-specific slopes (draws, 1 + q, K - 1) of a table, or None for a number of draws."""
    if not hasattr(draws, "__len__") and not isinstance(draws, Bootstrap):
        check_count("draws", draws)
        check_memory(f"{draws:,} draws", 3 * draws, "Ask for fewer.")
        return None
    table = Table(draws.draws.drop(draws.failures.index) if isinstance(draws, Bootstrap) else draws)
    names = schema.flat_names[: len(schema.cutpoints) * (1 + len(schema.blueprint.varying.column_names))]
    if absent := [name for name in names if name not in table]:
        raise DataError(f"The draws lack {listing(absent)}. They need a row for each draw, and the names of params.")
    if not table.n_rows:
        raise DataError("The draws have no rows.")
    columns = [table[name].array for name in names]
    for at, (name, column) in enumerate(zip(names, columns, strict=True)):
        is_threshold = at < len(schema.cutpoints)
        if column.dtype.kind not in "iuf" or not (~np.isnan(column) if is_threshold else np.isfinite(column)).all():
            raise DataError(f"The draws of {name!r} are not all finite numbers, so their gaps are unknown.")
    return np.array(columns, float).T.reshape(table.n_rows, -1, len(schema.cutpoints))


def _on_patterns(
    record: Record, gaps: Gaps, table: Table, rows: np.ndarray, first: int, mesh: Mesh | None
) -> ValidityReport:
    parameters, blueprint = record.optimum.parameters, record.schema.blueprint
    # A last column that no slope touches carries each row's position through the sweep.
    numbered = np.column_stack([rows, np.arange(len(rows))])
    result = sweep(
        parameters.thresholds, np.pad(parameters.varying, ((0, 1), (0, 0))), Points(numbered), first=first, mesh=mesh
    )
    worst = table.take(result.worst_point[-1:].astype(int))
    given = {name: variable.read(worst) for name, variable in blueprint.variables.items() if name in table}
    point = {name: column.array[0] for name, column in given.items() if column.missing() is None}
    invalid = table.take(result.invalid_points[:, -1].astype(int))
    columns = {name: invalid[name].array for name in blueprint.variables if name in table}
    finding = Finding(result.min_gap, result.pair, point, result.min_gap)
    return ValidityReport(record.schema, gaps, None, finding, result, (columns, invalid.index))


def _on_grid(
    record: Record,
    gaps: Gaps,
    extents: Extents,
    named: list[str],
    count: int,
    first: int,
    map_axes: Sequence[str],
    mesh: Mesh | None,
) -> ValidityReport:
    """The grid spans the variables that can move a gap, and any others that were named."""
    blueprint = record.schema.blueprint
    moving = {variable.name for variable in blueprint.variables_of(blueprint.varying)}
    nodes = {name: _spaced(name, extent, count) for name, extent in extents.items() if name in moving or name in named}
    if not nodes:
        return ValidityReport(record.schema, gaps, extents, gaps.smallest(extents))
    if map_axes and len(set(map_axes) & set(nodes)) != 2:
        raise DataError(f"map_axes={map_axes!r} must be two of the variables {listing(extents, 12)}.")
    terms = tabulate(blueprint, nodes)
    shares = [-gaps.unit * term.table @ gaps.differences[term.columns] for term in terms]
    names = list(nodes)
    with in_float64():
        result: Sweep = sweep(
            jax.tree_util.Partial(_Lookup(tuple(term.variables for term in terms)), gaps.unit * gaps.at_zero, shares),
            Grid(*(np.arange(len(values)) for values in nodes.values())),
            first=first,
            map_axes=[names.index(name) for name in map_axes],
            mesh=mesh,
        )

    def shown(name: str, indices: np.ndarray) -> np.ndarray:
        return np.asarray(blueprint.variables[name].decode(nodes[name][indices.astype(int)]))

    point = {name: nodes[name][int(at)] for name, at in zip(names, result.worst_point, strict=True)}
    columns = {name: shown(name, indices) for name, indices in zip(names, result.invalid_points.T, strict=True)}
    values = tuple(map(shown, map_axes, result.map_values))
    result = replace(result, map_values=values, map_names=tuple(map_axes))
    finding = Finding(result.min_gap, result.pair, point, -np.inf)
    return ValidityReport(record.schema, gaps, extents, finding, result, (columns, None))


@dataclass(frozen=True)
class _Lookup:
    """A grid point's logits from each term's table of gaps. Equal scopes share one compiled program."""

    scopes: tuple[tuple[int, ...], ...]

    def __call__(self, at_zero: Array, shares: list[Array], point: Array) -> Array:
        index = point.astype(int)
        parts = (table[tuple(index[v] for v in scope)] for scope, table in zip(self.scopes, shares, strict=True))
        return jnp.pad(jnp.cumsum(sum(parts, at_zero)), (1, 0))


def _spaced(name: str, extent: Any, count: int) -> np.ndarray:
    if not isinstance(extent, tuple):
        return extent
    if not np.isfinite(extent).all():
        raise DataError(f"A grid needs finite bounds, but {name!r} has {extent}. Leave grid out for a proof.")
    if count > MAX_CELLS:
        raise DataError(
            f"grid={count:,} is above the limit of {MAX_CELLS:,} values a variable. Leave grid out for a proof."
        )
    return np.unique(np.linspace(extent[0], extent[1], count))
