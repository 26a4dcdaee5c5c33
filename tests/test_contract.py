"""The rules that every transformation keeps. A new one joins by adding a row."""

import functools
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_mp as omp
from optax_mp._core.platforms import simulated_platform
from optax_mp._formats import masters, moments
from tests import toys
from tests.helpers import (
    arr,
    assert_same_bits,
    bf16,
    distance,
    f16,
    f32,
    on_masters,
    once,
    random_like,
    random_tree,
    run,
    stream,
    vector,
)


def inner(**options):
    return optax.chain(omp.clip_by_global_norm(1.0), omp.adamw(0.1, pack_below=20, **options))


SCALER = omp.dynamic_loss_scale(4.0, growth_interval=2)
ROWS = {
    "static_loss_scale": (omp.static_loss_scale, dict(scale=8.0)),
    "dynamic_loss_scale": (omp.dynamic_loss_scale, dict(initial_scale=4.0, growth_interval=2)),
    "clip_by_global_norm": (omp.clip_by_global_norm, dict(max_norm=1.0)),
    "clip_by_leaf_norm": (omp.clip_by_leaf_norm, dict(max_norm=1.0)),
    "clip_by_value": (omp.clip_by_value, dict(max_value=0.5)),
    "clip_adaptive": (omp.clip_adaptive, dict(factor=0.1)),
    "clip_adaptive-unitwise": (omp.clip_adaptive, dict(factor=0.1, unitwise=True)),
    "clip_spikes": (omp.clip_spikes, dict(warmup=1)),
    "scale_by_adam": (omp.scale_by_adam, {}),
    "adamw": (omp.adamw, dict(learning_rate=optax.linear_schedule(0.1, 0.01, 5))),
    "adamw-int8": (omp.adamw, dict(learning_rate=0.1, moments="int8")),
    "adamw-bfloat16": (
        omp.adamw,
        dict(learning_rate=0.1, moments="bfloat16", nesterov=True, cautious=True),
    ),
    "adamw-factored": (omp.adamw, dict(learning_rate=0.1, moments="factored")),
    "adamw-factored-small": (
        omp.adamw,
        dict(learning_rate=0.1, moments=toys.FACTORED.name, pack_below=20),
    ),
    "toy-format": (omp.adamw, dict(learning_rate=0.1, moments="by_row", pack_below=20)),
    "toy-optimizer": (toys.heavy_ball, {}),
    "lion": (omp.lion, dict(learning_rate=0.1, moments="int8_columns")),
    "compress_state-bfloat16": (omp.compress_state, dict(inner=omp.adamw(0.1, pack_below=0))),
    "track_ema": (omp.track_ema, dict(decay=0.9)),
    "orthogonalize": (omp.orthogonalize, {}),
    "scale_by_muon": (omp.scale_by_muon, {}),
    "muon": (omp.muon, dict(weight_decay=0.1)),
    "muon-int8-normuon": (omp.muon, dict(moments="int8", normuon=True)),
    "fp32_master": (omp.fp32_master, dict(inner=inner())),
    "mixed_precision": (omp.mixed_precision, dict(inner=inner(), loss_scale=SCALER)),
    "mixed_precision-remainder-accumulate": (
        omp.mixed_precision,
        dict(inner=omp.muon(), master="remainder", accumulate=2),
    ),
    "mixed_precision-ema": (
        omp.mixed_precision,
        dict(inner=optax.chain(inner(), omp.track_ema(0.9))),
    ),
    "mixed_precision-weighted": (
        omp.mixed_precision,
        dict(inner=optax.sgd(0.1, 0.9), accumulate=2, weighted=True),
    ),
    "mixed_precision-bfloat16-accumulator": (
        omp.mixed_precision,
        dict(inner=optax.sgd(0.1, 0.9), accumulate=2, accumulator_dtype=bf16),
    ),
    "mixed_precision-stochastic": (
        omp.mixed_precision,
        dict(inner=inner(moments="int8"), master="stochastic"),
    ),
}
NEED_MASTERS = (
    omp.scale_by_adam,
    omp.adamw,
    omp.lion,
    omp.compress_state,
    omp.scale_by_muon,
    omp.muon,
)
SHAPES = {"bias": (6,), "kernel": (4, 6)}


# The rows whose program differs by platform, again in the form of an accelerator.
OTHER_FORMS = [
    ("mixed_precision", "gpu"),
    ("mixed_precision-remainder-accumulate", "gpu"),
    ("mixed_precision-stochastic", "gpu"),
    ("mixed_precision-ema", "tpu"),
]


