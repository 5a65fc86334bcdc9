"""Learning from files that are never held whole, to the blueprint that the whole table would give.

One pass keeps a few witness rows: one for each level, and each number's extremes. What `learn`
finds in them holds for all the rows. Only the state of transforms and the groups need passes of their own.
"""

import ast
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from jaxordinal.errors import DataError
from jaxordinal.frames.blueprint import Blueprint
from jaxordinal.frames.design_matrix import check_level_count, learn, learn_variables
from jaxordinal.frames.formula.adapter import Values, expression
from jaxordinal.frames.formula.encoding import Environment
from jaxordinal.frames.formula.syntax import parse
from jaxordinal.frames.formula.variables import Variable
from jaxordinal.frames.parquet.files import Files, Part
from jaxordinal.frames.parquet.groups import StreamedGroups
from jaxordinal.frames.parquet.transform_state import settle_transforms
from jaxordinal.frames.plan import Plan
from jaxordinal.frames.ranges import Ranges, kind_counts
from jaxordinal.frames.sampling import NO_CLUSTERS, Drawing
from jaxordinal.frames.tables.columns import Labels, Numbers
from jaxordinal.frames.tables.selection import Selection, Tally, are_fractional
from jaxordinal.frames.tables.table import Table
from jaxordinal.frames.units import Cells, coded_labels, looked_up
from jaxordinal.sources.problem import Problem
from jaxordinal.sources.regrouped import Regrouped
from jaxordinal.sources.stream import Stream

MAX_STREAMED_LEVELS = 100_000
_PART_NUMBERS, _SAMPLE_NUMBERS = 2**21, 2**22
_LEARNING_ROWS = 2048


@dataclass(frozen=True)
class _Overview:
    """What some rows showed.

    Attributes:
        witnesses, drawn: Arrow tables. The latter is a random sample.
        counts: the weight of each label of the response.
        clusters: their labels, in parts that may overlap.
        cells: a survey's.
    """

    witnesses: Any
    drawn: list[Any]
    tally: Tally
    counts: pd.Series
    clusters: list[np.ndarray]
    cells: Cells | None


