"""A stream whose parts hold whole groups, from one whose rows come in any order.

One pass deals the rows out to a temporary file, and later passes read that. The file has no name, so no other
program finds it, and it goes when the fit does.
"""

import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable
from functools import reduce
from operator import add
from typing import IO, Any, NamedTuple

import numpy as np

from jaxordinal.errors import OrdinalError
from jaxordinal.runtime.threads import across_cores
from jaxordinal.sources.problem import Problem
from jaxordinal.sources.stream import Reduction


class _Dealt(NamedTuple):
    """The file, and where each new part's rows begin within each old part's, (old parts, new parts + 1)."""

    file: IO[bytes]
    starts: np.ndarray


class Regrouped:
    """A `Reduction` over parts of about `height` rows, none of which splits a group of the outermost factor.

    Args:
        outline: some of the rows, which show their arrays.
        counts: how many rows each of those groups has.
    """

    def __init__(self, scattered: Reduction, outline: Problem, counts: np.ndarray, height: int) -> None:
        self._scattered, self._blank = scattered, outline.take(np.zeros(0, int))
        self._part_of_group = np.unique((np.cumsum(counts) - counts) // height, return_inverse=True)[1]
        self._record = np.dtype([(f"f{at}", array.dtype) for at, array in enumerate(outline.arrays())])
        self._lock, self._dealing = threading.Lock(), threading.Lock()
        self._dealt: _Dealt | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy deals the rows out anew when it first needs them."""
        return vars(self) | {"_lock": None, "_dealing": None, "_dealt": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock(), _dealing=threading.Lock())

    def __call__[T](self, measure: Callable[[Problem], T], combine: Callable[[T, T], T], /) -> T:
        with self._dealing:
            dealt = self._dealt = self._dealt or self._deal()

        def of_share(numbers: Iterable[int]) -> list[T]:
            """Its total, unless another thread failed before this one began."""
            total: list[T] = []
            for number in numbers:
                total = [reduce(combine, [*total, measure(self._part(dealt, number))])]
            return total

        return reduce(combine, reduce(add, across_cores(of_share, dealt.starts.shape[1] - 1)))

    def _deal(self) -> _Dealt:
        file = tempfile.TemporaryFile()  # noqa: SIM115  It lasts as long as this stream.
        close = weakref.finalize(self, file.close)

        def write(part: Problem) -> list[np.ndarray]:
            owners = self._part_of_group[part.design.groupings[-1].index]
            order, records = np.argsort(owners, kind="stable"), np.empty(part.n_rows, self._record)
            for name, array in zip(self._record.names or (), part.arrays(), strict=True):
                records[name] = array[order]
            sizes = np.bincount(owners, minlength=self._part_of_group[-1] + 1) * self._record.itemsize
            try:
                with self._lock:
                    start = file.tell()
                    file.write(records.data)
                    file.flush()
            except OSError as error:
                raise OrdinalError(
                    f"Random effects from files need {self._record.itemsize} bytes a row in {tempfile.gettempdir()}, "
                    f"to bring each group's rows together: {error}. Set TMPDIR to a folder with more room."
                ) from error
            return [start + np.append(0, np.cumsum(sizes))]

        try:
            return _Dealt(file, np.array(self._scattered(write, add)))
        except BaseException:
            close()
            raise

    def _part(self, dealt: _Dealt, number: int) -> Problem:
        starts, ends = dealt.starts[:, number], dealt.starts[:, number + 1]
        pieces = []
        with self._lock:
            for start, end in zip(starts[starts < ends], ends[starts < ends], strict=True):
                dealt.file.seek(start)
                pieces.append(dealt.file.read(end - start))
        records = np.frombuffer(b"".join(pieces), self._record)
        arrays = (records[name].copy() for name in self._record.names or ())
        return self._blank.with_arrays(lambda _: next(arrays), len(records))
