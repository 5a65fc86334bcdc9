"""The columns of a user's table, as numbers or labels."""
