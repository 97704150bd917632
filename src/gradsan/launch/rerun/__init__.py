"""The watched process's end of a rerun for `gradsan fix`: seeded, bounded, and recorded for comparison."""
