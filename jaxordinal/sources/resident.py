"""Sources that Python drives: across cores, the devices of a mesh, hosts, or the parts of a stream."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxordinal.model.batch import Batch, Modes
from jaxordinal.model.model import Model
from jaxordinal.model.scaling import Scaling
from jaxordinal.optim.information import LARGEST_SMALL_SIZE
from jaxordinal.runtime.compilation import compiled
from jaxordinal.runtime.devices import SPLIT, WHOLE, Devices
from jaxordinal.runtime.threads import across_cores
from jaxordinal.sources.grouping import Packed, pack_groups
from jaxordinal.sources.packing import pack_rows, spans
from jaxordinal.sources.problem import Problem
from jaxordinal.sources.sizes import SMALL_BATCH, batch_shape, most_rows
from jaxordinal.sources.source import Pass
from jaxordinal.sources.stacked import Stacked
from jaxordinal.sources.stream import Stream

_SMALL_TOTAL = 2 * LARGEST_SMALL_SIZE**2  # Numbers. The evaluation of a small model has fewer, padding and all.


class GroupModes(NamedTuple):
    """One factor's part of `Modes`, for the groups with these numbers."""

    groups: np.ndarray
    values: np.ndarray
    covariances: np.ndarray

    @classmethod
    def joined(cls, parts: Sequence[Any]) -> "GroupModes":
        """In the groups' order."""
        groups, values, covariances = (np.concatenate(arrays, -1) for arrays in zip(*parts, strict=True))
        order = np.argsort(groups, kind="stable")
        return cls(groups[order], values[..., order], covariances[..., order])


