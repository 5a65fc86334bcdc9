"""Settings for the tests and the docstring examples."""

import os
import tempfile

import jax

os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Test workers share a GPU.
jax.config.update("jax_numpy_rank_promotion", "raise")

# Compiling is most of the tests' time, so the workers share their programs, in a private folder that lasts one run.
if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
    _programs = tempfile.TemporaryDirectory(prefix="jaxordinal-tests-")
    os.environ["JAX_COMPILATION_CACHE_DIR"] = _programs.name
jax.config.update("jax_compilation_cache_dir", os.environ["JAX_COMPILATION_CACHE_DIR"])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
