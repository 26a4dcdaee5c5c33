"""Checks exactness on the GPU or TPU that JAX finds, and times the steps there."""

import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # leaves room for PyTorch
