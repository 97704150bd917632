"""Finds where two runs part ways, from their traces. `sketches` and `trace` also run inside the watched process."""
