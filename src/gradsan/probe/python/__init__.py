"""Keeps gradsan out of sight of the program: patches that undo themselves, and clean tracebacks."""
