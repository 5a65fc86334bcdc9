"""Sound bounds on a JAX function over a cell, by affine arithmetic."""
