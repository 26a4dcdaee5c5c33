"""Running a recognized attention without its scores: through a fused kernel, or in XLA's bands."""
