"""A covariance and its degrees of freedom as plain data, and back. Every key here is part of the file format."""

from typing import Any

import numpy as np
from scipy import sparse

from jaxordinal.api.record import Schema
from jaxordinal.api.saving.checks import require, shaped
from jaxordinal.inference.band_covariance import BandCovariance
from jaxordinal.inference.covariance import Covariance
from jaxordinal.inference.freedom import ByGroups, ByLeverage, Even, Freedom

_FREEDOMS = {
    Even: ("even", ("df", "inflation", "probes", "unsupported")),
    ByLeverage: ("leverage", ("probes", "n_clusters", "unsupported", "expected", "mixtures", "overflow", "pooled")),
    ByGroups: ("groups", ("probes", "owners", "n_groups", "residual")),
}


def described_covariance(covariance: Covariance) -> dict[str, Any]:
    (kind, names), band = _FREEDOMS[type(covariance.freedom)], covariance.band
    freedom = {"kind": kind, **{name: getattr(covariance.freedom, name) for name in names}}
    return {"root": covariance.root, "band": None if band is None else _described_band(band), "freedom": freedom}


def read_covariance(saved: dict[str, Any], schema: Schema) -> Covariance:
    root = shaped(saved["root"], len(schema.flat_names), saved["root"].shape[1])
    band = None if saved["band"] is None else _band(saved["band"], len(schema.cutpoints))
    return Covariance(root, band, _freedom(saved["freedom"], schema))


def errors_from_version_1(saved: dict[str, Any]) -> dict[str, Any]:
    """Those files have the model's errors or the plain sandwich, and take all weights as frequencies."""
    sandwich, counts = saved["sandwich"], saved["response"]["counts"]

    def covariance(old: dict[str, Any], freedom: Even) -> dict[str, Any]:
        band = old["band"] and {"diagonal": old["band"][0], "off_diagonal": old["band"][1], "sandwich": None}
        return {"root": old["root"], "band": band, "freedom": {"kind": "even", **vars(freedom)}}

    kind = "sandwich" if sandwich else "model"
    stated = kind if sandwich or (counts != np.rint(counts)).any() else None
    return {
        "options": saved["options"] | {"covariance": stated, "subset": None, "absorb": ()},
        "errors": {"kind": kind, "clusters": sandwich and sandwich["clusters"], "weighted": False},
        "covariance": covariance(saved["covariance"], Even()),
        "robust_covariance": sandwich and covariance(sandwich, Even.of_sandwich(sandwich["clusters"])),
    }


def _described_band(band: BandCovariance) -> dict[str, Any]:
    scores, sandwich = band.scores, None
    if scores is not None:
        sandwich = {"values": scores.data, "columns": scores.indices, "starts": scores.indptr}
        sandwich |= {"weights": band.weights, "less": band.less}
    return {"diagonal": band.diagonal, "off_diagonal": band.off_diagonal, "sandwich": sandwich}


def _band(saved: dict[str, Any], count: int) -> BandCovariance:
    matrix, sandwich = (shaped(saved["diagonal"], count), shaped(saved["off_diagonal"], count - 1)), saved["sandwich"]
    if sandwich is None:
        return BandCovariance(*matrix)
    weights, values, less = sandwich["weights"], sandwich["values"], sandwich["less"]
    entries = shaped(values, len(values)), sandwich["columns"], sandwich["starts"]
    scores = sparse.csr_array(entries, (len(weights), count))
    scores.check_format(full_check=True)  # SciPy's products trust the indices.
    require((np.diff(scores.indptr) >= 0).all(), "the scores of the thresholds")
    return BandCovariance(*matrix, scores, shaped(weights, len(weights)), shaped(less, count, less.shape[1]))


def _freedom(saved: dict[str, Any], schema: Schema) -> Freedom:
    probes, unsupported = saved["probes"], saved.get("unsupported", np.zeros((0, 0)))
    size = 0 if probes is None else shaped(probes, len(schema.flat_names), probes.shape[1]).shape[1]
    if probes is not None and saved["kind"] != "groups":
        shaped(unsupported, size, unsupported.shape[1])
    if saved["kind"] == "even":
        df, inflation = float(saved["df"]), float(saved["inflation"])
        require(df > 0 and 1 <= inflation < np.inf, "the degrees of freedom")
        return Even(df, inflation, probes, unsupported)
    require(probes is not None, "the degrees of freedom")
    if saved["kind"] == "groups":
        count, owners = len(schema.blueprint.factors), saved["owners"]
        require(count and owners.shape == (size,) and np.isin(owners, range(count)).all(), "the degrees of freedom")
        return ByGroups(probes, owners, shaped(saved["n_groups"], count), shaped(saved["residual"], count))
    require(saved["kind"] == "leverage" and 1 < saved["n_clusters"] < np.inf, "the degrees of freedom")
    expected, overflow, pooled = (shaped(saved[name], size, size) for name in ("expected", "overflow", "pooled"))
    mixtures = shaped(saved["mixtures"], len(saved["mixtures"]), 2, size, size)
    return ByLeverage(probes, int(saved["n_clusters"]), unsupported, expected, mixtures, overflow, pooled)
