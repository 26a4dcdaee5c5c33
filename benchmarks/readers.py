"""The time of the reports and the readers, on 1,000 leaves and on 10,000."""

import functools
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

import optax_mp as omp
from benchmarks import harness

COUNTS = 1000, 10000


def readers(count: int) -> dict[str, Callable[[], object]]:
    kernel, x = jnp.ones((16, 16), jnp.bfloat16), jnp.ones((16, 16))
    params = {f"layer{i}": {"kernel": jnp.copy(kernel)} for i in range(count)}
    inner = optax.chain(omp.adamw(1e-3, pack_below=0), omp.track_ema(0.99))
    tx = omp.mixed_precision(inner, loss_scale=omp.dynamic_loss_scale())
    state = tx.init(params)

    def model(params: dict) -> jax.Array:
        return functools.reduce(jnp.dot, jax.tree.leaves(params), x)

    return {
        "memory_report": lambda: omp.memory_report(tx, params),
        "muon_routes": lambda: omp.muon_routes(params),
        "precision_report": lambda: omp.precision_report(omp.autocast(model), params),
        "range_report": lambda: omp.range_report(params),
        "state_shardings": lambda: len(omp.state_shardings(tx, params)),
        "carry_over": lambda: len(omp.carry_over(state, params, state, params)),
        "master_params": lambda: len(omp.master_params(state, params)),
        "ema_params": lambda: len(omp.ema_params(state, params)),
        "last_overflow": lambda: omp.last_overflow(state, params),
    }


def seconds(read: Callable[[], object]) -> float:
    """With the printing, and without other processes' time."""
    start = time.process_time()
    str(read())
    return time.process_time() - start


def main() -> None:
    harness.describe_machine()
    for read in readers(2).values():  # compiles the operations on one leaf
        read()
    few, many = ({name: seconds(x) for name, x in readers(count).items()} for count in COUNTS)
    harness.table_head("reader", *(f"{count:,} leaves, s" for count in COUNTS), "ratio")
    for name in few:
        ratio = many[name] / few[name]
        harness.table_row(name, f"{few[name]:.2f}", f"{many[name]:.2f}", f"{ratio:.1f}")


if __name__ == "__main__":
    main()
