"""How JAX runs the tests and the examples, and the names that docstrings take for granted."""

import os

import jax
import jax.numpy as jnp
import optax
import pytest

import optax_mp as omp

# These are read when a back end starts. On a GPU, float32 matmuls must be exact, as the references
# are: cuBLAS's would take TF32, and so would Triton's. Several workers share the GPU's memory.
os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_enable_triton_gemm=false"

# Most of the suite's time is spent making machine code for tiny programs. These flags make it
# plainly and several times as fast, from the same optimized HLO. It fuses multiplications and
# additions in other places, so tests that compare two programs' bits are marked `usual_codegen`.
if os.environ.get("QUICK_CODEGEN"):
    os.environ["XLA_FLAGS"] += " --xla_backend_optimization_level=0"
    os.environ["XLA_FLAGS"] += " --xla_cpu_parallel_codegen_split_count=1"
    if jax.__version_info__ < (0, 11):
        os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace: dict) -> None:
    doctest_namespace.update(jax=jax, jnp=jnp, optax=optax, omp=omp)
