"""Scans of every point of a grid or a list."""
