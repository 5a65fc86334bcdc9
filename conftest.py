"""Settings for the tests and the docstring examples."""

import os

import jax

os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Test workers share a GPU.
jax.config.update("jax_numpy_rank_promotion", "raise")
