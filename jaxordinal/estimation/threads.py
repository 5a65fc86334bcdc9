"""Keeping every core busy with chunks, and idle BLAS threads out of their way."""

import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import jax
import scipy.linalg  # noqa: F401  SciPy has a BLAS of its own, which must be loaded to be found
from threadpoolctl import ThreadpoolController

T = TypeVar("T")
_MOST_WORKERS = 8


def across_cores(work: Callable[[range], T], count: int, *, device_work: bool = False) -> list[T]:
    """Deal `count` jobs to threads in a fixed way, so that sums do not depend on timing.

    XLA spreads a small program over cores poorly, while separate calls run side by side.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    workers = 1 if device_work and jax.default_backend() != "cpu" else min(cores, count, _MOST_WORKERS)
    if workers <= 1:
        return [work(range(count))]
    device = jax.default_device.value

    def run(worker: int) -> T:
        with jax.enable_x64(True), jax.default_device(device):  # both settings are per thread
            return work(range(worker, count, workers))

    with ThreadPoolExecutor(workers) as pool:
        return list(pool.map(run, range(workers)))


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
