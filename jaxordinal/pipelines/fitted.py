"""A fitted model and some rows as pytrees, for `Fit.to_jax` and `Fit.design`."""

import json
import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxordinal.errors import DataError
from jaxordinal.inference.averaging import log_averaged, traced_rule
from jaxordinal.inference.prediction import Slab, probabilities
from jaxordinal.kernels.arrays import as_array, as_codes, check_parameters, check_shape, widened
from jaxordinal.kernels.probabilities import log_prob, scaled_log_prob
from jaxordinal.model.batch import Batch
from jaxordinal.model.blocks import Dense
from jaxordinal.model.scaling import Parameters

_static = partial(field, metadata={"static": True})


class DesignRows(NamedTuple):
    """Some rows as a `FittedModel` reads them. Every array has a row for each.

    Attributes:
        x: (n, p), the columns that go with `slopes`.
        scale: (n, r), those that go with the model's `scale`.
        offset: (n,), with any absorbed effects. It is NaN where a row is incomplete, or the fit cannot estimate it.
        z: for each grouping factor, the columns (n, d) of its effects. Without any, the effects are 0.
        groups: for each, the rows' places (n,) among its `modes`, or -1 to integrate the effects out.
        absorbed: (n,), True, if the offset holds absorbed effects. Otherwise None.
    """

    x: Any
    scale: Any
    offset: Any
    z: tuple[Any, ...] = ()
    groups: tuple[Any, ...] = ()
    absorbed: Any = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class FittedModel:
    """A fit as a pytree whose leaves are all real numbers. Make one with `Fit.to_jax`.

    Its methods take the rows of `Fit.design`. If the columns are all that it needs, they also take `x` alone.

    Attributes:
        thresholds: between the levels that were seen.
        slopes: (p,), or a column for each threshold if any slope is cutpoint-specific.
        scale: (r,), the slopes of the scale columns.
        random_cov, modes: for each grouping factor, G (d, d) and its groups' effects (groups, d).
        columns: the names of the columns of `x`.
        unseen: the positions among `Fit.levels` of those that were declared but never seen.
        has_offset: whether the rows' offsets can be other than 0.
        for_errors: whether it is varied to find errors, which would leave out those of absorbed effects.
    """

    thresholds: Array
    slopes: Array
    scale: Array
    random_cov: tuple[Array, ...]
    modes: tuple[Array, ...]
    family: str = _static()
    link: str = _static()
    columns: tuple[str, ...] = _static(repr=False)
    unseen: tuple[int, ...] = _static()
    has_offset: bool = _static()
    for_errors: bool = _static(default=False, repr=False)

    def replace(self, **changes: Any) -> "FittedModel":
        """The model with other values for some fields."""
        arrays: Any = {name: as_array(changes[name]) for name in ("thresholds", "slopes", "scale") if name in changes}
        return replace(self, **changes | arrays)

    def probs(self, rows: DesignRows | ArrayLike) -> Array:
        """(n, K), with a column for each of `Fit.levels`. Where curves cross, one of them is negative."""
        return _probs(self, self._as_rows(rows))

    def log_prob(self, rows: DesignRows | ArrayLike, y: ArrayLike) -> Array:
        """log P(Y = y), for positions y (n,) among `Fit.levels`. It is NaN where `y` is out of range or curves cross.

        Effects that are integrated out are so for each row by itself.
        """
        return _log_prob(self, self._as_rows(rows), as_array(y, "y"))

    def _as_rows(self, rows: Any) -> DesignRows:
        if isinstance(rows, DesignRows):
            if self.for_errors and rows.absorbed is not None:
                raise DataError(
                    "An error at these rows would take each absorbed effect as known. Make them with "
                    "fit.design(data, 'zero') for a level of average effect, or put the factor in the formula."
                )
            return rows
        if hasattr(rows, "keys") or hasattr(rows, "columns") or self.has_offset or self.scale.size or self.random_cov:
            raise DataError(f"Pass the rows that fit.design(data) makes, not a {type(rows).__name__}.")
        x = as_array(rows, "x")
        return DesignRows(x, x[..., :0], jnp.zeros(x.shape[:-1], x.dtype))

    @property
    def _seen(self) -> np.ndarray:
        return ~np.isin(np.arange(len(self.thresholds) + 1 + len(self.unseen)), self.unseen)


@jax.jit
def _probs(model: FittedModel, rows: DesignRows) -> Array:
    parameters, slab, blank = _as_slab(model, rows)
    rule = traced_rule(*slab.predictors(parameters), model.family, model.link) if slab.unknown else None
    probs = probabilities(parameters, slab, rule, family=model.family, link=model.link)
    if model.unseen:
        # A level that was never seen has no probability, which is NaN only if the row's others are.
        probs = jnp.where(model._seen[None], probs[:, np.maximum(np.cumsum(model._seen) - 1, 0)], 0 * abs(probs[:, :1]))
    return jnp.where(blank[:, None], jnp.nan, probs).reshape(*rows.x.shape[:-1], probs.shape[1])


