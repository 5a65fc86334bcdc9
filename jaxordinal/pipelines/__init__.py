"""Fits and fitted models as JAX functions."""
