"""A fit to a SciPy sparse matrix, which is never made dense, and predictions from any matrix.

A narrow sparse one becomes coded columns, and gives an ordinary fit. A wide one, or one with long rows, has too many
pairs of columns for that. Its shared slopes are absorbed under the ridge, and are no part of the fit's parameters.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from jaxordinal.api.prediction import Request, predicted_lines, sound_rows
from jaxordinal.api.record import Record
from jaxordinal.api.table_to_record import Read, prepared
from jaxordinal.errors import ConvergenceError, DataError
from jaxordinal.frames.design_matrix import encode
from jaxordinal.frames.formula.encoding import Environment
from jaxordinal.frames.formula.variables import Usage, Variable
from jaxordinal.frames.options import Options
from jaxordinal.frames.plan import Plan, Terms
from jaxordinal.frames.tables.columns import Numbers
from jaxordinal.frames.tables.table import Table
from jaxordinal.inference.summaries import Summaries
from jaxordinal.kernels.families import resolve
from jaxordinal.model.coding import Coding
from jaxordinal.model.model import MAX_DENSE_PARAMETERS
from jaxordinal.model.moments import Moments
from jaxordinal.model.penalties import ElasticNet
from jaxordinal.sources.problem import Design, Features

# Beyond these, absorbing is faster. The pairs are those of the entries in a row, over all rows.
_MOST_CODED_COLUMNS, _MOST_CODED_PAIRS = 1000, 2**26
_OFF_CENTRE = 100  # Standard deviations.
Solve = Callable[[Options, Read], Record]


class Slopes(NamedTuple):
    """The features that have cutpoint-specific slopes, in the fit's order; and every other one's slope, or else 0."""

    varying: np.ndarray
    shared: np.ndarray

    @classmethod
    def of(cls, record: Record, varying: np.ndarray) -> "Slopes":
        """Of a fit that has a column for each feature. `varying` is a mask."""
        shared = np.zeros(len(varying))
        shared[~varying] = record.optimum.parameters.shared
        return cls(np.flatnonzero(varying), shared)


def fit_sparse(
    matrix: Any, names: list[str], varying: np.ndarray, table: pd.DataFrame, options: Options, solve: Solve
) -> tuple[Record, Slopes]:
    """`table` has the response and the weights, and `varying` is a mask of the CSR matrix's columns."""
    given = replace(options, formula=options.formula.replace("~ .", "~ 1"), nonparallel=(), valid_on=None)
    checked, read = prepared(table, {}, given)
    problem = read.rows.in_memory
    if problem.n_rows < len(table):
        matrix = matrix[np.flatnonzero(table[options.weights])]
    named = varying | _off_centre(matrix) if _is_absorbed(matrix, varying, checked) else np.ones(len(names), bool)
    kept = [name for name, chosen in zip(names, named, strict=True) if chosen]
    options = replace(checked, nonparallel=options.nonparallel, valid_on=options.valid_on, formula=options.formula)
    options = options if kept else replace(options, formula=given.formula)

    columns = dict(zip(kept, Coding.of_matrix(matrix[:, named]).columns, strict=True)) if kept else {}
    plan = Plan(options, tuple(kept), Terms.of(options, kept), Usage())
    variables = {name: _variable(name, column) for name, column in columns.items()}
    blueprint, design = encode(plan, read.blueprint.response, variables, columns, problem.n_rows, Environment({}))
    if not named.all():
        features, units = _features(matrix, ~named, problem.frequencies, checked.penalty.on(()).standardize)
        design = replace(design, features=features)
    try:
        record = solve(options, read._replace(blueprint=blueprint, rows=replace(problem, design=design)))
    except ConvergenceError as error:
        if named.all():
            raise
        raise ConvergenceError(f"The fit of {len(names):,} sparse features did not converge. Raise alpha.") from error
    shared = np.zeros(len(names)) if named.all() else record.optimum.absorbed * units
    shared[named & ~varying] = record.optimum.parameters.shared
    return record, Slopes(np.flatnonzero(varying), shared)


def predict_matrix(record: Record, slopes: Slopes, matrix: Any) -> np.ndarray:
    """The probabilities of the declared levels, from a dense or a CSR matrix."""
    n_rows, chosen = matrix.shape[0], matrix[:, slopes.varying] if len(slopes.varying) else np.zeros((0, 0))
    varying = Coding.of_matrix(chosen).columns if sparse.issparse(chosen) else list(chosen.T)
    latent = record.latent(Design(n_rows, varying, offset=matrix @ slopes.shared))
    latent = replace(latent, parameters=latent.parameters._replace(shared=np.zeros(0)))
    sound_rows(record.schema, latent, Table(pd.DataFrame({"row": np.arange(n_rows)})), "raise")
    request = Request("zero", "probability", 0.5, None, None, "raise", "raise")
    return predicted_lines(Summaries(latent), record.schema.blueprint.response, request)[0]


def _is_absorbed(matrix: Any, varying: np.ndarray, options: Options) -> bool:
    if isinstance(options.penalty, ElasticNet) and options.penalty.slopes:  # Its fit screens the columns.
        return False
    (n_rows, width), longest = matrix.shape, int(np.diff(matrix.indptr).max())
    possible = options.penalty.slopes > 0 and resolve(options.family, options.link)[1].log_concave and not varying.all()
    if width > MAX_DENSE_PARAMETERS and not possible:
        raise DataError(
            f"The matrix has {width:,} features. Over {MAX_DENSE_PARAMETERS:,} need alpha above 0, shared slopes, "
            "classes with an order, and another link than cauchit."
        )
    return bool(possible) and (width > _MOST_CODED_COLUMNS or n_rows * longest**2 > _MOST_CODED_PAIRS)


def _off_centre(matrix: Any) -> np.ndarray:
    """A mask of the full columns that vary little beside their mean, as dates do. Only parameters can be centred."""
    mask = np.bincount(matrix.indices, minlength=matrix.shape[1]) == matrix.shape[0]
    full = matrix[:, mask].toarray()
    mask[mask] = np.abs(full.mean(0)) > _OFF_CENTRE * full.std(0)
    return mask


def _variable(name: str, column: Any) -> Variable:
    values = column.entries[1]
    variable = Variable.of(name, Numbers.of(values if len(values) == len(column) else np.append(values, 0)), False)
    return replace(variable, example=float(np.clip(values.sum() / len(column), *variable.bounds)))


def _features(matrix: Any, chosen: np.ndarray, weights: np.ndarray, standardize: bool) -> tuple[Features, np.ndarray]:
    """The chosen columns in units in which a typical entry is 1, and those units. The other columns' are 0."""
    columns, width = matrix.indices, matrix.shape[1]
    squares, counts = (np.bincount(columns, values, width) for values in (np.square(matrix.data), None))
    units, costs = np.sqrt(np.divide(chosen * counts, squares, out=np.zeros(width), where=squares > 0)), np.ones(width)
    if standardize:
        of_entries = np.repeat(weights, np.diff(matrix.indptr))
        moments = Moments.of_entries(
            lambda terms: np.bincount(columns, of_entries * terms(columns, matrix.data), width), weights.sum()
        )
        units, costs = np.where(moments.constant, 0, units), moments.variance
    scaled = type(matrix)((matrix.data * units[columns], columns, matrix.indptr), matrix.shape)
    return Features(scaled, np.where(units > 0, costs * units**2, 1)), units
