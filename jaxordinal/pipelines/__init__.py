"""Fits, likelihoods and an output layer as JAX functions, for use inside `jit`, `vmap` and `grad`."""
