"""From a formula and a table to design arrays."""
