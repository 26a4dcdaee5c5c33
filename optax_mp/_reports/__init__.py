"""Reports on faults, memory and the gradients' range."""
