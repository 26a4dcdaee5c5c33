import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_mp._core.platforms import simulated_platform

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


def muon_tolerance(in_float32, in_float16=1e-2):
    """For the platform whose form of Muon runs. A TPU's bfloat16 has three bits less."""
    platform = (
        jax.default_backend() if simulated_platform.value == "cpu" else simulated_platform.value
    )
    return {"cpu": in_float32, "gpu": in_float16, "tpu": 8 * in_float16}[platform]


def arr(values, dtype=f32):
    """`jnp.asarray` would compile a program for each shape and dtype."""
    return jax.device_put(np.asarray(values, np.float64).astype(dtype))


def each_value(*factors):
    """Cases in which each value of each factor comes once or more, for factors that act apart."""
    return list(itertools.islice(zip(*map(itertools.cycle, factors)), max(map(len, factors))))


def each_pair(*factors):
    """A few cases in which any two values of different factors meet."""

    def pairs(case):
        return set(itertools.combinations(enumerate(case), 2))

    factors, cases = list(map(list, factors)), []
    every = list(itertools.product(*(range(len(x)) for x in factors)))
    missing = set().union(*map(pairs, every))
    while missing:
        best = max(every, key=lambda case: len(pairs(case) & missing))
        missing -= pairs(best)
        cases.append(tuple(values[index] for values, index in zip(factors, best)))
    return cases


def random_like(tree, seed, size=1.0, dtype=None):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: arr(size * rng.normal(size=x.shape), dtype or x.dtype), tree)


def random_tree(shapes, dtype=f32, seed=0):
    return random_like({k: jax.ShapeDtypeStruct(v, dtype) for k, v in shapes.items()}, seed)


def stream(tree, count, size=1.0):
    return [random_like(tree, 100 + i, size) for i in range(count)]


def filled(tree, value):
    return jax.tree.map(lambda x: arr(np.full(x.shape, value), x.dtype), tree)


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


@functools.cache
def stepper(tx):
    return jax.jit(functools.partial(apply, tx))


def run(tx, params, gradients, state=None):
    """The weights and the state after a jitted step for each gradient."""
    state = tx.init(params) if state is None else state
    for grads in gradients:
        params, state = stepper(tx)(params, state, grads)
    return params, state


@functools.partial(jax.jit, static_argnums=0)
def scanned(tx, gradients, state=None):
    """The last state and all updates, for a stack of gradients."""
    state = tx.init(gradients[0]) if state is None else state
    return jax.lax.scan(lambda state, grad: tx.update(grad, state)[::-1], state, gradients)


def once(tx, grads, params=None):
    """The updates and the state of the first call, jitted."""
    params = grads if params is None else params
    return jax.jit(tx.update)(grads, tx.init(params), params)


@functools.cache
def with_gradient(loss):
    """Jitted, so that a look at its program and a run share one trace."""
    return jax.jit(jax.value_and_grad(loss))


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
