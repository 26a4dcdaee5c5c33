import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_mp as omp
from tests.helpers import (
    INF,
    NAN,
    apply,
    arr,
    assert_same_bits,
    bf16,
    distance,
    each_value,
    f16,
    f32,
    filled,
    once,
    random_tree,
    run,
    stepper,
    stream,
)

RATE = optax.linear_schedule(0.1, 0.01, 10)


def inner(moments="float32"):
    return optax.chain(
        omp.clip_by_global_norm(1.0), omp.adamw(RATE, weight_decay=0.1, moments=moments)
    )


SKIPPING = {
    "no scaler": omp.mixed_precision(inner()),
    "dynamic": omp.mixed_precision(inner(), loss_scale=omp.dynamic_loss_scale(4)),
    "remainder": omp.mixed_precision(
        inner(), loss_scale=omp.static_loss_scale(4), master="remainder"
    ),
    "stochastic": omp.mixed_precision(inner("int8"), master="stochastic"),
    "muon": omp.mixed_precision(omp.muon(RATE, weight_decay=0.1, moments="int8")),
    "lion": omp.mixed_precision(omp.lion(RATE, moments="bfloat16")),
    "compressed": omp.mixed_precision(omp.compress_state(optax.adamw(RATE))),
    "flat": optax.chain(
        omp.dynamic_loss_scale(4, on_overflow="nan"),
        omp.clip_by_global_norm(1.0),
        omp.mixed_precision(optax.lion(RATE)),
    ),
}


@pytest.mark.usefixtures("each_platform")
@pytest.mark.parametrize("tx", SKIPPING.values(), ids=SKIPPING)
def test_a_skip_is_exact(tx):
    params = {
        key: random_tree({key: (2, 3)}, dtype)[key] for key, dtype in zip("abc", (bf16, f16, f32))
    }
    params, state = run(tx, params, stream(params, 1))
    params = {key: x.at[0, 0].set(-0.0) for key, x in params.items()}  # and so stale
    frozen = optax.tree.get(state, "master_state")
    for count, (key, bad) in enumerate(zip("abc", (INF, NAN, -INF)), 1):
        grads = filled(params, 1) | {key: params[key].at[1, 2].set(bad)}
        after, state = run(tx, params, [grads], state)
        assert_same_bits((after, optax.tree.get(state, "master_state")), (params, frozen))
        stats = omp.stats(state)
        assert (stats["skipped"], stats["skipped_total"], stats["skipped_in_a_row"]) == (
            True,
            count,
            count,
        )
        assert not np.isfinite(stats["grad_norm"])
        assert not stats.get("clipped", False)
        assert omp.last_overflow(state, params) == [key]
    assert distance(run(tx, params, [filled(params, 1)], state)[0], params) > 0


@pytest.mark.parametrize(
    ("grads", "scale", "norm"),
    [
        ([3e25, 4e25], 1, 5e25),
        ([2.4e38, 3.2e38], 1, INF),
        ([2.4e38, 3.2e38], 4, 1e38),
        ([3e37, 4e37], 0.125, INF),
    ],
)
def test_only_an_unscaled_norm_beyond_float32_overflows(grads, scale, norm):
    tx = omp.mixed_precision(omp.clip_by_global_norm(1.0), loss_scale=omp.static_loss_scale(scale))
    updates, state = once(tx, arr(grads))
    np.testing.assert_allclose(updates, [0, 0] if norm == INF else [0.6, 0.8], rtol=1e-6)
    np.testing.assert_allclose(omp.stats(state)["grad_norm"], norm, rtol=1e-6)
    assert omp.stats(state)["skipped"] == (norm == INF)


def test_stats_has_the_keys_that_apply():
    def stats(tx):
        return {k: v.item() for k, v in jax.jit(omp.stats)(once(tx, arr([6, 8]))[1]).items()}

    clip, scaler = omp.clip_by_global_norm(1.0), omp.static_loss_scale(2)
    assert stats(optax.sgd(0.1)) == {}
    assert stats(optax.adam(0.1)) == {"steps": 1}
    assert stats(optax.chain(scaler, clip, omp.clip_by_value(0.1), clip)) == dict(
        loss_scale=2, grad_norm=5, clipped=True, clipped_total=2
    )
    assert stats(omp.mixed_precision(optax.sgd(0.1), loss_scale=scaler)) == dict(
        loss_scale=2, grad_norm=5, skipped=False, skipped_total=0, skipped_in_a_row=0, stepped=True
    )