@jax.jit
def _log_prob(model: FittedModel, rows: DesignRows, y: Array) -> Array:
    check_shape(y, rows.x.shape[:-1], "y must have one entry for each row")
    (parameters, slab, blank), names = _as_slab(model, rows), {"family": model.family, "link": model.link}
    codes, defined = as_codes(y.ravel(), len(model._seen))
    seen = jnp.asarray(model._seen)[codes]
    codes = jnp.asarray(np.maximum(np.cumsum(model._seen) - 1, 0), jnp.int32)[codes] if model.unseen else codes
    predictors, deviation = slab.latent(parameters)

    def at_shift(t: Any) -> Array:
        moved = predictors._replace(location=predictors.location + t * deviation)
        if len(parameters.varying):
            return log_prob(jnp.zeros_like(parameters.thresholds), -moved.eta.T, codes, **names)
        return scaled_log_prob(parameters.thresholds, moved.location, moved.log_scale, codes, **names)

    rule = traced_rule(*slab.predictors(parameters), model.family, model.link) if slab.unknown else None
    values = at_shift(0) if rule is None else log_averaged(at_shift, rule)
    return jnp.where(defined & ~blank, values + jnp.where(seen, 0, -jnp.inf), jnp.nan).reshape(y.shape)


def _as_slab(model: FittedModel, rows: DesignRows) -> tuple[Parameters, Slab, Array]:
    """The form in which `predict` holds them, with the rows' leading axes as one, and which rows are blank.

    Those become zeros, so that their NaN stays out of the gradient of the others.
    """
    leading, unwidened = rows.x.shape[:-1], (model, rows._replace(groups=()))
    model, floats = jax.tree.unflatten(jax.tree.structure(unwidened), widened(*jax.tree.leaves(unwidened)))
    _check_shapes(model, rows)

    blank = (jnp.isnan(floats.offset) | jnp.isnan(floats.x).any(-1)).ravel()

    def as_columns(matrix: Array) -> Array:
        return jnp.where(blank[None], 0, matrix.reshape(math.prod(leading), matrix.shape[-1]).T)

    x, offset, unknown = as_columns(floats.x), jnp.where(blank, 0, floats.offset.ravel()), []
    for z, groups, modes in zip(map(as_columns, floats.z), rows.groups, model.modes, strict=False):
        places, known = as_codes(groups.ravel(), len(modes))
        offset += jnp.where(known, (z * modes[places].T).sum(0), jnp.where(groups.ravel() == -1, 0, jnp.nan))
        unknown.append(jnp.where(known[None], 0, z))
    if model.slopes.ndim == 1:
        varying, shared = jnp.zeros((0, len(model.thresholds)), x.dtype), model.slopes
    else:  # With the first cutpoint's slopes as the location, a shared column adds exactly 0 to every cut.
        varying, shared = model.slopes - model.slopes[:, :1], model.slopes[:, 0]
    batch = Batch(x[: len(varying)], Dense(x), Dense(as_columns(floats.scale)), offset)
    return (
        Parameters(model.thresholds, varying, shared, model.scale, model.random_cov),
        Slab(batch, tuple(unknown)),
        blank,
    )


def _check_shapes(model: FittedModel, rows: DesignRows) -> None:
    check_parameters(model.thresholds, model.slopes)
    leading = rows.x.shape[:-1]
    if len(rows.z) != len(rows.groups) or len(rows.z) not in (0, len(model.modes)):
        raise DataError(f"The rows need z and groups for each of the model's {len(model.modes)} factors, or for none.")
    widths = [
        ("x", rows.x, (len(model.slopes),)),
        ("scale", rows.scale, model.scale.shape),
        ("offset", rows.offset, ()),
    ]
    widths += [("z", z, modes.shape[1:]) for z, modes in zip(rows.z, model.modes, strict=False)]
    for name, array, width in (*widths, *(("groups", groups, ()) for groups in rows.groups)):
        if array.shape != (*leading, *width):
            raise DataError(f"The rows' {name} has shape {array.shape}, where this model needs {(*leading, *width)}.")


def _read_static_fields(text: bytes) -> tuple[Any, ...]:
    return tuple(tuple(value) if isinstance(value, list) else value for value in json.loads(text))


jax.export.register_namedtuple_serialization(DesignRows, serialized_name="jaxordinal.DesignRows")
jax.export.register_pytree_node_serialization(
    FittedModel,
    serialized_name="jaxordinal.FittedModel",
    serialize_auxdata=lambda values: json.dumps(values).encode(),
    deserialize_auxdata=_read_static_fields,
)
