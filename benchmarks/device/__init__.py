"""Checks exactness on the GPU or TPU that JAX finds, and times the steps there."""
