"""A run of elementwise steps on one array, bounded as one function of it.

An activation such as GELU is a dozen steps, whose errors would add up. So each entry's interval is cut into pieces,
the steps run on those, and one line is fitted around all the pieces. That is nearly the best line for any function.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxordinal.validity.bounds.enclosures import EPSILON, Enclosure, along_line, between, greatest, least, settled

_PIECES = 8


class Chain(NamedTuple):
    """A function of `base`, as an enclosure (pieces, ...) on each piece, whose one symbol is the place in that piece.

    `identity` is the same for `base` itself, and `whole` is the function's own enclosure while every step is linear.
    """

    base: Enclosure
    identity: Enclosure
    pieces: Enclosure
    whole: Enclosure | None

    @classmethod
    def on(cls, base: Enclosure) -> "Chain":
        shares = np.linspace(0, 1, _PIECES + 1).reshape(-1, *[1] * base.centre.ndim)
        inner = jnp.minimum(base.lower + shares * (base.upper - base.lower), base.upper)
        edges = jnp.where(shares == 0, base.lower, jnp.where(shares == 1, base.upper, inner))
        plain = between(edges[:-1], edges[1:])
        identity = plain._replace(generators=plain.radius[None], radius=jnp.zeros_like(plain.radius))
        return cls(base, identity, identity, base)

    def joined(self) -> Enclosure:
        """In terms of the symbols of `base`."""
        base, identity, pieces = self.base, self.identity, self.pieces.with_symbols(1)
        rises, runs, unit = pieces.generators[0], identity.generators[0], 4 * EPSILON
        climb = (pieces.centre[-1] + rises[-1]) - (pieces.centre[0] - rises[0])
        slope = jnp.where(base.upper > base.lower, climb / (base.upper - base.lower), 0)
        line = slope * (identity.centre - base.lower)
        misses = abs(rises - slope * runs) + pieces.radius
        misses += unit * (abs(pieces.centre) + abs(line) + abs(rises) + misses)
        offsets = least(pieces.centre - line - misses), greatest(pieces.centre - line + misses)
        form = along_line(base, slope, base.lower, offsets, unit)
        return settled(form._replace(lower=least(pieces.lower), upper=greatest(pieces.upper)), unit)
