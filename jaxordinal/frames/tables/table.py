"""Any supported data frame, read one column at a time and never changed."""

import os
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd

from jaxordinal.errors import DataError, listing, suggestion

UNLISTED_LEVELS = b"jaxordinal.unlisted"  # Marks an Arrow field as a categorical whose levels are to be sorted.
_COPY_ON_WRITE = int(pd.__version__.split(".")[0]) >= 3


class Table:
    """A pandas, polars or pyarrow table, or a mapping of columns, and a choice of its rows."""

    def __init__(self, data: Any, rows: np.ndarray | None = None, first: int = 0) -> None:
        """`first` numbers the first row of a table that has no index."""
        if isinstance(data, Mapping):
            try:
                data = pd.DataFrame([data] if all(map(pd.api.types.is_scalar, data.values())) else data)
            except ValueError as error:
                raise DataError(f"The columns do not make a table: {error}") from error
        elif not isinstance(data, pd.DataFrame):
            data = _as_narwhals(data)
        self._data, self._rows, self._first = data, rows, first
        self.n_rows = len(data) if rows is None else len(rows)
        self.names = list(data.columns)
        self._positions: dict[str, list[int]] = {}
        for position, name in enumerate(self.names):
            self._positions.setdefault(_key(name), []).append(position)

    @property
    def index(self) -> pd.Index:
        numbers = pd.RangeIndex(self._first, self._first + len(self._data))
        index = self._data.index if isinstance(self._data, pd.DataFrame) else numbers
        return index if self._rows is None else index[self._rows]

    @property
    def index_columns(self) -> list[Any]:
        """Those in which an Arrow table keeps what was pandas' index."""
        schema = getattr(nw.to_native(self._data, pass_through=True), "schema", None)
        arrow = not isinstance(self._data, pd.DataFrame) and getattr(schema, "pandas_metadata", None)
        stored = arrow["index_columns"] if arrow else ()
        return [name for name in self.names if name in stored or str(name).startswith("__index_level_")]

    def __contains__(self, name: str) -> bool:
        return _key(name) in self._positions

    def __getitem__(self, name: str) -> pd.Series:
        return self.at(self._position(name))

    def header(self, name: str) -> Any:
        """The table's own name for a column, whatever spaces surround it."""
        return self.names[self._position(name)]

    def _position(self, name: str) -> int:
        if isinstance(name, list | set):
            raise DataError(f"This takes the name of one column, not {name!r}. Combine them into one column.")
        positions = self._positions.get(_key(name), [])
        positions = [at for at in positions if self.names[at] == name] or positions
        if not positions:
            hint = suggestion(name, self.names) or f" It has {listing(self.names, 12)}."
            if dotted := [header for header in self.names if str(header).startswith(f"{name}.")]:
                hint = f" Put a name with a dot between backticks, as in `{dotted[0]}`."
            if len(self.names) == 1 and str(name) in str(self.names[0]):
                hint = f" Its only column is {self.names[0]!r}: read the file with the right sep=."
            raise DataError(f"The data has no column {name!r}.{hint}")
        if len(positions) > 1:
            raise DataError(f"The data has {len(positions)} columns named {name!r}. Rename or drop all but one.")
        return positions[0]

    def at(self, position: int) -> pd.Series:
        if not isinstance(self._data, pd.DataFrame):
            column, native = _to_pandas(self._data[self.names[position]]), self._data.to_native()
            if nw.dependencies.is_pyarrow_table(native) and UNLISTED_LEVELS in (native.field(position).metadata or ()):
                column = column.astype("category")
        elif self._data.columns.is_unique:
            column = self._data[self.names[position]]
        else:
            column = self._data.iloc[:, position]
        if isinstance(column.dtype, pd.ArrowDtype) and str(column.dtype).startswith("dictionary"):
            column = _from_dictionary(self.names[position], column.array.__arrow_array__())
        if isinstance(column.dtype, np.dtype) and not column.dtype.isnative:  # pandas cannot hash or index these.
            column = pd.Series(column.to_numpy().astype(column.dtype.newbyteorder("=")), column.index)
        return column if self._rows is None else column.iloc[self._rows]

    def take(self, rows: np.ndarray) -> "Table":
        return Table(self._data, rows if self._rows is None else self._rows[rows], self._first)

    def snapshot(self) -> "Table":
        """A table that the caller's later edits leave alone."""
        data = self._data.copy(deep=not _COPY_ON_WRITE) if isinstance(self._data, pd.DataFrame) else self._data.clone()
        return Table(data, self._rows)

    def only(self, names: Iterable[str], blanks: Iterable[str] = (), response: Collection[str] = ()) -> "Table":
        """A copy of these columns at the chosen rows, with no trace of any other column or row.

        Args:
            blanks: columns that keep their names and lose their values.
            response: the columns that keep any declared levels that no row has.
        """
        index = self.index
        index = index.remove_unused_levels() if isinstance(index, pd.MultiIndex) else index
        index = index.remove_unused_categories() if isinstance(index, pd.CategoricalIndex) else index
        columns = {self.header(name): np.full(self.n_rows, np.nan) for name in blanks if name in self}
        for name in names:
            array = self[name].array.take(np.arange(self.n_rows))  # A slice would still hold all of its source.
            trimmed = isinstance(array, pd.Categorical) and name not in response
            columns[self.header(name)] = array.remove_unused_categories() if trimmed else array
        columns = {name: columns[name] for name in self.names if name in columns}
        return Table(pd.DataFrame(columns, index.take(np.arange(self.n_rows))))

    def describe(self, rows: np.ndarray) -> str:
        """Names the rows at these positions by their index labels."""
        shown = listing(self.index[rows[:5]])
        more = f" and {len(rows) - 5:,} more" if len(rows) > 5 else ""
        return f"row{'s' * (len(rows) > 1)} {shown}{more}"


