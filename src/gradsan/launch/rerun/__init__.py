"""The watched process's end of a rerun for `fix` or `compare`: seeded, bounded, and recorded for comparison."""
