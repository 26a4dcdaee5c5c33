"""Norms, rounding, noise, packing and Newton-Schulz: arithmetic on arrays, with no state."""
