"""Links, families, log-probabilities and sampling."""
