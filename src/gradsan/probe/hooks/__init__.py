"""Where PyTorch calls gradsan. Hooks feed the recorders and send signals, and know no sensor."""
