"""One of two processes on 127.0.0.1, of which only the second ever sees an inf."""

import sys

import jax
import numpy as np
import optax

import optax_mp as omp

if __name__ == "__main__":
    address, rank = sys.argv[1], int(sys.argv[2])
    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    sharding = jax.NamedSharding(jax.make_mesh((2,), ("x",)), jax.P("x"))

    def spread(value):
        return jax.make_array_from_process_local_data(sharding, np.full(1, value, np.float16))

    tx = omp.mixed_precision(optax.sgd(1.0), loss_scale=omp.dynamic_loss_scale(4))
    params = spread(1)
    state = jax.jit(tx.init, out_shardings=omp.state_shardings(tx, params))(params)
    for grad in (np.inf if rank else 1, 1):
        updates, state = jax.jit(tx.update)(spread(grad), state, params)
        params = optax.apply_updates(params, updates)
        weight, scale = params.addressable_data(0)[0], omp.stats(state)["loss_scale"]
        print("result", weight, scale, omp.last_overflow(state, params), flush=True)
