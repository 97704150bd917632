"""The private APIs of `torch.compile` that gradsan relies on."""
