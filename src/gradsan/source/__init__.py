"""Reads the program's source, only when there is a finding to explain."""
