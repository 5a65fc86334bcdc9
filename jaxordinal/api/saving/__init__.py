"""The file of a fit."""
