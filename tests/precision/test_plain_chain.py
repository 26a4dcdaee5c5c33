"""`chain(dynamic_loss_scale(), ..., wrapper)` skips an overflow as `loss_scale=` does."""

import jax
import jax.numpy as jnp
import optax
import pytest

import optax_mp as omp
from tests.helpers import (
    INF,
    apply,
    assert_same_bits,
    each_pair,
    each_value,
    f16,
    f32,
    filled,
    random_tree,
    run,
    stream,
)

PARAMS = random_tree({"bias": (6,), "kernel": (4, 6)}, f16)
BETWEEN = {
    "our clipper": omp.clip_by_global_norm(1.0),
    "clip_spikes": omp.clip_spikes(warmup=1),
    "optax's clipper": optax.clip_by_global_norm(1.0),
    "decay and a sign": optax.chain(optax.add_decayed_weights(0.5), optax.scale(-1)),
}


@pytest.mark.parametrize(
    ("between", "wrapper", "on_overflow", "each_platform"),
    each_pair(
        BETWEEN, [omp.fp32_master, omp.mixed_precision], ["zeros", "nan"], ["cpu", "gpu", "tpu"]
    ),
    indirect=["each_platform"],
)
def test_nothing_moves_but_the_scale(between, wrapper, on_overflow, each_platform):
    scaler = omp.dynamic_loss_scale(4, on_overflow=on_overflow)
    tx = optax.chain(scaler, BETWEEN[between], wrapper(omp.adamw(0.01)))
    params, state = run(tx, PARAMS, stream(PARAMS, 2))
    after, skipped = run(tx, params, [filled(PARAMS, INF)], state)
    masters = [getattr(x[2], "master_state", x[2]) for x in (skipped, state)]
    assert_same_bits((after, skipped[1], masters[0]), (params, state[1], masters[1]))
    stats = omp.stats(skipped)
    assert (stats["skipped"], stats["loss_scale"], stats.get("grad_norm", INF)) == (True, 2, INF)


@pytest.mark.parametrize("zero", [0.0, -0.0])
def test_a_gradient_that_is_truly_zero_steps(zero):
    tx = optax.chain(omp.dynamic_loss_scale(1), omp.fp32_master(optax.sgd(1.0, momentum=0.5)))
    params, _ = run(tx, jnp.zeros(2, f16), [jnp.ones(2, f16), jnp.full(2, zero, f16)])
    assert params.tolist() == [-1.5, -1.5]


def test_it_skips_outside_jit_and_tells_no_other_optimizer():
    master = omp.fp32_master(optax.sgd(1.0, momentum=0.5))
    tx, params = optax.chain(omp.dynamic_loss_scale(1), master), jnp.zeros(2, f16)
    params, state = apply(tx, params, tx.init(params), jnp.ones(2, f16))
    after, skipped = apply(tx, params, state, filled(params, INF))
    assert after.tolist() == [-1, -1]
    other = optax.chain(master)
    assert apply(other, params, other.init(params), params)[0].tolist() == [0, 0]
    assert omp.stats(skipped)["skipped"]


def test_an_overflow_is_left_out_of_an_accumulated_mean():
    tx = optax.chain(omp.dynamic_loss_scale(1), omp.mixed_precision(optax.sgd(1.0), accumulate=2))
    assert run(tx, jnp.zeros((), f16), [f16(INF), f16(3)])[0] == -3


def test_it_skips_in_a_group_in_a_named_chain_and_behind_a_condition():
    master = optax.apply_if_finite(omp.fp32_master(optax.sgd(1.0, momentum=0.5)), 5)
    flat = optax.named_chain(("scale", omp.dynamic_loss_scale(1)), ("master", master))
    tx = optax.partition({"on": flat, "off": optax.set_to_zero()}, {"bias": "off", "kernel": "on"})
    start = filled(PARAMS, 0)
    with jax.checking_leaks():
        params, _ = run(tx, start, [filled(start, 1), filled(start, INF)])
    assert (params["kernel"] == -1).all()


def test_a_transformation_that_would_remember_the_overflow_is_refused():
    tx = optax.chain(omp.dynamic_loss_scale(), optax.trace(0.9), omp.fp32_master(optax.sgd(1.0)))
    with pytest.raises(ValueError, match=r"TraceState between.*inside the wrapper"):
        run(tx, PARAMS, [PARAMS])


def jitted(tx):
    return optax.GradientTransformation(tx.init, jax.jit(tx.update))


def test_a_master_under_a_jit_of_its_own_is_refused_and_a_scaler_is_heard():
    scaler, master = omp.dynamic_loss_scale(1), omp.fp32_master(optax.sgd(1.0, momentum=0.5))
    tx = optax.chain(scaler, jitted(master))
    with pytest.raises(ValueError, match="jit or a condition of its own"):
        tx.update(PARAMS, tx.init(PARAMS), PARAMS)
    tx = optax.chain(jitted(scaler), master)
    assert run(tx, jnp.zeros((), f16), [f16(1), f16(INF), f16(0)])[0] == -1.5


OURS = {
    "adamw": omp.adamw(0.1),
    "adamw, int8 and scheduled": omp.adamw(optax.linear_schedule(0.1, 0, 9), moments="int8"),
    "lion": omp.lion(0.1),
    "muon": omp.muon(0.1),
    "compressed": omp.compress_state(optax.adamw(0.1)),
}


@pytest.mark.parametrize(("name", "on_overflow"), each_value(OURS, ["nan", "zeros"]))
def test_our_optimizers_skip_with_no_wrapper(name, on_overflow):
    scaler, start = omp.dynamic_loss_scale(4, on_overflow=on_overflow), omp.cast(PARAMS, f32)
    tx = optax.chain(scaler, omp.clip_by_global_norm(1), OURS[name])
    params, state = run(tx, start, stream(start, 2))
    after, skipped = run(tx, params, [filled(start, INF)], state)
    assert_same_bits((after, skipped[1:]), (params, state[1:]))
    assert (omp.stats(skipped)["skipped"], omp.stats(skipped)["loss_scale"]) == (True, 2)
    assert (run(tx, after, [start], skipped)[0]["kernel"] != after["kernel"]).all()


def test_an_optimizer_of_optaxs_steps_on_zeros_and_stats_says_so():
    tx = optax.chain(omp.dynamic_loss_scale(1), optax.sgd(1.0, momentum=0.5))
    params, state = run(tx, jnp.zeros(()), [f32(1), f32(INF)])
    stats = omp.stats(state)
    assert (params, stats["overflowed"], stats["skipped"], stats["skipped_total"]) == (
        -1.5,
        1,
        0,
        0,
    )


def test_a_schedule_around_the_master_is_refused():
    scheduled = optax.inject_hyperparams(
        lambda rate: omp.fp32_master(optax.sgd(rate)), hyperparam_dtype=f32
    )(optax.linear_schedule(1, 0, 9))
    with pytest.raises(ValueError, match=r"would move on.*inside the wrapper"):
        run(optax.chain(omp.dynamic_loss_scale(), scheduled), PARAMS, [PARAMS])


def test_our_clipper_clips_inside_a_stateless_transformation():
    clip = omp.clip_by_global_norm(1.0)
    inside = optax.stateless(lambda grads, _: clip.update(grads, clip.init(grads))[0])
    tx = optax.chain(omp.dynamic_loss_scale(1), inside, optax.scale(-1))
    assert run(tx, jnp.zeros(4), [jnp.full(4, 8.0)])[0].tolist() == [-0.5] * 4
