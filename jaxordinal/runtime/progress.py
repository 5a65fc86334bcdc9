"""The progress bar of long fits and sweeps."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_QUIET_SECONDS = 5


class Bar:
    """A tqdm bar that is made only once the work has lasted a while, so that short work never pays for one."""

    def __init__(self, shown: bool, **options: Any) -> None:
        self._due = time.monotonic() + _QUIET_SECONDS if shown else float("inf")
        self._options, self._done, self._lock = options, 0, threading.Lock()
        self._drawn: Any = None

    def update(self, count: int) -> None:
        with self._lock:
            self._done += count
            if self._drawn is not None:
                self._drawn.update(count)
            elif time.monotonic() >= self._due:
                from tqdm import tqdm

                self._drawn = tqdm(initial=self._done, leave=False, **self._options)

    def close(self) -> None:
        if self._drawn is not None:
            self._drawn.close()


@contextmanager
def progress_bar(title: str, unit: str, shown: bool, total: int | None = None) -> Iterator[Bar]:
    """It leaves no trace."""
    bar = Bar(shown, desc=title, total=total, unit=f" {unit}", unit_scale=total is not None)
    try:
        yield bar
    finally:
        bar.close()
