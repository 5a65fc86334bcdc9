"""Where work runs: this host's cores, the devices of a mesh, and the hosts that own them."""

import hashlib
import math
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxordinal.errors import DataError, OrdinalError
from jaxordinal.runtime.messages import from_message, to_message
from jaxordinal.runtime.tuning import Tuning, tuning_for

AXIS = "jaxordinal"
SPLIT, WHOLE = PartitionSpec(AXIS), PartitionSpec()


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def check_memory(subject: str, numbers: float, remedy: str) -> None:
    """Refuse to allocate more float64 numbers than this process could hold."""
    if 8 * numbers > (memory := memory_limit()):
        raise DataError(
            f"{subject} would take {8e-9 * numbers:,.1f} GB, and this process may use {memory / 1e9:,.1f}. {remedy}"
        )


def memory_limit() -> float:
    """In bytes."""
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf
    return min(machine, container_limit())


@cache
def container_limit(root: Path = Path("/")) -> float:
    """The lowest limit on memory among this process's control groups and their parents."""
    limits = [math.inf]
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        # Version 1 of control groups names its controllers, and version 2 does not.
        mount = root / "sys/fs/cgroup" / ("memory" if controllers else "")
        name = "memory.limit_in_bytes" if controllers else "memory.max"
        innermost = Path(group.lstrip("/"))
        for folder in (innermost, *innermost.parents):
            with suppress(OSError, ValueError):  # The file is absent, or says "max".
                limits.append(int((mount / folder / name).read_text()))
    return min(limits)


def check_mesh(mesh: Any) -> None:
    if not isinstance(mesh, Mesh) or mesh.empty:
        raise DataError(
            f"mesh must be a jax.sharding.Mesh, such as jax.make_mesh((jax.device_count(),), ('rows',)), not {mesh!r}."
        )


@dataclass(frozen=True)
class Devices:
    """The devices of a user's mesh, whatever its shape, or else the default one.

    This host's devices share each call, through `shard_map`. Hosts work apart, and meet in `share`.
    """

    mesh: Mesh | None = None

    def __post_init__(self) -> None:
        if self.mesh is None:
            return
        check_mesh(self.mesh)
        hosts = {device.process_index for device in self.mesh.devices.flat}
        if hosts != {jax.process_index()} and len(hosts) < jax.process_count():
            raise DataError("The mesh must span every process of jax.distributed, or only the one that uses it.")

    def __reduce__(self) -> Any:
        return Devices, ()  # Devices belong to a process.

    @cached_property
    def local(self) -> Mesh | None:
        """This host's devices, along one axis."""
        return None if self.mesh is None else Mesh(np.array(self.mesh.local_devices), (AXIS,))

    @property
    def platform(self) -> str:
        device = jax.default_device.value if self.mesh is None else self.mesh.devices.flat[0]
        return getattr(device, "platform", device) or jax.default_backend()

    @property
    def tuning(self) -> Tuning:
        return tuning_for(self.platform)

    @property
    def count(self) -> int:
        return 1 if self.local is None else self.local.size

    @property
    def n_hosts(self) -> int:
        return jax.process_count() if self.mesh is not None and self.mesh.is_multi_process else 1

    @property
    def host(self) -> int:
        return jax.process_index() if self.n_hosts > 1 else 0

    def mine[T](self, jobs: Sequence[T]) -> Sequence[T]:
        """This host's part of jobs that every host knows."""
        return jobs[self.host :: self.n_hosts]

    def put(self, tree: Any, spec: PartitionSpec = SPLIT) -> Any:
        """Arrays on this host's devices. A CPU reads NumPy's memory where it lies."""
        if self.local is not None:
            return jax.device_put(tree, NamedSharding(self.local, spec))
        return tree if self.tuning.shares_memory else jax.device_put(tree)

    def share[T](self, work: Callable[[], T]) -> list[T]:
        """Every host's result of `work`. If one fails, all raise, so that none waits for ever."""
        if self.n_hosts == 1:
            return [work()]
        failure = None
        try:
            message = to_message((work(), None))
        except Exception as error:
            failure, kind = error, type(error) if isinstance(error, OrdinalError) else OrdinalError
            message = to_message((None, (kind.__name__, str(error))))
        outcomes = list(map(from_message, _gather(message)))
        if failure:
            raise failure
        for host, (_, report) in enumerate(outcomes):
            if report:
                kinds = {kind.__name__: kind for kind in OrdinalError.__subclasses__()}
                raise kinds.get(report[0], OrdinalError)(f"On host {host}: {report[1]}")
        return [result for result, _ in outcomes]

    def agree(self, subject: str, value: Callable[[], object], remedy: str) -> None:
        """Refuse to go on if the hosts were given different work."""
        if self.n_hosts > 1 and len(set(self.share(value))) > 1:
            raise DataError(f"The hosts were given different {subject}. {remedy}")


def digest(arrays: Iterable[Any]) -> bytes:
    """A fingerprint of some arrays, by which hosts check that they were given the same ones."""
    total = hashlib.sha256()
    for array in arrays:
        total.update(np.ascontiguousarray(array, float).data)
    return total.digest()


def _gather(message: bytes) -> list[bytes]:
    with jax.set_mesh(None):
        lengths = multihost_utils.process_allgather(np.int32(len(message)))
        padded = message.ljust(2 ** int(lengths.max()).bit_length())  # So that few shapes are compiled.
        messages = multihost_utils.process_allgather(np.frombuffer(padded, np.uint8))
    return [padded_message[:length].tobytes() for padded_message, length in zip(messages, lengths, strict=True)]
