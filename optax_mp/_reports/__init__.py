"""Reports on faults, memory, dtypes and the gradients' range."""
