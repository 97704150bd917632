"""Every hook into PyTorch."""
