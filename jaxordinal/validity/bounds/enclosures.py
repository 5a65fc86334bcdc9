"""What is known of an array while a point ranges over a cell, and how sums and products carry it on.

This is affine arithmetic (de Figueiredo and Stolfi, 2004). Each entry is both in an interval, and equal to

    centre + sum_k generators[k] e_k + radius u

for some e_k and u in [-1, 1]. The symbols e_k are common to all values, so what two values share cancels in their
difference. The first ones are the point's coordinates. Each entry has a u of its own.

`unit` is the relative error that one operation may make. Every result is widened by it, so rounding loses nothing.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

EPSILON = float(np.finfo(float).eps)


class Enclosure(NamedTuple):
    """All fields are float64, and `generators` has a leading axis. `lower` and `upper` are NaN if the value may be."""

    lower: Array
    upper: Array
    centre: Array
    generators: Array
    radius: Array

    @property
    def spread(self) -> Array:
        """How far the affine form can lie from its centre."""
        return abs(self.generators).sum(0) * (1 + len(self.generators) * EPSILON) + self.radius

    def moved(self, move: Callable[[Array], Array]) -> "Enclosure":
        """Under a function that only copies entries."""
        lower, upper, centre, radius = map(move, (self.lower, self.upper, self.centre, self.radius))
        return Enclosure(lower, upper, centre, jax.vmap(move)(self.generators), radius)

    def with_symbols(self, count: int) -> "Enclosure":
        padding = [(0, count - len(self.generators)), *[(0, 0)] * self.centre.ndim]
        return self._replace(generators=jnp.pad(self.generators, padding)) if padding[0][1] else self


def exactly(value: Any) -> Enclosure:
    value = jnp.asarray(value, float)
    return Enclosure(value, value, value, jnp.zeros((0, *value.shape)), jnp.zeros_like(value))


def between(lower: Array, upper: Array) -> Enclosure:
    centre = lower / 2 + upper / 2
    radius = jnp.maximum(upper - centre, centre - lower) * (1 + 2 * EPSILON)
    return Enclosure(lower, upper, centre, jnp.zeros((0, *centre.shape)), radius)


def aligned(*values: Enclosure) -> list[Enclosure]:
    """With the same symbols."""
    count = max(len(value.generators) for value in values)
    return [value.with_symbols(count) for value in values]


def chosen(condition: Array, first: Enclosure, second: Enclosure) -> Enclosure:
    return jax.tree.map(partial(jnp.where, condition), *aligned(first, second))


def least(values: Sequence[Array] | Array) -> Array:
    """Along the first axis. It keeps NaN, which XLA's own reduction may drop."""
    if isinstance(values, Sequence):
        return reduce(jnp.minimum, values)
    return jnp.where(jnp.isnan(values).any(0), jnp.nan, values.min(0))


def greatest(values: Sequence[Array] | Array) -> Array:
    return reduce(jnp.maximum, values) if isinstance(values, Sequence) else -least(-values)


def settled(value: Enclosure, unit: float) -> Enclosure:
    """Allow for the rounding of the operation that made a value, and let its interval and its form narrow each other.

    An interval's ends move in proportion to themselves, so that none passes 0.
    """
    spread = value.spread
    rounding = unit * (abs(value.centre) + spread)
    lower, upper = value.lower * (1 - unit * jnp.sign(value.lower)), value.upper * (1 + unit * jnp.sign(value.upper))
    low, high = value.centre - spread - 2 * rounding, value.centre + spread + 2 * rounding
    unknown = jnp.where(jnp.isnan(lower) | jnp.isnan(upper), jnp.nan, 0)
    plain = between(jnp.where(low > lower, low, lower) + unknown, jnp.where(high < upper, high, upper) + unknown)
    form = value._replace(lower=plain.lower, upper=plain.upper, radius=value.radius + rounding)
    return chosen(form.radius < plain.radius, form, plain)


def negated(value: Enclosure) -> Enclosure:
    return Enclosure(-value.upper, -value.lower, -value.centre, -value.generators, value.radius)


def added(first: Enclosure, second: Enclosure, unit: float) -> Enclosure:
    return settled(Enclosure(*map(jnp.add, *aligned(first, second))), unit)


def along_line(value: Enclosure, slope: Array, start: Array, offsets: tuple[Array, Array], unit: float) -> Enclosure:
    """slope (value - start), plus something between two offsets. The caller supplies the interval."""
    middle, shift = between(*offsets), slope * (value.centre - start)
    radius = abs(slope) * value.radius + middle.radius + unit * (abs(shift) + abs(middle.centre))
    return value._replace(centre=middle.centre + shift, generators=slope * value.generators, radius=radius)


def summed(add_up: Callable[..., Array], values: Sequence[Enclosure], unit: float) -> Enclosure:
    """Under a function whose every result is a sum of some entries. A sum of n terms errs by n units of their sizes."""
    values = aligned(*values)
    lower, upper, centre, generators, radius = zip(*values, strict=True)
    units = unit * add_up(*map(jnp.ones_like, centre))
    return settled(
        Enclosure(
            add_up(*lower) - units * add_up(*map(abs, lower)),
            add_up(*upper) + units * add_up(*map(abs, upper)),
            add_up(*centre),
            jax.vmap(add_up)(*generators),
            add_up(*radius) + units * add_up(*(abs(value.centre) + value.spread for value in values)),
        ),
        unit,
    )


def multiplied(first: Enclosure, second: Enclosure, unit: float) -> Enclosure:
    """Entry by entry, with an interval that keeps the signs of its factors."""
    corners = [a * b for a in (first.lower, first.upper) for b in (second.lower, second.upper)]
    form = _product_form(jnp.multiply, first, second, unit)
    return settled(form._replace(lower=least(corners), upper=greatest(corners)), unit)


def contracted(
    product: Callable[[Array, Array], Array], first: Enclosure, second: Enclosure, terms: int, unit: float
) -> Enclosure:
    """Under a function whose every result is a sum of up to so many products, as in a matrix product."""
    plain = _product_form(product, between(first.lower, first.upper), between(second.lower, second.upper), terms * unit)
    form = _product_form(product, first, second, terms * unit)
    return settled(form._replace(lower=plain.centre - plain.radius, upper=plain.centre + plain.radius), unit)


def _product_form(
    product: Callable[[Array, Array], Array], first: Enclosure, second: Enclosure, unit: float
) -> Enclosure:
    """(a + d)(b + e) = ab + db + ae + de. Only the last term is not affine, and the two spreads bound it."""
    centre, spreads = product(first.centre, second.centre), (first.spread, second.spread)
    sizes = abs(first.centre) + spreads[0], abs(second.centre) + spreads[1]
    radius = product(first.radius + unit * sizes[0], sizes[1]) + product(abs(first.centre), second.radius)
    radius += product(spreads[0] - first.radius, spreads[1])
    parts = [exactly(centre)]
    if len(first.generators):
        parts.append(parts[0]._replace(generators=jax.vmap(product, (0, None))(first.generators, second.centre)))
    if len(second.generators):
        parts.append(parts[0]._replace(generators=jax.vmap(product, (None, 0))(first.centre, second.generators)))
    generators = reduce(jnp.add, [part.generators for part in aligned(*parts[1:] or parts)])
    return Enclosure(centre, centre, centre, generators, radius)
