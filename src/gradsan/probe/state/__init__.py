"""Who is who in the running program: tensors, stacks, threads, Functions and their names."""
