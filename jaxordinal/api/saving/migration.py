"""Fits of earlier format versions."""

import re
from typing import Any

import numpy as np

from jaxordinal.api.saving.covariances import errors_from_version_1
from jaxordinal.api.saving.transform_states import states_from_version_1
from jaxordinal.errors import DataError
from jaxordinal.frames.formula.syntax import parse, parse_terms

# What version 1 made of some slips of the pen: an empty name, a random term closed by ], and a product with 0.
_SLIPS = {r"\+\s*``(?=\s*\+)|``": "", r"(\|[^()\[\]]*)\]": r"\1)", r"(?:\+|(~))\s*0(?=\s*[:*/])": r"\1- 1"}


def migrated(saved: dict[str, Any], version: int) -> dict[str, Any]:
    """A fit of an earlier format version, in the present one."""
    if version == 1:
        # These files do not say where the scale terms had their means, nor whether a number took only two values.
        variables = {name: {"two_valued": None, **variable} for name, variable in saved["variables"].items()}
        added = {"aliased": None, "scale_means": np.zeros_like(saved["estimates"]["scale"]), "variables": variables}
        added |= {"survey": None, "censoring": None, "rows": saved["rows"] | {"outside": 0, "infinite": 0}}
        added |= {"probes": 0, "loglik_error": 0.0, "absorbed": None, "absorbed_effects": None}
        added |= {"float32_widening": None}
        slopes, differences = saved["penalty"]
        added |= {"penalty": {"kind": "ridge", "slopes": slopes, "differences": differences}, "profiled": []}
        saved = saved | added | errors_from_version_1(saved)
        saved["options"] = saved["options"] | {"formula": _without_slips(saved["options"]["formula"])}
        saved["transforms"] = states_from_version_1(
            saved["transforms"], variables, saved["constants"], saved["functions"]
        )
    return saved


def _without_slips(formula: str) -> str:
    """Only a formula that is now refused is changed. Its saved columns then show that it still means the same."""
    try:
        parse_terms(parse(formula).fixed)
    except DataError:
        for slip, meaning in _SLIPS.items():
            formula = re.sub(slip, meaning, formula)
    return formula
