"""The private APIs of `torch.distributed` that gradsan relies on."""
