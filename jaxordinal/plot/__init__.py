"""Pictures of a fit. Each takes and returns matplotlib axes, and needs the `plot` extra."""

from jaxordinal.plot.crossings import cumulative, validity

__all__ = ["cumulative", "validity"]
