"""Tables of what PyTorch's operators, nodes and error messages mean. They import nothing, not even torch."""
