"""A GPU's rounding to TF32, on a CPU, which ignores the precision that a convolution asks for."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax import lax

import optax_mp as omp
from optax_mp._autocast import matmuls
from optax_mp._core.platforms import simulated_platform


@contextlib.contextmanager
def as_on_a_gpu() -> Iterator[None]:
    """`autocast` takes a GPU's forms, and what it runs in TF32 gets rounded operands."""
    exact = matmuls.in_float32

    def rounded(equation: Any, operands: Any, precision: Any = lax.Precision.HIGHEST) -> jax.Array:
        if precision != lax.Precision.HIGH:
            return exact(equation, operands, precision)
        operands = [lax.reduce_precision(x, 8, 10) for x in omp.cast(list(operands), jnp.float32)]
        return exact(equation, operands)

    with simulated_platform("gpu"), mock.patch.object(matmuls, "in_float32", rounded):
        yield
