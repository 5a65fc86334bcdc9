"""A user's traced arrays as the rows and groups of an objective. Bad values become NaN, since nothing can raise."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxordinal.errors import DataError, check_count
from jaxordinal.kernels.arrays import as_codes, check_shape
from jaxordinal.likelihood.derivatives import Batch
from jaxordinal.likelihood.elimination import Groups
from jaxordinal.model.model import Model


class Observations(NamedTuple):
    """Arrays with a row for each observation. All but the first two may be None."""

    x: Any
    y: Any
    weights: Any
    offset: Any
    groups: Any
    z: Any

    @classmethod
    def checked(cls, *arrays: Any, num_groups: int | None) -> "Observations":
        given = cls(*(None if array is None else jnp.asarray(array) for array in arrays))
        check_shape(given.x, (None, None), "x must have shape (n, p); use jax.vmap for a batch")
        if not len(given.x):
            raise DataError("x has no rows.")
        for name in ("y", "weights", "offset", "groups"):
            if (array := getattr(given, name)) is not None:
                check_shape(array, (len(given.x),), f"{name} must have one entry for each row of x")
        if given.groups is not None:
            check_count("num_groups", num_groups, 1)
        elif num_groups is not None or given.z is not None:
            raise DataError("num_groups and z describe random effects, so they need groups.")
        if given.z is not None:
            check_shape(given.z, (len(given.x), None), "z must have shape (n, d)")
        return given

    @property
    def random(self) -> tuple[tuple[int, ...], ...]:
        """As in a `Model`."""
        return () if self.groups is None else ((1 if self.z is None else self.z.shape[1],),)

    def dtype(self, *others: Array) -> Any:
        arrays = [array for array in (self.x, self.weights, self.offset, self.z, *others) if array is not None]
        dtype = jnp.result_type(*(array for array in arrays if jnp.issubdtype(array.dtype, jnp.floating)), float)
        return dtype if jnp.finfo(dtype).bits >= 32 else jnp.float32  # half precision cannot hold a sum over rows

    def as_rows(self, model: Model, num_groups: int, dtype: Any) -> tuple[Batch, Groups | None]:
        """A row that cannot be used is blanked, and unless it is absent, its weight is NaN."""
        ones = jnp.ones(len(self.y), dtype)
        weights = ones if self.weights is None else self.weights.astype(dtype)
        offset = 0 * ones if self.offset is None else self.offset.astype(dtype)
        x, z = self.x.T.astype(dtype), ones[None] if self.z is None else self.z.T.astype(dtype)
        y, sound = as_codes(self.y, model.cutpoints + 1)
        sound &= jnp.isfinite(x).all(0) & jnp.isfinite(offset) & jnp.isfinite(z).all(0)
        groups = None
        if self.groups is not None:
            index, known = as_codes(self.groups, num_groups)
            sound &= known
            groups = Groups((jnp.where(sound[None], z, 0),), (index,), (index,), None)
        weights = jnp.where((weights == 0) | (sound & (weights > 0)), weights, jnp.nan)
        x = jnp.where(sound[None], x, 0)
        return Batch(y, weights, jnp.where(sound, offset, 0), x[: model.varying], x[model.varying :], x[:0]), groups
