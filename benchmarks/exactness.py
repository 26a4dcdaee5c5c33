"""Checks of what a compiler could spoil, for whatever device JAX finds."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import optax_mp as omp
from benchmarks import harness, workloads
from benchmarks.harness import require

MASTERS = ("full", "remainder", "stochastic")
SHAPES = {"kernel": (300, 257), "bias": (257,), "gain": (4000,)}


def _bits(tree: Any) -> list[bytes]:
    return [np.asarray(x).tobytes() for x in jax.tree.leaves(tree)]


def _wrapped(master: str, **options: Any) -> optax.GradientTransformation:
    inner = optax.chain(omp.clip_by_global_norm(1.0), omp.adamw(1e-2))
    return omp.mixed_precision(
        inner, loss_scale=omp.dynamic_loss_scale(4), master=master, **options
    )


def _run(tx: optax.GradientTransformation, params: Any, gradients: list[Any]) -> list[Any]:
    """`(params, state)` before the first step and after each."""
    step, path = jax.jit(harness.applying(tx)), [(params, jax.jit(tx.init)(params))]
    for grads in gradients:
        path.append(step(*path[-1], grads))
    return path


def skips() -> None:
    params, grads = (workloads.normal(SHAPES, 1.0, jnp.bfloat16, seed) for seed in range(2))
    params["bias"] = params["bias"].at[0].set(-0.0)
    bad = [grads | {k: grads[k].at[-1].set(x)} for k, x in (("kernel", np.inf), ("gain", np.nan))]
    for master, accumulate in [*((master, None) for master in MASTERS), ("remainder", 2)]:
        path = _run(_wrapped(master, accumulate=accumulate), params, [*bad, grads, grads, *bad])
        frozen = [_bits((weights, state.master_state)) for weights, state in path]
        exact = frozen[0] == frozen[2] != frozen[4] == frozen[6]
        require(exact, f"a skip changes no bit ({master}, accumulate={accumulate})")


def hidden_overflows() -> None:
    """The gradients are finite in float32, and become inf by a cast in the same program."""
    params = workloads.normal(SHAPES, 1.0, jnp.float16, 0)
    wide = workloads.normal(SHAPES, 1.0, jnp.float32, 1)
    bare = optax.chain(omp.dynamic_loss_scale(4), omp.fp32_master(omp.adamw(1e-2)))
    for name, tx in {"wrapper": _wrapped("full"), "bare scaler": bare}.items():
        step = jax.jit(lambda p, s, g, tx=tx: harness.applying(tx)(p, s, omp.cast(g, jnp.float16)))
        for leaf in ("kernel", "bias"):
            after, state = step(params, tx.init(params), wide | {leaf: wide[leaf].at[0].set(7e4)})
            finite = all(np.isfinite(x).all() for x in jax.tree.leaves(after))
            found = omp.last_overflow(state, params) == [leaf]
            require(finite and found, f"an overflow behind a cast is seen ({name}, {leaf})")


def rounding() -> None:
    rng = np.random.default_rng(0)
    values = rng.normal(size=(4, 20000)) * 10 ** rng.uniform(-8, 3, (4, 20000))
    tx = omp.mixed_precision(optax.sgd(0.5))
    for dtype in map(jnp.dtype, (jnp.float16, jnp.bfloat16)):
        start, *gradients = values.astype(dtype)
        expected = start.astype(np.float32)
        for grad in gradients:
            expected = expected - grad.astype(np.float32) / 2
        weights, state = _run(tx, jnp.asarray(start), gradients)[-1]
        same = np.array_equal(omp.master_params(state, weights), expected)
        require(
            same and np.array_equal(weights, expected.astype(dtype)), f"NumPy's {dtype} rounding"
        )
        wide = values[0].astype(np.float32)
        masters = jax.jit(lambda x, d=dtype: tx.init(x.astype(d)).master_state.masters)(wide)
        stored = wide.astype(dtype).astype(np.float32)
        require(np.array_equal(masters, stored), f"init sees a {dtype} cast in its own program")

    params, *gradients = (workloads.normal(SHAPES, 1.0, jnp.bfloat16, seed) for seed in range(9))
    # Exact products, as two programs may fuse a multiplication and an addition differently.
    formats = (omp.mixed_precision(optax.sgd(2.0**-7), master=m) for m in ("full", "remainder"))
    ends = (_run(tx, params, gradients)[-1] for tx in formats)
    full, remainder = (_bits(omp.master_params(state, weights)) for weights, state in ends)
    require(full == remainder, "remainder masters have the bits of full ones")

    tx = omp.mixed_precision(optax.identity(), master="stochastic")
    moved, _ = _run(tx, jnp.ones(10**6, jnp.bfloat16), [jnp.full(10**6, 0.3 * 2**-7)])[-1]
    share = np.mean(np.asarray(moved, np.float64) - 1) * 2**7
    require(abs(share - 0.3) < 0.002, f"a step of 0.3 units rounds up {share:.4f} of the time")


def repeats() -> None:
    shapes = workloads.many(21) | {"large": (1024, 1024)}
    params, *gradients = (workloads.normal(shapes, 1.0, jnp.bfloat16, seed) for seed in range(9))
    tx = _wrapped("stochastic")
    first, second = (_bits(_run(tx, params, gradients)) for _ in range(2))
    require(first == second, "two runs, compiled apart, give the same bits")


def norms(elements: int) -> None:
    grads, tx = (
        workloads.normal({"x": (elements,)}, 1.0, jnp.bfloat16, 0),
        omp.clip_by_global_norm(1),
    )
    error = (
        jax.jit(tx.update)(grads, None)[1].input_norm
        / np.linalg.norm(np.asarray(grads["x"], float))
        - 1
    )
    require(
        abs(error) < 1e-5, f"the norm of {elements:,} elements is {abs(error):.0e} from float64"
    )


def check_all(elements: int) -> None:
    for check in (skips, hidden_overflows, rounding, repeats):
        check()
    norms(elements)
