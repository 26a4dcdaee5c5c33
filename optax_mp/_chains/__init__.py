"""A transformation in its chain: what a trace tells of the wiring, and skipping together."""
