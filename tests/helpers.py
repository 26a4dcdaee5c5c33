import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

f16, bf16, f32 = jnp.float16, jnp.bfloat16, jnp.float32
INF, NAN = float("inf"), float("nan")


# Under a plain `jit`, a CPU's compiler drops the rounding of a product's result. It takes both.
rounding_jit = functools.partial(
    jax.jit,
    compiler_options={
        "xla_allow_excess_precision": False,
        "xla_cpu_experimental_ynn_fusion_type": "",
    },
)


def arr(values, dtype=f32):
    return jnp.asarray(np.asarray(values, np.float64).astype(dtype))


def random_like(tree, seed, size=1.0, dtype=None):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: arr(size * rng.normal(size=x.shape), dtype or x.dtype), tree)


def random_tree(shapes, dtype=f32, seed=0):
    return random_like({k: jax.ShapeDtypeStruct(v, dtype) for k, v in shapes.items()}, seed)


def stream(tree, count, size=1.0):
    return [random_like(tree, 100 + i, size) for i in range(count)]


def filled(tree, value):
    return jax.tree.map(lambda x: jnp.full_like(x, value), tree)


def on_masters(tx):
    """`tx`, shown the weights in 32 bits as a wrapper shows them, but the gradients as they are."""

    def widened(x):
        return x.astype(f32) if getattr(x, "dtype", None) in (f16, bf16) else x

    def update(grads, state, params, **extra):
        return tx.update(grads, state, jax.tree.map(widened, params), **extra)

    return optax.GradientTransformationExtraArgs(tx.init, update)


def apply(tx, params, state, grads, **extra):
    updates, state = tx.update(grads, state, params, **extra)
    return optax.apply_updates(params, updates), state


@functools.lru_cache(maxsize=64)
def stepper(tx):
    return jax.jit(functools.partial(apply, tx))


def run(tx, params, gradients, state=None):
    """The weights and the state after a jitted step for each gradient."""
    state = tx.init(params) if state is None else state
    for grads in gradients:
        params, state = stepper(tx)(params, state, grads)
    return params, state


def once(tx, grads, params=None):
    """The updates and the state of the first call, jitted."""
    params = grads if params is None else params
    return jax.jit(tx.update)(grads, tx.init(params), params)


def assert_same_bits(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected)):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        np.testing.assert_array_equal(
            a.ravel().view(f"u{min(a.itemsize, 8)}"), b.ravel().view(f"u{min(a.itemsize, 8)}")
        )


def vector(tree):
    return np.concatenate([np.asarray(x, np.float64).ravel() for x in jax.tree.leaves(tree)])


def distance(actual, expected):
    """Relative, in the L2 norm."""
    return np.linalg.norm(vector(actual) - vector(expected)) / np.linalg.norm(vector(expected))
