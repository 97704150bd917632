"""Findings and reports, as plain data."""