def learn_stream(plan: Plan, files: Files) -> tuple[Blueprint, Stream, Tally]:
    """As `learn` does for a table."""
    import pyarrow as pa

    if plan.terms.random and files.devices.n_hosts > 1:
        raise DataError(
            "Random effects cannot stream on several hosts, since a group's rows must be together. Fit on one host, "
            "or pass each the whole table."
        )
    _check_orders(plan, files)
    width = len(plan.readers)
    measure = partial(_overview, plan, _SAMPLE_NUMBERS / width / max(files.n_rows, 1))
    overview = files.reduce(plan.columns, _height(width), measure, partial(_joined, plan))
    (overview.tally if overview else Tally(0, 0, 0, 0)).check()
    assert overview is not None
    drawn = pa.concat_tables(overview.drawn)

    def sample(count: int) -> Selection:
        spread = drawn.take(np.arange(0, len(drawn), max(len(drawn) // count, 1)))
        # A small table is its own sample, with no row twice, so that its fit takes the same path as in memory.
        rows = spread if len(spread) == overview.tally.used else pa.concat_tables([overview.witnesses, spread])
        return replace(plan.select(Table(rows)), tally=overview.tally)

    few = sample(_LEARNING_ROWS)
    variables = learn_variables(plan, few.settled())
    floats = {
        name: _codes_by_label(labels, variables[name].matched(labels.without_unseen(), few.table).array)
        for name, labels in few.labels("variable").items()
        if labels.levels.dtype.kind == "f"
    }
    reading = _Reading(plan, files, variables, overview.tally, floats)
    state = settle_transforms(plan.terms.all, plan.usage.context, reading.values(few), reading.reduce_values)
    blueprint, problem, _ = learn(plan, few, Environment(plan.usage.context, state))

    groups = None
    if blueprint.factors:
        groups = StreamedGroups.of(blueprint.factors, plan.options.cluster, partial(reading.reduce, plan, width))
        blueprint = replace(blueprint, factors=groups.factors)
        blueprint = blueprint if blueprint.probed is None else replace(blueprint, probed=blueprint.probe())

    labels = few.labels("response")[plan.response]
    ends = [_codes_by_label(labels, codes) for codes in (problem.y, problem.top) if codes is not None]
    responses = ends if labels.levels.dtype.kind == "f" or isinstance(labels, Ranges) else None
    design, drawing = problem.design, _drawing(plan, overview, few, groups)
    parts = _Parts(reading, blueprint, problem.spanning, drawing, responses, groups, max(design.numbers_held, width))

    response, censoring = blueprint.response, blueprint.response.censoring
    codes = parts.response_codes(Labels(np.arange(len(overview.counts)), overview.counts.index))[0]
    totals, counts = np.bincount(codes, overview.counts, problem.n_categories), np.zeros(len(response.levels))
    counts[response.seen] = totals
    if censoring is not None:
        censoring = censoring._replace(counts=kind_counts(overview.counts.index, overview.counts.to_numpy()))
    blueprint = replace(blueprint, response=replace(response, counts=counts, censoring=censoring))
    outline = parts.problem(sample(_SAMPLE_NUMBERS // parts.width))
    reduce = parts.reduce if groups is None else Regrouped(parts.reduce, outline, groups.counts, _height(parts.width))
    return blueprint, Stream(reduce, outline, overview.tally.used, totals), overview.tally


@dataclass(frozen=True)
class _Reading:
    """Passes over the rows that count.

    Attributes:
        floats: the code of every value of each factor of floats. Which floats are one level depends on
            the whole column, so a batch cannot judge that for itself.
    """

    plan: Plan
    files: Files
    variables: dict[str, Variable]
    tally: Tally
    floats: dict[str, pd.Series]

    def reduce[T](self, plan: Plan, width: int, measure: Callable[[Selection], T], combine: Callable[[T, T], T]) -> T:
        def counted(part: Part) -> tuple[int, T] | None:
            selection = plan.select(part.table)
            return (selection.tally.used, measure(selection)) if selection.tally.used else None

        found = self.files.reduce(
            plan.columns, _height(width), counted, lambda a, b: (a[0] + b[0], combine(a[1], b[1]))
        )
        if found is None or found[0] != self.tally.used:
            raise DataError("The files changed while the fit was reading them.")
        return found[1]

    def codes(self, selection: Selection) -> dict[str, np.ndarray]:
        columns = {name: column for (role, name), column in selection.columns.items() if role == "variable"}
        return {
            name: looked_up(self.floats[name], column)
            if name in self.floats and isinstance(column, Labels)
            else self.variables[name].matched(column, selection.table).array
            for name, column in columns.items()
        }

    def values(self, selection: Selection) -> Values:
        return {name: self.variables[name].decode(codes) for name, codes in self.codes(selection).items()}

    def reduce_values[T](self, names: Iterable[str], measure: Callable[[Values], T], combine: Callable[[T, T], T]) -> T:
        """A pass that reads only these variables, unless the others decide which rows count."""
        plan = self.plan
        if not (self.tally.incomplete or self.tally.empty):
            plan = replace(plan, usage=replace(plan.usage, columns=[name for name in names if name in self.variables]))
        return self.reduce(plan, len(plan.readers), lambda selection: measure(self.values(selection)), combine)


@dataclass(frozen=True)
class _Parts:
    """Each part as a problem of its own.

    Attributes:
        responses: the code of every label, if they are floats or ranges. A range has two.
        width: the numbers that a row takes.
    """

    reading: _Reading
    blueprint: Blueprint
    spanning: bool
    drawing: Drawing
    responses: list[pd.Series] | None
    groups: StreamedGroups | None
    width: int

    def reduce[T](self, measure: Callable[[Problem], T], combine: Callable[[T, T], T]) -> T:
        return self.reading.reduce(
            self.reading.plan, self.width, lambda selection: measure(self.problem(selection)), combine
        )

    def problem(self, selection: Selection) -> Problem:
        response = self.blueprint.response
        groups = () if self.groups is None else self.groups.located(selection)
        design = self.blueprint.design(self.reading.codes(selection), selection.offset, groups, selection.table)
        y, *top = self.response_codes(selection.labels("response")[response.name])
        problem = Problem(
            design, y, int(response.seen.sum()), selection.weights, top[0] if top else None, self.spanning
        )
        return self.drawing.applied(problem, selection)

    def response_codes(self, labels: Labels) -> list[np.ndarray]:
        """Each row's level, or the lowest and the highest of its range."""
        if self.responses is None:
            return [self.blueprint.response.matched(labels)]
        return [looked_up(codes, labels) for codes in self.responses]


def _codes_by_label(labels: Labels, codes: np.ndarray) -> pd.Series:
    """From each row's code, which was found with all the labels in view."""
    labels = labels.without_unseen()
    by_label = np.zeros(len(labels.levels), int)
    by_label[labels.codes] = codes
    return pd.Series(by_label, labels.levels)


def _check_orders(plan: Plan, files: Files) -> None:
    """Sorted order in place of a declared one could flip every slope, or move a reference level."""
    cause = "It was written as an ordered categorical, but the files do not list its levels."
    if plan.options.levels is None and any(map(files.has_lost_order, parse(plan.options.formula).response_columns)):
        raise DataError(
            f"The order of the response {plan.response!r} is unknown. {cause} Pass levels=[lowest, ..., highest]."
        )
    factors = [expression(factor) for term in plan.terms.all for factor in term.factors]
    exposed = {name for factor in factors for name in _names_whose_order_matters(factor)}
    for name in plan.usage.columns:
        if name in exposed and files.has_lost_order(name):
            raise DataError(f"The order of {name!r} is unknown. {cause} Write C({name}, levels=[first, ..., last]).")


def _names_whose_order_matters(node: ast.AST) -> Iterator[str]:
    """Every use of a name, unless it lists the levels, names the reference level, or only tests for equality."""
    parts = list(ast.iter_child_nodes(node))
    match node:
        case ast.Name(name):
            yield name
        case ast.Call(ast.Name("C"), [ast.Name() as column, *contrasts], keywords):
            options = {keyword.arg: keyword.value for keyword in keywords} | dict(
                zip(["contrasts"], contrasts, strict=False)
            )
            lists_levels = "levels" in options and ast.unparse(options["levels"]) != "None"
            if lists_levels or _names_reference(options.get("contrasts")):
                parts.remove(column)
        case ast.Compare(ast.Name() as column, [ast.Eq() | ast.NotEq()]):
            parts.remove(column)
    for part in parts:
        yield from _names_whose_order_matters(part)


def _names_reference(contrasts: ast.AST | None) -> bool:
    """Treatment contrasts against a named level have the same coefficients in any order."""
    if not isinstance(contrasts, ast.Call) or ast.unparse(contrasts.func) not in ("Treatment", "contr.treatment"):
        return False
    return bool(contrasts.args or contrasts.keywords)


def _height(width: int) -> int:
    """The number of rows in a part. It is a power of two, so that a part fills whole batches."""
    return min(2 ** max(_PART_NUMBERS // width, 1024).bit_length() // 2, 2**17)


def _overview(plan: Plan, share: float, part: Part) -> _Overview:
    selection = plan.select(part.table)
    kept = selection.table.index.to_numpy() - part.first
    drawn = kept[np.random.default_rng(part.first).random(len(kept)) < share]
    response = selection.labels("response")[plan.response].without_unseen()
    counts = pd.Series(np.bincount(response.codes, selection.weights, len(response.levels)), response.levels, float)
    clusters = [labels.without_unseen().levels.to_numpy() for labels in selection.labels("cluster").values()]
    cells = Cells.of(plan.options.survey, part.table, selection)
    witnesses = part.arrow.take(kept[_witnesses(selection)])
    return _Overview(witnesses, [part.arrow.take(drawn)], selection.tally, counts, clusters, cells)


def _joined(plan: Plan, first: _Overview, second: _Overview) -> _Overview:
    import pyarrow as pa

    both, tally = pa.concat_tables([first.witnesses, second.witnesses]), first.tally + second.tally
    counts = pd.concat([first.counts, second.counts]) if tally.used > first.tally.used else first.counts
    clusters = [labels for labels in (*first.clusters, *second.clusters) if len(labels)]
    if sum(map(len, clusters[1:])) > sum(map(len, clusters[:1])):  # Waiting so long keeps the cost linear.
        clusters = [pd.unique(np.concatenate(clusters))]
    witnesses = both.take(_witnesses(plan.select(Table(both))))
    counts = counts.groupby(level=list(range(counts.index.nlevels)), sort=False).sum()
    cells = first.cells and second.cells and first.cells.joined(second.cells)
    return _Overview(witnesses, [*first.drawn, *second.drawn], tally, counts, clusters, cells)


def _witnesses(selection: Selection) -> np.ndarray:
    """The positions of rows that show every level, every extreme, a value between them and any fractional weight."""
    if not selection.tally.used:
        return np.zeros(0, int)
    rows: list[Any] = [] if selection.weights is None else [are_fractional(selection.weights).argmax()]
    for (role, name), column in selection.columns.items():
        if isinstance(column, Numbers) or role in ("cluster", "design", "group"):
            rows += [column.array.argmin(), column.array.argmax()]
            rows += column.between_bounds() if isinstance(column, Numbers) else []
            continue
        firsts = np.flatnonzero(~pd.Series(column.codes).duplicated())
        if role == "variable":
            check_level_count(name, len(firsts))
        elif len(firsts) > MAX_STREAMED_LEVELS:
            raise DataError(
                f"The response {name!r} has over {MAX_STREAMED_LEVELS:,} levels, too many to stream. Round it."
            )
        rows += firsts.tolist()
    return np.unique(rows)


def _drawing(plan: Plan, overview: _Overview, few: Selection, groups: StreamedGroups | None) -> Drawing:
    name = plan.options.cluster
    drawing = Drawing.of(plan.options, few, overview.cells, mixed=groups is not None)
    if name is not None:
        return drawing.with_codes(name, coded_labels(name, np.concatenate(overview.clusters))[0])
    if groups is not None:
        return drawing.with_groups(len(groups.counts))
    if drawing.sampling.errors == "jackknife":
        raise DataError(NO_CLUSTERS)
    return drawing
