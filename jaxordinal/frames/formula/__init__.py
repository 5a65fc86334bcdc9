"""The text of a formula, and its terms as design columns."""
