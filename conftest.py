"""The names that docstring examples take for granted."""

import jax
import jax.numpy as jnp
import optax
import pytest

import optax_mp as omp


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace: dict) -> None:
    doctest_namespace.update(jax=jax, jnp=jnp, optax=optax, omp=omp)
