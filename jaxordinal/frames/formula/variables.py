"""The variables of a formula: which they are, what the fit saw of them, and reading them again."""

import ast
import builtins
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd

from jaxordinal.errors import DataError, UnseenLevelError, listing
from jaxordinal.frames.formula.adapter import BUILT_IN_NAMES, Term, expression, factors_of, is_built_in
from jaxordinal.frames.formula.expressions import functions_in, names_in
from jaxordinal.frames.formula.syntax import r_spelling
from jaxordinal.frames.tables.columns import Labels, Numbers, holds_numbers, read_labels, read_numbers
from jaxordinal.frames.tables.labels import positions
from jaxordinal.frames.tables.table import Table


@dataclass(frozen=True)
class Variable:
    """A column that the formula uses: its levels, or its observed range if it has none.

    Its values are held as codes into the levels, or as floats. `example` is a rough mean, or the first level.
    `two_valued` says that a number takes only its two bounds, as a 0/1 treatment does. None if that is not known.
    """

    name: str
    levels: pd.Index | None
    bounds: tuple[float, float]
    example: float
    dtype: Any = float
    two_valued: bool | None = False

    @classmethod
    def of(cls, name: str, column: Numbers | Labels, computed: bool) -> "Variable":
        """`computed` says that Python code handles the column, and so expects the type that it had."""
        if isinstance(column, Numbers):
            mean = column.values[:: 1 + len(column.values) // 1024].mean()
            two_valued = column.bounds[0] < column.bounds[1] and not column.between_bounds()
            return cls(
                name,
                None,
                column.bounds,
                min(max(float(mean), column.bounds[0]), column.bounds[1]),
                two_valued=two_valued,
            )
        levels = column.levels
        if levels.dtype.kind == "f" and not computed and (np.abs(levels) < 2**53).all() and not (levels % 1).any():
            levels = levels.astype(np.int64)  # One missing value makes pandas read whole numbers as floats.
        categorical = column.declared or (column.levels.dtype.kind not in "biuf" and not computed)
        return cls.of_levels(name, levels, categorical, column.ordered)

    @classmethod
    def of_levels(cls, name: str, levels: pd.Index, categorical: bool, ordered: bool) -> "Variable":
        plain = {"b": bool, "i": np.int64, "u": np.int64, "f": levels.dtype}.get(levels.dtype.kind, object)
        dtype = pd.CategoricalDtype(levels, ordered) if categorical else plain
        return cls(name, levels, (0, len(levels) - 1), 0, dtype)

    def decode(self, values: np.ndarray) -> Any:
        """The values as the formula sees them."""
        if self.levels is None:
            return values
        if isinstance(self.dtype, pd.CategoricalDtype):
            return pd.Categorical.from_codes(values, dtype=self.dtype, validate=False)
        return self.levels.to_numpy(self.dtype)[values]

    def spread(self, shares: np.ndarray) -> np.ndarray:
        """Codes or numbers at these shares of the way from the lowest to the highest."""
        lower, upper = self.bounds
        values = np.clip(lower + shares * (upper - lower), lower, upper)
        return values if self.levels is None else np.rint(values).astype(int)

    def all_values(self) -> np.ndarray:
        """Its codes, or its two numbers. The array is empty for a number that takes more."""
        if self.levels is None:
            return np.array(self.bounds if self.two_valued else ())
        return np.arange(len(self.levels))

    def display(self, value: Any) -> Any:
        return float(value) if self.levels is None else self.levels[int(value) : int(value) + 1].tolist()[0]

    def read(self, table: Table) -> Numbers | Labels:
        """This variable in new data."""
        return self.matched((read_numbers if self.levels is None else read_labels)(table, self.name), table)

    def matched(self, column: Numbers | Labels, table: Table) -> Numbers | Labels:
        """A column of new data, with its labels as codes into this variable's levels."""
        if isinstance(column, Numbers):
            return column
        assert self.levels is not None
        labels = column.without_unseen()
        codes = positions(labels.levels, self.levels)
        if (codes < 0).any():
            rows = np.flatnonzero(np.isin(labels.codes, np.flatnonzero(codes < 0)))
            raise UnseenLevelError(
                f"Column {self.name!r} has {listing(labels.levels[codes < 0])} in {table.describe(rows)}, "
                f"which the fit never saw. Its levels are {listing(self.levels, 12)}.",
                rows,
            )
        return labels.recoded(codes, self.levels)


class Context(dict[str, Any]):
    """The caller's objects that a formula names. A module is pickled by its name."""

    def __reduce__(self) -> Any:
        modules = {name: value.__name__ for name, value in self.items() if isinstance(value, ModuleType)}
        return _restored, ({name: value for name, value in self.items() if name not in modules}, modules)


def _restored(objects: dict[str, Any], modules: dict[str, str]) -> Context:
    return Context(objects | {name: import_module(module) for name, module in modules.items()})


@dataclass
class Usage:
    """The columns that some terms use, those inside C() or other code, and the caller's objects they name."""

    columns: list[str] = field(default_factory=list)
    wrapped: set[str] = field(default_factory=set)
    computed: set[str] = field(default_factory=set)
    context: dict[str, Any] = field(default_factory=Context)

    def read(self, table: Table, name: str) -> Numbers | Labels:
        column = table[name]
        boolean = column.dtype.kind == "b" or (column.dtype == object and pd.api.types.infer_dtype(column) == "boolean")
        if holds_numbers(column) and name not in self.wrapped and not boolean:
            return read_numbers(table, name, column)
        return read_labels(table, name, column)


def find_usage(terms: Sequence[Term], table: Table, caller: Mapping[str, Any]) -> Usage:
    usage = Usage()
    for factor in factors_of(terms):
        node = expression(factor)
        if isinstance(node, ast.Name):
            usage.columns.append(node.id)
            continue
        functions = functions_in(node)
        for call in ast.walk(node):
            match call:
                case ast.Call(ast.Name("C"), [ast.Name(name), *_]):
                    usage.wrapped.add(name)
        if any(isinstance(part, ast.BitXor) for part in ast.walk(node)):
            raise DataError(f"In {factor.expr}, ^ is not a power in Python. Write ** instead.")
        # Functions come first: an unknown one explains the odd names among its arguments.
        for name in sorted(names_in(node), key=lambda name: name not in functions):
            if name in table and name not in functions:
                usage.columns.append(name)
                usage.computed |= {name} - usage.wrapped
            elif name in caller and (name not in BUILT_IN_NAMES or _replaces(name, caller[name], functions)):
                usage.context[name] = _caller_object(name, caller[name], table)
            elif name in functions and name not in BUILT_IN_NAMES and not hasattr(builtins, name):
                hint = r_spelling(name) or (f" Write np.{name}." if hasattr(np, name) else "")
                raise DataError(f"{factor.expr} calls {name}, which is not defined.{hint}")
            elif name not in BUILT_IN_NAMES and not hasattr(builtins, name):
                usage.columns.append(name)  # Reading it gives the error, with a suggestion.
    usage.columns = list(dict.fromkeys(usage.columns))
    called = {name for factor in factors_of(terms) for name in functions_in(expression(factor))}
    if clashes := called.intersection(usage.columns):
        raise DataError(f"{listing(clashes)} is both a column and a function of the formula. Rename the column.")
    _check_distinct(usage, table)
    return usage


def _check_distinct(usage: Usage, table: Table) -> None:
    """Two spellings of one column would be two variables, which a domain or a profile could set apart."""
    seen: dict[Any, str] = {}
    for name in usage.columns:
        if (other := seen.setdefault(table.header(name), name)) != name:
            raise DataError(f"The formula writes one column as both {other!r} and {name!r}. Use one spelling.")


def _replaces(name: str, value: Any, functions: set[str]) -> bool:
    """A function of the caller's hides the transform of that name, as it would in Python."""
    return name in functions and callable(value) and not is_built_in(name, value)


def _caller_object(name: str, value: Any, table: Table) -> Any:
    if isinstance(value, np.ndarray | pd.Series | pd.DataFrame) and value.shape[:1] == (table.n_rows,):
        raise DataError(f"{name!r} is an array outside the data, which new rows would lack. Make it a column.")
    return deepcopy(value) if isinstance(value, list | dict | set | np.ndarray) else value
