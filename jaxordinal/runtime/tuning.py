"""Every size that is tuned to the kind of device. None of them changes an answer, beyond rounding."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Tuning:
    """How work is cut up for one kind of device.

    Attributes:
        batch_rows: the most rows that one call of a fit's compiled program gets.
        wide_batch_rows: the same for a design of 65 to 639 columns.
        fine_rule_batch_rows: the same under a quadrature rule of hundreds of nodes.
        scattering_batch_rows: the same where each call adds into a table of absorbed effects or coded columns.
        budget: bytes that one call may take for its temporaries.
        splits_evenly: whether batches are sized to fit the table, which costs a compilation for
            each size. Otherwise all have `batch_rows`, and the last is padded.
        threads: whether each core makes calls of its own, as XLA spreads one small call over cores poorly.
        shares_memory: whether the device reads NumPy's arrays where they lie.
        mapped_rows: the rows that advance together when small fits are mapped. None is all of them.
        bootstrap_rows: the rows, over all replicates, that one call refits.
        prediction_rows, prediction_numbers: the most rows, and results, of one call that predicts.
        sweep_points: the most points that one call of a sweep evaluates.
        counting_tile: the rows and columns of a grid that one call counts by bit sets.
        counting_points: the size of a block of a grid that is counted without another cut.
        proof_cells, proof_numbers: the most cells that one call bounds, and entries in their largest array.
    """

    batch_rows: int
    wide_batch_rows: int
    fine_rule_batch_rows: int
    scattering_batch_rows: int
    budget: int
    splits_evenly: bool
    threads: bool
    shares_memory: bool
    mapped_rows: int | None
    bootstrap_rows: int
    prediction_rows: int
    prediction_numbers: int
    sweep_points: int
    counting_tile: tuple[int, int]
    counting_points: int
    proof_cells: int
    proof_numbers: int


# A call's arrays should stay in one core's cache. These are the fastest powers of two on benchmarks/run.py.
CPU = Tuning(
    batch_rows=2**13,
    wide_batch_rows=2**11,  # Beyond 639 columns, adding up so many Hessians costs more than the cache saves.
    fine_rule_batch_rows=2**7,  # Such rules are for small tables, where padding would be most of the work.
    scattering_batch_rows=2**15,
    budget=2**27,
    splits_evenly=False,
    threads=True,
    shares_memory=True,
    mapped_rows=2**14,
    bootstrap_rows=2**14,
    prediction_rows=2**13,
    prediction_numbers=2**19,
    sweep_points=2**16,
    counting_tile=(2**14, 2**11),
    counting_points=2**24,
    proof_cells=2**7,
    proof_numbers=2**19,
)

# A call should be large enough to hide its launch. These have not been timed; benchmarks/gpu.py does that.
ACCELERATOR = Tuning(
    batch_rows=2**20,
    wide_batch_rows=2**20,
    fine_rule_batch_rows=2**20,
    scattering_batch_rows=2**20,
    budget=2**30,
    splits_evenly=True,
    threads=False,
    shares_memory=False,
    mapped_rows=None,
    bootstrap_rows=2**21,
    prediction_rows=2**20,
    prediction_numbers=2**23,
    sweep_points=2**22,
    counting_tile=(2**20, 2**13),
    counting_points=2**34,
    proof_cells=2**12,
    proof_numbers=2**24,
)

BY_PLATFORM = {"cpu": CPU}
"""Any other platform gets `ACCELERATOR`. Tests and benchmarks put other sizes here."""


def tuning_for(platform: Any) -> Tuning:
    return BY_PLATFORM.get(platform, ACCELERATOR)


def rounded_up(count: int, least: int = 1, sizes: int = 8) -> int:
    """`count` rounded up to one of so many `sizes` in each doubling, and to a multiple of `least`.

    Arrays that are padded to such a length waste at most one part in `sizes`, and seldom need a new program.
    """
    step = max(least, 2 ** count.bit_length() // (2 * sizes))
    return max(-(-count // step), 1) * step
