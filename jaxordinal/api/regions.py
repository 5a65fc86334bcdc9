"""`valid_on`, compiled into what a constrained fit needs."""

__lazy_modules__ = ["jaxordinal.frames.domains.gaps"]  # It is slow to import, and only `valid_on` needs it.

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from jaxordinal.errors import DataError
from jaxordinal.fitting.constraints import ValidOn, observed_region
from jaxordinal.frames.blueprint import Blueprint
from jaxordinal.frames.domains.extents import Extents, read_extents, read_patterns
from jaxordinal.frames.domains.gaps import GapDomain
from jaxordinal.kernels.families import Family

_LONGEST_STRETCH = 1e10  # Beyond it, a slope's rounding error would decide the gap at the domain's end.


class Withheld:
    """Stands for a table that was given as `valid_on`, in a fit that was saved without it."""


def compile_domain(domain: Any, blueprint: Blueprint, family: Family) -> ValidOn | None:
    """It is read even where nothing can cross, so that a mistake in it shows."""
    if domain is None:
        return None
    if isinstance(domain, Withheld):
        raise DataError(
            "valid_on was a table, whose rows a saved fit does not hold. Pass both tables again, as in "
            "jo.load(path).update(data=..., valid_on=...)."
        )
    if not family.can_cross:
        raise DataError(f"The {family.name} family gives valid probabilities everywhere. Leave valid_on out.")
    if not isinstance(domain, Mapping):
        patterns = read_patterns(blueprint, domain)
        return ValidOn(observed_region(patterns), np.zeros((0, len(patterns))))
    extents = read_extents(blueprint, domain)
    if not blueprint.varying.names:
        return None
    region = GapDomain(blueprint, extents)
    if endless := _endless_extents(region):
        with suppress(DataError):  # A spline that ends with its domain is not stretched at all.
            region = GapDomain(blueprint, extents | endless)
    return ValidOn(region, region.gap.rays(), region.doubt if region.bracketed else None)


def _endless_extents(region: GapDomain) -> Extents:
    """The intervals with a finite end so far out that a fit takes it as infinite."""
    too_far = {name: ends > _LONGEST_STRETCH for name, ends in region.stretch.items()}
    return {n: tuple(np.where(ends, [-np.inf, np.inf], region.extents[n])) for n, ends in too_far.items() if ends.any()}
