"""Trains with an installed copy that has nothing but its run-time dependencies."""

import importlib.metadata
import importlib.util
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import optax

import optax_mp as omp

package = Path(omp.__file__).parent
assert package.is_relative_to(sys.prefix), package
assert (package / "py.typed").exists()
assert importlib.metadata.version("optax-mp") == omp.__version__
assert not any(map(importlib.util.find_spec, ("flax", "matplotlib")))

tx = omp.mixed_precision(omp.muon(0.05), loss_scale=omp.dynamic_loss_scale())
params = jnp.eye(4, dtype=jnp.float16)
state = tx.init(params)
loss = omp.autocast(lambda p: jnp.trace(p @ p.T), jnp.float16)
for _ in range(30):
    grads = jax.grad(lambda p, s: omp.scale_loss(loss(p), s))(params, state)
    updates, state = jax.jit(tx.update)(grads, state, params)
    params = optax.apply_updates(params, updates)
assert abs(params).max() < 0.5, params
print("An installed copy trains.")