@pytest.fixture(params=[*((name, "cpu") for name in ROWS), *OTHER_FORMS], ids=" on ".join)
def row(request):
    name, platform = request.param
    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("standard"),
        simulated_platform(platform),
    ):
        yield name


@functools.cache
def build(row):
    factory, arguments = ROWS[row]
    tx = with_weights(factory(**arguments), arguments)
    return on_masters(tx) if factory in NEED_MASTERS else tx


def with_weights(tx, arguments):
    if not arguments.get("weighted"):
        return tx
    return optax.GradientTransformationExtraArgs(tx.init, functools.partial(tx.update, weight=3))


def mixed_tree():
    dtypes = {"bias": ((3,), f16), "kernel": ((4, 6), bf16), "wide": ((2,), f32)}
    return random_like({key: jax.ShapeDtypeStruct(*x) for key, x in dtypes.items()}, 0)


@functools.cache
def strict_step(row, platform):
    """`update` as a step calls it, jitted and with the state donated, and a list of its traces."""
    traces = []

    def step(grads, state, params):
        traces.append(1)
        with jax.numpy_dtype_promotion("strict"):
            return build(row).update(grads, state, params, unknown_argument=1)

    return jax.jit(step, donate_argnums=1), traces


def types(tree):
    return jax.tree.map(lambda x: (x.shape, x.dtype, x.weak_type), tree)


def test_every_factory_has_a_row():
    returned = {
        name: getattr(getattr(omp, name), "__annotations__", {}).get("return")
        for name in omp.__all__
    }
    factories = {
        name for name, kind in returned.items() if kind is optax.GradientTransformationExtraArgs
    }
    assert factories == {factory.__name__ for factory, _ in ROWS.values()} - {"heavy_ball"}


def test_every_format_has_a_row():
    def used(argument, default):
        return {arguments.get(argument, default) for _, arguments in ROWS.values()}

    assert used("master", "full") == set(masters.FORMATS)
    assert used("moments", "float32") == set(moments.FORMATS)


def test_16_bits_are_for_storage(row):
    """Squares of these gradients overflow and underflow in float16."""
    tx, params = build(row), mixed_tree()
    grads = random_like(params, 1, 300.0) | {"bias": arr([1e-4, 300, -400], f16)}
    with jax.numpy_dtype_promotion("strict"):
        state = tx.init(params)
    updates, state = strict_step(row, simulated_platform.value)[0](grads, state, params)
    assert isinstance(tx, optax.GradientTransformationExtraArgs)
    assert {x.dtype for x in jax.tree.leaves(updates)} == {np.dtype(f32)}
    narrow = {x.dtype for x in jax.tree.leaves(state)} & {np.dtype(f16), np.dtype(bf16)}
    assert narrow == ({np.dtype(bf16)} if "bfloat16" in row else set())
    for key, expected in once(tx, omp.cast(grads, f32), params)[0].items():
        assert np.linalg.norm(updates[key] - expected) <= 1e-5 * np.linalg.norm(expected)
    chex.assert_tree_all_finite(updates)


@pytest.mark.parametrize("name", [name for name, row in ROWS.items() if row[0] in NEED_MASTERS])
@pytest.mark.parametrize("dtype", [bf16, f16])
def test_an_optimizer_alone_refuses_16_bit_weights(name, dtype):
    factory, arguments = ROWS[name]
    with pytest.raises(ValueError, match=r"'bias' is b?float16.*no master.*mixed_precision"):
        once(factory(**arguments), random_tree(SHAPES, dtype))


def test_float64_stays_float64(row):
    with jax.enable_x64():
        params = (
            random_tree(SHAPES, jnp.float64)
            | random_tree({"single": (3,)})
            | random_tree({"half": (3,)}, bf16)
        )
        updates, state = jax.eval_shape(functools.partial(once, build(row)), params)
        assert [x.dtype.itemsize for x in jax.tree.leaves(updates)] == [8, 4, 8, 4]
        assert types(state) == types(build(row).init(params))


def test_any_tree(row):
    floats = {"complex": jnp.array([[1 + 2j, 3j], [1, -1]]), "scalar": jnp.array(2.0, bf16)}
    odd = {
        "int": jnp.array([2**24 + 1]),
        "bool": jnp.array([True]),
        "empty": jnp.zeros((0, 3), f16),
    }
    odd |= {"none": None, "nothing": {}, "counter": jnp.array(7)}
    grads = floats | odd | {"counter": np.zeros((), jax.dtypes.float0)}
    params, state = run(build(row), floats | odd, [grads] * 2)
    assert_same_bits({key: params[key] for key in odd}, odd)
    alone, _ = run(build(row), floats, [floats] * 2)
    chex.assert_trees_all_close({key: params[key] for key in floats}, alone)
    assert not np.array_equal(alone["complex"], floats["complex"])
    assert all(x.size for x in jax.tree.leaves(state))  # Orbax refuses empty arrays
    assert jax.eval_shape(lambda: run(build(row), {}, [{}]))[0] == {}


