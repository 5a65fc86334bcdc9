"""Keeping every core busy with batches, and idle BLAS threads out of their way."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache
from itertools import takewhile
from typing import Any

import jax
import scipy.linalg  # noqa: F401  SciPy has a BLAS of its own, which must be loaded to be found
from threadpoolctl import ThreadpoolController

from jaxordinal.runtime.devices import core_count

_MOST_WORKERS = 8


def across_cores[T](work: Callable[[Iterable[int]], T], count: int, *, threads: bool = True) -> list[T]:
    """Give each thread a fixed run of `count` jobs, so that sums do not depend on timing.

    XLA spreads a small program over cores poorly, while separate calls run side by side. After an
    error or Ctrl-C, no thread starts another job.
    """
    workers = min(core_count(), count, _MOST_WORKERS) if threads and count > 1 else 1
    if workers <= 1:
        return [work(range(count))]
    device, stop = jax.default_device.value, threading.Event()

    def run(worker: int) -> T:
        jobs = range(worker * count // workers, (worker + 1) * count // workers)
        with jax.enable_x64(True), jax.default_device(device):  # Both settings are per thread.
            return work(takewhile(lambda _: not stop.is_set(), jobs))

    with ThreadPoolExecutor(workers) as pool:
        try:
            futures = [pool.submit(run, worker) for worker in range(workers)]
            # In short waits: on Windows, or once polars is imported, Ctrl-C does not end a long one.
            while not all(future.done() for future in futures):
                for future in wait(futures, 0.05, FIRST_EXCEPTION).done:
                    future.result()
        finally:
            stop.set()
    return [future.result() for future in futures]


class _SerialBlas:
    """BLAS threads spin for a while after each small call, and so halve the speed of the next pass.

    The limit is process-wide, so it is counted: the last fit to leave lifts it.
    """

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        self._limit: Any = None

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._limit = _controller().limit(limits=1, user_api="blas")
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._limit.restore_original_limits()


_controller = cache(ThreadpoolController)
serial_blas = _SerialBlas()
