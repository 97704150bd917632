"""Where PyTorch calls gradsan. Hooks pass on what they see to the recorders and sensors."""