def test_state_is_plain_and_one_trace_serves(row):
    tx, params, (update, traces) = (
        build(row),
        mixed_tree(),
        strict_step(row, simulated_platform.value),
    )

    def step(params, state, grads):
        updates, state = update(grads, state, params)
        return jax.jit(optax.apply_updates, donate_argnums=0)(params, updates), state

    state, gradients = tx.init(params), stream(params, 3)
    buffers = [x.unsafe_buffer_pointer() for x in jax.tree.leaves((params, state))]
    assert len(set(buffers)) == len(buffers)
    before, results = types((params, state)), []
    for _ in range(2):  # nothing is remembered outside the state
        carry = jax.tree.map(jnp.copy, (params, state))
        for grads in gradients:
            carry = step(*carry, grads)
            assert types(carry) == before
        results.append(carry)
    assert_same_bits(*results)
    assert len(traces) == 1
    assert_same_bits(optax.tree_map_params(tx, lambda x: x, carry[1]), carry[1])


def test_hyperparameters_can_be_injected(row):
    factory, arguments = ROWS[row]
    # optax takes anything with init and update for a schedule.
    static = arguments.keys() & {
        "inner",
        "loss_scale",
        "accumulate",
        "accumulator_dtype",
        "pack_below",
    }
    injected = with_weights(optax.inject_hyperparams(factory, static)(**arguments), arguments)
    params = random_tree(SHAPES)
    gradients = stream(params, 2)
    actual, _ = run(injected, params, gradients, jax.jit(injected.init)(params))
    assert distance(actual, run(build(row), params, gradients)[0]) < 1e-3


def test_multi_steps_gives_the_step_on_the_mean_or_is_refused(row):
    params = random_tree(SHAPES)
    first, second = (jax.tree.map(jnp.round, grads) for grads in stream(params, 2, 9.0))
    mean = jax.tree.map(lambda a, b: (a + b) / 2, first, second)
    if "loss_scale" in row or "mixed_precision" in row or row == "fp32_master":
        with pytest.raises(ValueError, match="accumulate="):
            run(optax.MultiSteps(build(row), 2), params, [first])
        return
    actual, state = run(optax.MultiSteps(build(row), 2), params, [first, second])
    expected = run(build(row), params, [mean])
    chex.assert_trees_all_close((actual, state.inner_opt_state), expected, rtol=1e-5, atol=1e-6)


def test_vmap_and_finite_derivatives(row):
    tx, params = build(row), mixed_tree()
    start, grads = tx.init(params), random_like(params, 1, dtype=f32)

    def outcome(grads):
        _, updates = jax.lax.scan(lambda x, _: tx.update(grads, x, params)[::-1], start, length=2)
        return sum(x[1].sum() for x in jax.tree.leaves(updates))

    batch = jax.tree.map(lambda x: np.stack([np.zeros_like(x), x]), grads)
    values, derivatives = jax.jit(jax.vmap(jax.value_and_grad(outcome)))(batch)
    chex.assert_tree_all_finite(derivatives)
    assert vector(derivatives).any() == (row != "lion")  # a sign has none
    second, _ = jax.jit(tx.update)(grads, once(tx, grads, params)[1], params)
    np.testing.assert_allclose(values[1], vector(second).sum(), rtol=1e-3, atol=1e-4)


def test_a_state_for_another_tree_is_refused_or_harmless(row):
    tx, params = build(row), random_tree(SHAPES)
    other = tx.init({"bias": params["bias"], "renamed": params["kernel"]})
    if any(x.size > 2 for x in jax.tree.leaves(other)):
        with pytest.raises(ValueError, match=r"'kernel'.*carry_over"):
            jax.eval_shape(tx.update, params, other, params)
    else:
        assert_same_bits(run(tx, params, [params], other), run(tx, params, [params]))


def test_lowers_for_accelerators_without_the_host(row):
    tx, params = build(row), mixed_tree() | {"large": jnp.ones((96, 96), bf16)}
    state = jax.eval_shape(tx.init, params)
    exported = jax.export.export(jax.jit(tx.update), platforms=["cuda", "tpu"])(
        params, state, params
    )
    assert [x.dtype for x in exported.out_avals[: len(params)]] == [f32] * len(params)
    assert not re.search(r"callback|stablehlo\.(send|recv|infeed|outfeed)", exported.mlir_module())
