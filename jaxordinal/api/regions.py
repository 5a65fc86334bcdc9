"""`valid_on`, compiled into what a constrained fit needs."""

from collections.abc import Mapping
from typing import Any

from jaxordinal.errors import DataError, listing
from jaxordinal.fitting.constraints import Region, observed_region
from jaxordinal.frames.blueprint import Blueprint
from jaxordinal.frames.domains.extents import read_extents, read_patterns
from jaxordinal.frames.domains.gaps import GapDomain
from jaxordinal.kernels.families import Family

_LONGEST_STRETCH = 1e7


class Withheld:
    """Stands for a table that was given as `valid_on`, in a fit that was saved without it."""


def compile_domain(domain: Any, blueprint: Blueprint, family: Family) -> tuple[Region | None, Any]:
    """The region and its rays. It is read even where nothing can cross, so that a mistake in it shows."""
    if domain is None:
        return None, None
    if isinstance(domain, Withheld):
        raise DataError(
            "valid_on was a table, whose rows a saved fit does not hold. Pass both tables again, as in "
            "jo.load(path).update(data=..., valid_on=...)."
        )
    if not family.can_cross:
        raise DataError(f"The {family.name} family gives valid probabilities everywhere. Leave valid_on out.")
    if not isinstance(domain, Mapping):
        return observed_region(read_patterns(blueprint, domain)), None
    extents = read_extents(blueprint, domain)
    if not blueprint.varying.names:
        return None, None
    region = GapDomain(blueprint, extents)
    if too_far := [name for name, stretch in region.stretch.items() if stretch > _LONGEST_STRETCH]:
        raise DataError(
            f"valid_on reaches so far beyond the observed {listing(too_far)} that rounding would decide whether "
            "the curves cross. Narrow the bounds, or make them infinite."
        )
    return region, region.gap.rays()
