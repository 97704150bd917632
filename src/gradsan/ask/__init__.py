"""Questions that a user asks about live tensors: `check`, `why` and `graph`."""
