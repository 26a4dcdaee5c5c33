"""Compiles steps for an H100 and a TPU v6e, without the hardware. `make accelerators` runs it."""

import os

# Set before JAX is imported. Without them the TPU library asks a cloud metadata server what
# machine it is on.
os.environ.update(
    JAX_PLATFORMS="cpu",
    TPU_SKIP_MDS_QUERY="1",
    TPU_ACCELERATOR_TYPE="v5litepod-4",
    TPU_WORKER_HOSTNAMES="localhost",
    TPU_LOG_DIR="disabled",
    ALLOW_MULTIPLE_LIBTPU_LOAD="1",
)
# XLA logs an error for each model that doesn't fit, and some are meant not to.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
