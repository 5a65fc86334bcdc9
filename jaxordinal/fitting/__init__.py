"""From an objective to a verified maximum: starts, constraints, the verdict, and the causes of failure."""
