"""Intervals and predictions, on arrays."""
