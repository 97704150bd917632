"""Turns snapshots and recorded calls into graphs that can be drawn. Runs only for a finding or a question."""
