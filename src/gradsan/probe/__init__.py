"""All contact with the running program: hooks into PyTorch, and the sensors that gather evidence from them."""
