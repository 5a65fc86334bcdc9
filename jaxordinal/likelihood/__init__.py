"""The log-likelihood of a batch with its derivatives, and the objective that sums it over a source."""
