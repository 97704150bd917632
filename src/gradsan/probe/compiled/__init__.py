"""Sees inside `torch.compile`: reads each graph once as it is traced, and logs its calls whenever it has run."""
