"""Newton's method as an Optax transformation, and the loops that drive it."""
