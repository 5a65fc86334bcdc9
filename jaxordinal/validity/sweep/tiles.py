"""A grid as the product of two halves, each walked in tiles of a fixed size.

Positions are decoded on the host in 64 bits, so the size of a grid never meets a device integer.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from jaxordinal.runtime.devices import Devices


@dataclass(frozen=True)
class Half:
    """The combinations of some consecutive axes, in row-major order."""

    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def tiles(self, length: int, devices: Devices | None = None) -> Iterator[tuple[np.ndarray, int]]:
        """Each tile's indices (axes, length), and how many are real. The rest repeat the last.

        With `devices`, only this host's tiles.
        """
        for start in (devices or Devices()).mine(range(0, self.size, length)):
            positions = np.minimum(np.arange(start, start + length), self.size - 1)
            indices = np.unravel_index(positions, self.shape) if self.shape else np.zeros((0, length), int)
            yield np.asarray(indices), min(length, self.size - start)

    def tile_length(self, most: int, devices: Devices | None = None) -> int:
        """A power of two for each of a host's devices, so that few programs are compiled."""
        count, hosts = (devices.count, devices.n_hosts) if devices else (1, 1)
        return count * min(most, 2 ** ((self.size - 1) // (count * hosts)).bit_length())


def halves(shape: Sequence[int]) -> tuple[Half, Half]:
    """The leading and the trailing axes, split as evenly as they can be."""
    splits = [(Half(tuple(shape[:at])), Half(tuple(shape[at:]))) for at in range(len(shape))]
    return max(splits, key=lambda pair: min(pair[0].size, pair[1].size))
