"""Source edits that carry out the remedies that rules propose. Nothing here imports torch."""
