"""The compiled programs that Python drives, and a bound on how many of them a process keeps."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import jax
import numpy as np

from jaxordinal.errors import OrdinalError
from jaxordinal.runtime.control import is_traced

# Each program holds megabytes and dozens of memory maps, of which a process may have only some 65,000.
_MOST_TRACES = 160
# Such programs compile a tenth sooner, and run a few percent slower.
_QUICK = {"xla_backend_optimization_level": 1}


class _Programs:
    def __init__(self) -> None:
        self._lock, self._traces = threading.Lock(), 0
        self._all: list[Any] = []

    def compiled(self, function: Callable[..., Any], *, quick: bool = True, **options: Any) -> Any:
        """`jax.jit`. A `quick` program compiles sooner, runs a little slower, and cannot be called inside another."""

        @wraps(function)
        def counted(*arguments: Any, **words: Any) -> Any:
            self._traces += 1
            return function(*arguments, **words)

        self._all.append(jax.jit(counted, compiler_options=_QUICK if quick else None, **options))
        return self._all[-1]

    def trim(self) -> None:
        """Start afresh once there are too many. What is still in use is compiled again."""
        with self._lock:
            if self._traces > _MOST_TRACES:
                self._traces = 0
                for program in self._all:
                    program.clear_cache()


_programs = _Programs()
compiled, trim = _programs.compiled, _programs.trim


def small_program(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """A JAX function for the engine: part of the program that is being traced, or else compiled, with NumPy results."""
    program = compiled(function, **options)

    def call(*arguments: Any) -> Any:
        if any(map(is_traced, jax.tree.leaves(arguments))):
            return function(*arguments)
        return jax.tree.map(np.asarray, program(*arguments))

    return call


@contextmanager
def explaining_exhaustion(remedy: str) -> Iterator[None]:
    """Turn XLA's report that a device has run out of memory into an error that says what to do."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if not any(sign in str(error) for sign in ("RESOURCE_EXHAUSTED", "Out of memory")):
            raise
        cause = str(error).partition("\n")[0]
        raise OrdinalError(f"The device ran out of memory. {remedy} ({cause})") from error


@contextmanager
def in_float64() -> Iterator[None]:
    """The setting of work that Python drives. It places its own arrays, so it leaves the caller's mesh."""
    trim()
    remedy = "Free other arrays on it, stream the rows from Parquet, or spread them over more devices with mesh=."
    with jax.enable_x64(True), jax.set_mesh(None), explaining_exhaustion(remedy):
        yield
