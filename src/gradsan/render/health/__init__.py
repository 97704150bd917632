"""How each layer trained, for a terminal, a page or TensorBoard."""