def test_stats_outlive_a_donated_state():
    tx, params = SKIPPING["dynamic"], arr([1], f16)
    state = tx.init(params)
    stats = omp.stats(state)
    jax.jit(tx.update, donate_argnums=1)(params, state, params)
    assert stats["loss_scale"] == 4


def test_outside_jit_it_agrees_and_compiles_once(caplog):
    tx, params = SKIPPING["dynamic"], random_tree({"w": (3,)}, bf16)
    gradients = [*stream(params, 2), filled(params, INF)] * 2
    carry = params, tx.init(params)
    for index, grads in enumerate(gradients):
        with jax.log_compiles(index >= 3):
            carry = apply(tx, *carry, grads)
    assert "Compiling" not in caplog.text
    chex.assert_trees_all_close(carry, run(tx, params, gradients), rtol=1e-5)


IN_PAIRS = omp.mixed_precision(optax.sgd(optax.constant_schedule(1.0)), accumulate=2)


@pytest.mark.usefixtures("each_platform")
@pytest.mark.parametrize(
    ("gradients", "path", "steps"),
    [
        ([INF, 2, 2, 4], [0, -2, -2, -5], 2),
        ([2, INF, 2, 4], [0, -2, -2, -5], 2),
        ([NAN, INF, 2, 4], [0, 0, 0, -3], 1),
        ([3e38, 3e38], [0, -3e38], 1),
    ],
)
def test_accumulation_leaves_out_what_overflows(gradients, path, steps):
    tx = IN_PAIRS
    weight, state = arr(0), tx.init(arr(0))
    for grad, expected in zip(gradients, path):
        weight, state = stepper(tx)(weight, state, arr(grad))
        assert (weight, omp.stats(state)["skipped"]) == (arr(expected), not np.isfinite(grad))
    assert optax.tree.get(state, "count") == steps


@pytest.mark.parametrize(
    ("master", "each_platform"),
    each_value(["full", "remainder"], ["cpu", "gpu", "tpu"]),
    indirect=["each_platform"],
)
def test_micro_batches_match_one_large_batch(master, each_platform):
    params = random_tree({"w": (4, 4)}, bf16)
    micro = omp.cast(stream(params, 6), f32)
    means = [jax.tree.map(lambda *g: sum(g) / 3, *micro[i : i + 3]) for i in (0, 3)]
    scaled = [optax.tree.scale(2.0**i, grads) for i, grads in enumerate(micro)]
    scaler = omp.dynamic_loss_scale(1, growth_interval=1)  # it changes within a window
    actual, state = run(
        omp.mixed_precision(inner(), loss_scale=scaler, accumulate=3, master=master), params, scaled
    )
    expected, _ = run(inner(), omp.cast(params, f32), means)
    chex.assert_trees_all_close(omp.master_params(state, actual), expected, rtol=1e-5)


@pytest.mark.parametrize("dtype", [f16, bf16])
def test_the_step_makes_no_float32_copy_of_the_gradients(dtype):
    """A property of the compiled program, where the obvious form has 4 bytes a parameter."""
    tx, params = SKIPPING["dynamic"], jax.ShapeDtypeStruct((512, 2048), dtype)
    step = jax.jit(stepper(tx), donate_argnums=(0, 1)).lower(
        params, jax.eval_shape(tx.init, params), params
    )
    assert step.compile().memory_analysis().temp_size_in_bytes < params.size


@pytest.mark.usefixtures("each_platform")
def test_meta_gradient_of_the_learning_rate():
    def after(rate):
        tx, weights = omp.mixed_precision(optax.sgd(rate)), jnp.ones(1, bf16)
        return tx.update(3 * weights, tx.init(weights), weights)[0][0]

    assert jax.jit(jax.grad(after))(1e-5) == -3
