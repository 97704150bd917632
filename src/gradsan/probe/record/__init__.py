"""Writes the history that all rules share: calls, in-place writes and errors."""
