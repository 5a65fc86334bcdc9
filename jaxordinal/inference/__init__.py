"""Tests, intervals, effects, resampling and predictions, on arrays."""
