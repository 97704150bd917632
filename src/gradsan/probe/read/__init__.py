"""Every read of a tensor's values, and so the only code in a watch that can wait for a device."""
