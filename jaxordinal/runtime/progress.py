"""The progress bar of long fits and sweeps."""

from typing import Any

_QUIET_SECONDS = 5


def progress_bar(title: str, unit: str, shown: bool, total: int | None = None) -> Any:
    """A tqdm bar that appears only once the work has lasted a while, and leaves no trace."""
    from tqdm import tqdm  # not paid for by those who only import the kernels

    options = {"unit_scale": total is not None, "delay": _QUIET_SECONDS, "leave": False, "disable": not shown}
    return tqdm(desc=title, total=total, unit=f" {unit}", **options)
