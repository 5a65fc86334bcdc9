"""The functions that take data frames, and their labelled results."""
