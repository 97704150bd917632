"""The rules that find a fault which PyTorch does not report."""