@dataclass(frozen=True, eq=False)
class Resident:
    """A `Source` whose batches move to the devices once.

    Besides folding, it lays out and reads back states, for the sandwich and the modes.

    A *round* is what one call works on: a batch, or on a mesh one batch for each of this host's
    devices. States are a list with an entry for each round.

    Attributes:
        packed: the rows and groups of every host's batches. The batches themselves are in `rounds`.
        of_stream: whether it is one part of a stream, which has a thread on each core already.
    """

    rounds: Sequence[Batch]
    packed: Packed
    devices: Devices
    batch_rows: int
    n_location: int
    of_stream: bool
    zero_modes: Any = None
    allows_idle_cuts = True

    @classmethod
    def of(
        cls, model: Model, part: Problem, scaling: Scaling, devices: Devices, n_rows: int, *, of_stream: bool = False
    ) -> "Resident":
        """Some part of a table of `n_rows`, in batches that suit this model."""
        shape = batch_shape(model, part, n_rows, devices)
        if model.random:
            packed = pack_groups(part, scaling, shape, iterative=model.iterative)
        else:
            members = spans(part.n_rows, shape.rows)
            packed = Packed(pack_rows(part, scaling, members, shape, threads=not of_stream), members)
        rounds, n_location = _in_rounds(packed.batches, devices), len(part.design.varying) + shape.shared
        zeros = packed.zero_modes and _in_rounds([packed.zero_modes] * len(packed.members), devices)
        return cls(rounds, packed._replace(batches=[]), devices, shape.rows, n_location, of_stream, zeros)

    @property
    def n_batches(self) -> int:
        return len(self.packed.members)

    def fold(self, work: Pass, model: Any, empty: Any, constants: Any, states: Any = None) -> tuple[Any, Any]:
        devices, states = self.devices, list(states or [None] * len(self.rounds))
        if devices.local is not None:
            advance, constants = partial(_step_on_mesh, devices.local), devices.put(constants, WHOLE)
        elif work.in_place:
            advance = _small_step_in_place if self.batch_rows <= SMALL_BATCH else _large_step_in_place
        else:
            advance = _small_step if self.batch_rows <= SMALL_BATCH else _large_step

        def fold_share(numbers: Iterable[int]) -> Any:
            total = jax.tree.map(np.copy, empty) if work.in_place else empty
            if devices.local is not None:
                total = devices.put(jax.tree.map(lambda part: np.stack([part] * devices.count), empty))
            for number in numbers:
                earlier = total
                total, states[number] = advance(work, model, total, constants, self.rounds[number], states[number])
                if len(self.rounds) > 1:  # A long queue would outlast Ctrl-C.
                    jax.block_until_ready(total if work.in_place else earlier)
            return total

        # The parts of a stream must not race to start a sum across devices, and hosts trade NumPy arrays.
        numbers = sum(leaf.size for leaf in jax.tree.leaves(empty))
        on_host = self.of_stream or devices.n_hosts > 1 or numbers <= _SMALL_TOTAL

        def fold_host() -> Any:
            threads = len(self.rounds) > 1 and devices.local is None and not self.of_stream and devices.tuning.threads
            totals = across_cores(fold_share, len(self.rounds), threads=threads)
            if on_host:
                return _merged(work, devices.local, jax.tree.map(np.asarray, totals))
            if len(totals) == 1 and devices.local is None:
                return totals[0]
            return _merged_on_device(work, devices.local, totals)

        return reduce(work.merge, devices.share(fold_host)), states

    def thinned(self, step: int) -> "Resident":
        """Every `step`-th round, which the same compiled program serves. It is only for folding."""
        return replace(self, rounds=self.rounds[::step], zero_modes=self.zero_modes and self.zero_modes[::step])

    def as_states(self, values: np.ndarray) -> list[Any]:
        """One value for each row, laid out as the batches are. Padding gets 0."""
        length = self.rounds[0].y.shape[-1] if self.rounds else self.batch_rows
        parts = (values[rows] for rows in self.packed.members)
        return _in_rounds([np.pad(part, (0, max(length - len(part), 0))) for part in parts], self.devices)

    def by_batch(self, states: Sequence[Any]) -> list[Any]:
        """The state of every host's every batch, on this host."""
        devices = self.devices
        if devices.local is None:
            return jax.device_get(list(states))
        hosts, found = devices.share(lambda: jax.device_get(list(states))), []
        for number in range(self.n_batches):
            place, host = divmod(number, devices.n_hosts)
            found.append(jax.tree.map(itemgetter(place % devices.count), hosts[host][place // devices.count]))
        return found

    def modes_by_group(self, states: Sequence[Modes]) -> list[GroupModes]:
        """For each factor, whatever batches its groups lie in."""
        found = []
        batches = list(zip(self.packed.labels, self.by_batch(states), strict=True))
        for factor in range(len(batches[0][0])):
            parts = [
                (labels[factor], *(array[factor][..., : len(labels[factor])] for array in modes[:2]))
                for labels, modes in batches
            ]
            found.append(GroupModes.joined(parts))
        return found

    def states_of(self, modes: Sequence[GroupModes] | None) -> Any:
        """The reverse, from the modes of all groups in order. Only their values start a search."""
        if modes is None or (zeros := self.packed.zero_modes) is None:
            return self.zero_modes

        def of_batch(labels: Sequence[np.ndarray]) -> Modes:
            values = tuple(map(np.zeros_like, zeros.values))
            for target, factor, groups in zip(values, modes, labels, strict=True):
                target[:, : len(groups)] = factor.values[:, groups]
            return zeros._replace(values=values)

        return _in_rounds([of_batch(labels) for labels in self.packed.labels], self.devices)

    def stacked(self) -> Stacked:
        """A copy on one device, for a loop that is compiled whole."""
        batches = self.rounds if self.devices.local is None else self.by_batch(self.rounds)
        zeros = [self.packed.zero_modes] * len(batches)
        return Stacked(*(jax.tree.map(lambda *parts: jnp.stack(parts), *trees) for trees in (batches, zeros)))


@dataclass(frozen=True, eq=False)
class Streamed:
    """A `Source` whose batches are packed afresh from each part of a stream, and then let go.

    So its states do not go by batch. They are a mixed model's `GroupModes`, one for each factor.
    """

    model: Model
    stream: Stream
    scaling: Scaling
    devices: Devices
    n_batches = 0
    zero_modes = None
    allows_idle_cuts = True

    @property
    def batch_rows(self) -> int:
        return most_rows(self.model, self.devices.tuning, self.stream.n_rows // self.devices.count)

    @property
    def n_location(self) -> int:
        outline = self.stream.outline
        return len(outline.design.varying) + batch_shape(self.model, outline, self.stream.n_rows, self.devices).shared

    def fold(self, work: Pass, model: Any, empty: Any, constants: Any, states: Any = None) -> tuple[Any, Any]:
        constants = jax.device_get(constants)

        def of_part(part: Problem) -> tuple[Any, list[Any]]:
            resident = self.of_part(part)
            total, found = resident.fold(work, model, empty, constants, resident.states_of(states))
            return total, [resident.modes_by_group(found)] if self.model.random else []

        total, parts = self.stream.reduce(of_part, lambda a, b: (work.merge(a[0], b[0]), a[1] + b[1]))
        return total, [GroupModes.joined(factor) for factor in zip(*parts, strict=True)] or None

    def modes_by_group(self, states: list[GroupModes]) -> list[GroupModes]:
        return states

    def of_part(self, part: Problem) -> Resident:
        local = Devices(self.devices.local)  # The stream itself joins the hosts.
        return Resident.of(self.model, part, self.scaling, local, self.stream.n_rows, of_stream=True)


def _in_rounds(trees: Sequence[Any], devices: Devices) -> list[Any]:
    """This host's share of one tree for each batch, on its devices. A round is filled up with zeros: absent rows."""
    if devices.local is None:
        return devices.put(list(trees))

    def stack(*parts: np.ndarray) -> np.ndarray:
        return np.stack([*parts, *[np.zeros_like(parts[0])] * (devices.count - len(parts))])

    mine = devices.mine(trees)
    return [devices.put(jax.tree.map(stack, *mine[run])) for run in spans(len(mine), devices.count)]


def _step(work: Pass, model: Any, total: Any, constants: Any, batch: Batch, state: Any) -> Any:
    return work.step(model, total, constants, batch, state)


_small_step = compiled(_step, static_argnums=(0, 1))
_large_step = compiled(_step, static_argnums=(0, 1), quick=False)
_small_step_in_place = compiled(_step, static_argnums=(0, 1), donate_argnums=2)
_large_step_in_place = compiled(_step, static_argnums=(0, 1), donate_argnums=2, quick=False)


@partial(compiled, quick=False, static_argnums=(0, 1, 2))
def _step_on_mesh(mesh: Mesh, work: Pass, model: Any, totals: Any, constants: Any, batches: Batch, states: Any) -> Any:
    def on_device(constants: Any, shares: Any) -> Any:
        total, batch, state = jax.tree.map(itemgetter(0), shares)
        return jax.tree.map(itemgetter(None), work.step(model, total, constants, batch, state))

    sharded = jax.shard_map(on_device, mesh=mesh, in_specs=(WHOLE, SPLIT), out_specs=SPLIT, check_vma=False)
    return sharded(constants, (totals, batches, states))


def _merged(work: Pass, mesh: Mesh | None, totals: list[Any]) -> Any:
    """Of each thread's total, or on a mesh of the one that has a part for each device."""
    if mesh is not None:
        totals = [jax.tree.map(itemgetter(device), totals[0]) for device in range(mesh.size)]
    return reduce(work.merge, totals)


_merged_on_device = compiled(_merged, static_argnums=(0, 1))
