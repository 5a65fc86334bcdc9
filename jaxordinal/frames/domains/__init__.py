"""Domains in the user's variables, and the gaps over them."""
