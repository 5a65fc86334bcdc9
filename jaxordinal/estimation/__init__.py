"""Objectives and their maximisation, on arrays."""
