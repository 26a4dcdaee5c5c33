"""Random programs between a matmul and a loss, with every rule of the slicer's table."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st
from jax import lax
from jax.sharding import PartitionSpec as P

import optax_mp as omp
from optax_mp._programs.graph import Call
from optax_mp._slicing import rules
from tests.helpers import distance, random_tree

SHAPE = 2, 12, 16
PARAMS = random_tree({"x": (2, 12, 2), "w": (2, 16), "other": ()})
KEY = jax.random.key(0)


def along(axis):
    return lax.broadcasted_iota(jnp.int32, SHAPE, axis)


def part(axis, *bounds):
    return (slice(None),) * axis + (slice(*bounds),)


def restored(x, axis):
    """With its length again, by zeros at the end."""
    return jnp.pad(x, [(0, SHAPE[i] - x.shape[i] if i == axis else 0) for i in range(3)])


def with_rule(kind, rule):
    if kind == "jvp":
        fn = jax.custom_jvp(lambda x, other: jnp.sin(x))
        fn.defjvp(lambda xs, ts: (fn(*xs), rule(xs[0], ts[0]) + ts[1]))
    else:
        fn = jax.custom_vjp(lambda x, other: jnp.sin(x))
        fn.defvjp(lambda x, other: (jnp.sin(x), x), lambda x, g: (rule(x, g), None))
    return fn


def on_a_mesh(fn):
    mesh = jax.make_mesh((1,), ("d",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(fn, mesh=mesh, in_specs=P("d"), out_specs=P("d"))


def collectives(x):
    frozen = lax.stop_gradient(x)
    return x + lax.psum(x, "d") + lax.pmax(frozen, "d") - lax.pmin(frozen, "d") / 2


def by_rank(x, axis):
    return lax.sort([x, jnp.sin(x)], axis, num_keys=1)[1]


def reduced(name):
    return lambda x, a, n, _: x + getattr(jnp, name)(jnp.tanh(x), a, keepdims=True)


def cumulative(name):
    return lambda x, a, n, _: getattr(lax, name)(jnp.tanh(x), a, reverse=n % 2 == 1)


# Each takes the array, an axis, a small number and a weight that it closes over.
STEPS = {
    **{name: reduced(name) for name in ("sum", "prod", "max", "min", "argmax", "argmin")},
    **{x: cumulative(x) for x in ("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")},
    "all and any": lambda x, a, n, _: x * (x > 0).any(a, keepdims=True) + (x > -2).all(a).mean(),
    "reduce": lambda x, a, n, _: x + lax.reduce(lax.stop_gradient(x), 0.0, jnp.hypot, [a]).mean(),
    "softmax": lambda x, a, n, _: jax.nn.log_softmax(x, a),
    "ties": lambda x, a, n, _: x + (x - lax.stop_gradient(x - jnp.round(x))).max(a, keepdims=True),
    "elementwise": lambda x, a, n, w: jnp.where(along(a) > n, jnp.tanh(x) * w, jnp.abs(x)),
    "split": lambda x, a, n, _: jnp.concatenate(jnp.split(x, [1], a)[::-1], a),
    "roll": lambda x, a, n, _: jnp.roll(x, n, a),
    "top_k": lambda x, a, n, _: x + lax.top_k(x, n + 1)[0].mean(-1, keepdims=True),
    "sort": lambda x, a, n, _: by_rank(x, a),
    "rev": lambda x, a, n, _: x * jnp.flip(x, a),
    "tile": lambda x, a, n, _: jnp.tile(x, np.eye(3, dtype=int)[a] + 1)[part(a, 1, SHAPE[a] + 1)],
    "stack": lambda x, a, n, _: jnp.multiply(*jnp.unstack(jnp.stack([x, x + 1], a), axis=a)),
    "pad": lambda x, a, n, _: lax.pad(x, 0.5, [(n * (i == a), -n * (i == a), 0) for i in range(3)]),
    "strides": lambda x, a, n, _: restored(lax.slice_in_dim(x, 1, None, n + 1, a), a),
    "reshape": lambda x, a, n, _: x.reshape(-1, 2 ** (n + 1)).cumsum(1).reshape(SHAPE),
    "reordered": lambda x, a, n, _: lax.reshape(x, SHAPE, np.roll([0, 1, 2], a).tolist()),
    "squeeze": lambda x, a, n, _: jnp.tanh(jnp.expand_dims(x, a)).squeeze(a),
    "transpose": lambda x, a, n, _: jnp.swapaxes(jnp.swapaxes(x, a, 2).cumsum(-1), a, 2),
    "dynamic_slice": lambda x, a, n, _: x * lax.dynamic_slice_in_dim(x, jnp.int32(n), 1, a),
    "update": lambda x, a, n, _: lax.dynamic_update_slice_in_dim(x, x[part(a, 1)], n + 1, a),
    "set": lambda x, a, n, w: x.at[part(a, n, None, 2)].set(w),
    "add": lambda x, a, n, _: x.at[(*part(a, None)[:-1], np.array([1, 1]))].add(x[part(a, 2)]),
    "take": lambda x, a, n, _: jnp.take(x, np.arange(SHAPE[a]) * n, a, mode="wrap"),
    "pick": lambda x, a, n, _: (
        x + jnp.take_along_axis(x, along(a - 1 if a else 2)[part(a, 1)] * n, a, "fill", 0.5)
    ),
    "by rows": lambda x, a, n, _: x + x[np.arange(2), :, np.array([n, 3])][..., None],
    "windows": lambda x, a, n, _: (
        x
        + jax.vmap(lambda i: lax.dynamic_slice(x, (0, i, i), (2, n + 1, 1)).sum())(jnp.arange(12))[
            :, None
        ]
    ),
    "matmul": lambda x, a, n, _: (
        x + jnp.moveaxis(jnp.moveaxis(x, a, 2) @ np.ones((SHAPE[a], 1)), 2, a)
    ),
    "dropout": lambda x, a, n, _: x * jax.random.bernoulli(KEY, 0.8, SHAPE[-a - 1 :]),
    "keys": lambda x, a, n, _: jax.vmap(lambda k, x: x * jax.random.uniform(k, x.shape), (0, a), a)(
        jax.random.split(jax.random.key(0, impl=["threefry2x32", "rbg"][n % 2]), SHAPE[a]), x
    ),
    "map": lambda x, a, n, w: lax.map(lambda x: jnp.sin(x * w).cumsum(a % 2), x),
    "carry": lambda x, a, n, _: lax.scan(lambda c, x: (c + x, c * x), jnp.ones(SHAPE[1:]), x)[1],
    "cond": lambda x, a, n, w: lax.cond(w > n - 1, jnp.sin, lambda x: x.cumsum(a) * w, x),
    "checkpoint": lambda x, a, n, w: jax.checkpoint(lambda x: jax.nn.softmax(x * w, a))(x),
    "own tangent": lambda x, a, n, w: with_rule("jvp", lambda x, t: x * t)(x, w),
    "mixing tangent": lambda x, a, n, w: with_rule("jvp", lambda x, t: t.cumsum(a))(x, w),
    "own gradient": lambda x, a, n, w: with_rule("vjp", lambda x, g: x * g)(x, w),
    "mixing gradient": lambda x, a, n, w: with_rule("vjp", lambda x, g: g - g.mean())(x, w),
    "clipped gradient": lambda x, a, n, w: with_rule("vjp", lambda x, g: g.clip(0))(x, w),
    "offset gradient": lambda x, a, n, w: with_rule("vjp", lambda x, g: g + x / 99)(x, w),
}
AROUND = {
    "nothing": lambda fn: fn,
    "jit": jax.jit,
    "vmap": lambda fn: lambda x: jax.vmap(fn)(jnp.stack([x, -x])).sum(0),
    "shard_map": lambda fn: lambda x: on_a_mesh(lambda _: collectives(fn(x) + 0 * _))(jnp.ones(2)),
}
PROGRAMS = st.lists(
    st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 2), st.integers(0, 2)), max_size=3
)


def loss_of(program, axis=2, around="nothing"):
    def loss(p):
        def of_inputs(x):
            x = x @ p["w"] / 2
            for name, *parameters in program:
                x = STEPS[name](x, *parameters, p["other"])
            return jnp.sin(jax.nn.logsumexp(x / 3, axis) + x.mean()).sum()[None]

        return AROUND[around](of_inputs)(p["x"]).sum()

    return loss


def assert_plain_numbers(loss, blocks):
    split = omp.blockwise(loss, max_bytes=4 * np.prod(SHAPE) / blocks)
    with warnings.catch_warnings(action="ignore", category=omp.MixedPrecisionWarning):
        actual = jax.jit(jax.value_and_grad(split))(PARAMS)
    assert distance(actual, jax.jit(jax.value_and_grad(loss))(PARAMS)) < 1e-5


@settings(max_examples=40)
@given(PROGRAMS, st.integers(0, 2), st.sampled_from(list(AROUND)), st.integers(2, 7))
@example([("pick", 2, 1), ("dropout", 2, 0)], 2, "shard_map", 4)
def test_values_and_gradients_are_the_plain_functions(program, axis, around, blocks):
    assert_plain_numbers(loss_of(program, axis, around), blocks)


def test_the_steps_use_every_rule():
    """So a new rule needs a step here. The elementwise primitives share one."""
    losses = [loss_of([(name, 1, 1)]) for name in STEPS] + [loss_of([], around="shard_map")]
    nodes = [x for loss in losses for x in Call(jax.make_jaxpr(loss)(PARAMS)).walk()]
    used = {rules.RULES[x.name] for x in nodes if rules.is_understood(x)}
    assert [name for name, rule in rules.RULES.items() if rule not in used] == []
