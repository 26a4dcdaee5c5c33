"""Compiles steps for an H100 and a TPU v6e, without the hardware. `make accelerators` runs it."""