def _key(name: Any) -> str:
    """Python itself reads names in this normal form, in which an accent has one spelling."""
    return unicodedata.normalize("NFKC", str(name)).strip()


def _as_narwhals(data: Any) -> nw.DataFrame:
    try:
        frame = nw.from_native(data, eager_only=True, pass_through=True)
    except nw.exceptions.DuplicateError as error:
        raise DataError(f"Columns share a name. Rename or drop all but one. {error}") from error
    if not isinstance(frame, nw.DataFrame):
        hint = " Call .collect() first." if hasattr(data, "collect") else ""
        if isinstance(data, str | os.PathLike):
            hint = " Read the file first, as with pd.read_csv or pd.read_parquet."
        raise DataError(f"The data must be a pandas, polars or pyarrow table, not {type(data).__name__}.{hint}")
    return frame


def _from_dictionary(name: Any, column: Any) -> pd.Series:
    """Each chunk of an Arrow column has its own levels, which are joined as they first appear."""
    joined = column.to_pandas()
    for chunk in column.chunks if column.type.ordered else ():
        dictionary = chunk.dictionary.to_pylist()
        if dictionary and dictionary != list(joined.cat.categories):
            raise DataError(
                f"Column {name!r} is ordered, but its parts list different levels, such as {listing(dictionary)} of "
                f"{listing(joined.cat.categories)}. Give every part the same categories, or store it as text."
            )
    return joined


def _to_pandas(column: nw.Series) -> pd.Series:
    """Without pyarrow, which polars' own conversion would need."""
    if nw.dependencies.is_pyarrow_chunked_array(native := column.to_native()):
        if column.dtype in (nw.Categorical, nw.Enum):
            return _from_dictionary(column.name, native)
        if str(getattr(native.type, "extension_name", "")).startswith("pandas."):  # Periods and intervals.
            return native.to_pandas()
        if column.dtype == nw.String:
            return pd.Series(pd.arrays.ArrowExtensionArray(native.cast("large_string")))
    if isinstance(column.dtype, nw.Enum):
        return pd.Series(pd.Categorical(column.to_numpy(), column.dtype.categories, ordered=True))
    if column.dtype in (nw.Int128, nw.UInt128):  # NumPy has no such type, and Python's integers have any size.
        return pd.Series(column.to_list(), dtype=object)
    if column.dtype.is_integer() and column.null_count():  # As floats, long identifiers would merge.
        return pd.Series(pd.array(column.to_list(), str(column.dtype)))
    if zone := getattr(column.dtype, "time_zone", None):
        instants = column.dt.convert_time_zone("UTC").dt.replace_time_zone(None).to_numpy()
        return pd.Series(instants).dt.tz_localize("UTC").dt.tz_convert(zone)
    if column.dtype.is_nested():
        raise DataError(f"Column {column.name!r} must hold single values, not {column.dtype}.")
    return pd.Series(column.to_numpy(), copy=False)
