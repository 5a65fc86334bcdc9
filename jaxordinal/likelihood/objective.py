"""The sum over chunks, driven from Python: across cores, the devices of a mesh, hosts, or the parts of a stream."""

from collections.abc import Callable, Iterable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import add, itemgetter
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxordinal.likelihood.sums import Chunk, add_chunk, quadratic
from jaxordinal.model.model import Model
from jaxordinal.model.scaling import Scaling
from jaxordinal.optim.information import Evaluation
from jaxordinal.runtime.compilation import compiled
from jaxordinal.runtime.devices import SPLIT, WHOLE, Devices
from jaxordinal.runtime.threads import across_cores
from jaxordinal.sources.grouping import pack_groups
from jaxordinal.sources.packing import SMALL_CHUNK, pack
from jaxordinal.sources.problem import Problem
from jaxordinal.sources.stream import Stream

T = TypeVar("T")
_add_small_chunk, _add_chunk = (compiled(add_chunk, static_argnums=0, quick=quick) for quick in (True, False))
_added = partial(jax.tree.map, add)


class Resident:
    """Chunks that move to the devices once. All have one shape, so the number of rows compiles nothing.

    On a mesh a round holds one chunk for each of this host's devices, and otherwise just one.

    Attributes:
        members: each chunk's rows.
        labels: for each chunk and factor, the groups that its slots stand for.
    """

    def __init__(
        self, model: Model, problem: Problem, scaling: Scaling, devices: Devices, size: int, *, threaded: bool = True
    ) -> None:
        self._problem, self._devices, self._threaded, self.size = problem, devices, threaded, size
        self.labels: Sequence[Sequence[np.ndarray]] = ()
        if model.random:
            self._packed, self.members, self.labels = pack_groups(model, problem, scaling, size)
        else:
            self._packed, self.members = pack(model, problem, scaling, size, threaded=threaded)
        own, count = devices.mine(self._packed), devices.count
        if devices.local is None:
            self._rounds = self._packed = devices.put(self._packed)
        else:
            self._rounds = [devices.put(_round(own[at : at + count], count)) for at in range(0, len(own), count)]

    def sums(self, model: Model, nothing: Any, params: Any) -> list[Any]:
        """Parts that add up to the rows' objective, each shaped like `nothing`."""
        devices = self._devices

        def sum_share(numbers: Iterable[int]) -> Any:
            total, advance = nothing, partial(_add_small_chunk if self.size <= SMALL_CHUNK else _add_chunk, model)
            if devices.local is not None:
                total = devices.put(_round([nothing], devices.count))
                advance = partial(_add_round, model, devices.local)
            for number in numbers:
                earlier, (total, modes) = total, advance(total, at, self._rounds[number])
                self._rounds[number] = self._rounds[number]._replace(modes=modes)
                jax.block_until_ready(earlier[0])  # a long queue would outlast Ctrl-C
            return total

        def sum_host() -> list[Any]:
            if devices.local is not None:
                total = sum_share(range(len(self._rounds)))
                if self._threaded and devices.n_hosts == 1:
                    return [_over_devices(total)]
                # A stream's threads must not race to start a sum across devices, and hosts trade NumPy.
                return [jax.tree.map(lambda own: np.asarray(own).sum(0), total)]
            if self._threaded:
                return across_cores(sum_share, len(self._rounds), device_work=True)
            return [sum_share(range(len(self._rounds)))]

        at = params if devices.local is None else devices.put(params, WHOLE)
        return [part for parts in devices.share(sum_host) for part in parts]

    def thinned(self, step: int) -> "Resident":
        """Every `step`-th round, which the same compiled program serves."""
        some = copy(self)
        some._rounds = self._rounds[::step]
        return some

    def chunks(self) -> list[Chunk]:
        """Those of every host, with their latest modes."""
        devices = self._devices
        if devices.local is None or not self.labels:
            return self._packed
        hosts = devices.share(lambda: jax.device_get([own.modes for own in self._rounds]))
        chunks = []
        for number, chunk in enumerate(self._packed):
            place, host = divmod(number, devices.n_hosts)
            modes = jax.tree.map(itemgetter(place % devices.count), hosts[host][place // devices.count])
            chunks.append(chunk._replace(modes=modes))
        return chunks

    def stacked(self) -> Chunk:
        return jax.tree.map(lambda *parts: jnp.stack(parts), *self.chunks())

    def reduce(self, measure: Callable[[Problem, "Resident"], T], combine: Callable[[T, T], T], model: Model) -> T:
        return measure(self._problem, self)


@dataclass(frozen=True)
class Streamed:
    """Chunks that are packed afresh from each part of a stream, and then let go."""

    stream: Stream
    scaling: Scaling
    devices: Devices
    size: int

    def sums(self, model: Model, nothing: Any, params: Any) -> list[Any]:
        params = np.asarray(params)
        return [self.reduce(lambda _, own: jax.device_get(own.sums(model, nothing, params)[0]), _added, model)]

    def reduce(self, measure: Callable[[Problem, Resident], T], combine: Callable[[T, T], T], model: Model) -> T:
        own = Devices(self.devices.local)  # the stream itself joins the hosts, and has a thread on each core
        pack_part = partial(Resident, model, scaling=self.scaling, devices=own, size=self.size, threaded=False)
        return self.stream.reduce(lambda part: measure(part, pack_part(part)), combine)


class Objective:
    """The penalised negative log-likelihood. Its evaluations stay on the device."""

    def __init__(self, model: Model, chunks: Resident | Streamed, penalty: np.ndarray) -> None:
        self.model, self.chunks, self.penalty = model, chunks, penalty
        nothing = jax.tree.map(np.zeros_like, quadratic(penalty, np.zeros(model.size)))
        self._nothing, self._penalty = Devices().put((nothing, penalty))

    @property
    def resident(self) -> Resident:
        assert isinstance(self.chunks, Resident)
        return self.chunks

    def __call__(self, params: Any) -> Evaluation:
        return _with_penalty(self._penalty, params, self.chunks.sums(self.model, self._nothing, params))

    def detached(self) -> "Objective":
        """A copy for trials, which leave this one's modes where they are."""
        return Objective(self.model, self.resident.thinned(1), self.penalty)

    def on_host(self, params: np.ndarray) -> Evaluation:
        return jax.device_get(self(params))

    def with_information(self, information: Any, params: Any, nodes: int | None = None) -> Evaluation:
        """The value and gradient, beside a Hessian from elsewhere. The compiler then drops its own."""
        sums = self.chunks.sums(replace(self.model, nodes=nodes or self.model.nodes), self._nothing[:2], params)
        value, gradient = _with_penalty(self._penalty, params, sums)
        return Evaluation(value, gradient, information)


def _round(trees: Sequence[Any], count: int) -> Any:
    """One tree for each device, stacked. Any that are lacking are zeros: chunks with no weight."""
    return jax.tree.map(lambda *own: np.stack([*own, *[np.zeros_like(own[0])] * (count - len(own))]), *trees)


@partial(compiled, quick=False, static_argnums=(0, 1))
def _add_round(model: Model, mesh: Mesh, totals: Any, params: Array, chunks: Chunk) -> Any:
    def on_device(totals: Any, params: Array, chunks: Chunk) -> Any:
        total, chunk = jax.tree.map(itemgetter(0), (totals, chunks))
        return jax.tree.map(itemgetter(None), add_chunk(model, total, params, chunk))

    specs = SPLIT, WHOLE, SPLIT
    return jax.shard_map(on_device, mesh=mesh, in_specs=specs, out_specs=SPLIT, check_vma=False)(totals, params, chunks)


@compiled
def _over_devices(totals: Any) -> Any:
    return jax.tree.map(lambda total: total.sum(0), totals)


@compiled
def _with_penalty(matrix: Array, params: Array, sums: list[Any]) -> Any:
    penalty = quadratic(matrix, params)
    return reduce(_added, sums, penalty if isinstance(sums[0], Evaluation) else penalty[:2])
