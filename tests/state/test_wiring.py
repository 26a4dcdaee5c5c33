"""A chain in the wrong order is refused by its own `update`, and by every reader of its state."""

import jax
import optax
import pytest

import optax_mp as omp
from tests.helpers import NAN, bf16, f32, filled, random_tree, run

PARAMS = random_tree({"a": (2,), "b": (3,)}, bf16)
SGD, SCALER, wrap = optax.sgd(0.1), omp.dynamic_loss_scale(), omp.mixed_precision
SCALED = wrap(SGD, loss_scale=SCALER)
ONLY_A = {"a": True, "b": False}
FAULTS = {
    "follows mixed_precision": [
        optax.chain(wrap(optax.scale_by_adam()), optax.scale_by_learning_rate(2e-5)),
        optax.chain(optax.chain(omp.fp32_master(SGD)), optax.scale(2)),
        optax.chain(optax.conditionally_mask(wrap(SGD), lambda _: True), optax.scale(2)),
    ],
    "accumulate=": [optax.MultiSteps(wrap(omp.adamw(0.01)), 2)],
    "before the loss scaler": [
        optax.chain(optax.clip_by_global_norm(1), SCALED),
        optax.chain(omp.clip_by_value(1), SCALER, SGD),
        wrap(optax.chain(optax.clip(1), omp.static_loss_scale(8), SGD)),
    ],
    "hyperparam_dtype": [optax.inject_hyperparams(lambda b2: wrap(optax.adam(1, b2=b2)))(0.999)],
    "follows track_ema": [wrap(optax.chain(omp.track_ema(0.9), SGD))],
    "still scaled": [
        optax.partition({True: SCALED, False: SGD}, ONLY_A),
        optax.masked(SCALED, ONLY_A),
    ],
    "never backs off": [optax.apply_if_finite(SCALED, 100)],
    "2 loss scalers": [optax.chain(SCALER, SCALED)],
    "2 masters": [optax.chain(optax.masked(wrap(SGD), True), optax.masked(wrap(SGD), True))],
    "around the master wrapper": [optax.contrib.schedule_free(wrap(SGD), 0.1)],
}
READERS = {
    "update": lambda tx, state: jax.eval_shape(tx.update, PARAMS, state, PARAMS),
    "stats": lambda _, state: omp.stats(state),
    "check": lambda _, state: omp.check(state, PARAMS),
    "value_and_grad": lambda _, state: omp.value_and_grad(sum, state),
    "scale_loss": lambda _, state: omp.scale_loss(1.0, state),
    "unscale": lambda _, state: omp.unscale(PARAMS, state),
    "master_params": lambda _, state: omp.master_params(state, PARAMS),
    "carry_over": lambda _, state: omp.carry_over(state, PARAMS, state, PARAMS),
    "cast_and_init": lambda tx, _: omp.cast_and_init(tx, PARAMS, bf16),
    "memory_report": lambda tx, _: omp.memory_report(tx, PARAMS),
}


@pytest.mark.parametrize(
    ("remedy", "tx"), [(remedy, tx) for remedy, chains in FAULTS.items() for tx in chains]
)
def test_a_fault_is_an_error_everywhere(remedy, tx):
    for read in READERS.values():
        with pytest.raises(ValueError, match=remedy):
            read(tx, tx.init(PARAMS))


@pytest.mark.parametrize(
    "tx",
    [
        optax.chain(optax.freeze({"a": False, "b": True}), optax.masked(SCALED, ONLY_A)),
        optax.chain(optax.clip(1), wrap(SGD)),
        wrap(optax.MultiSteps(SGD, 1), loss_scale=SCALER),
        optax.inject_hyperparams(lambda rate: wrap(optax.sgd(rate)), hyperparam_dtype=f32)(0.1),
    ],
)
def test_a_sound_chain_runs(tx):
    params, state = run(tx, PARAMS, [PARAMS])
    assert (omp.master_params(state, params)["a"] != PARAMS["a"]).all()


def test_a_weight_for_a_plain_mean_is_refused():
    tx = wrap(SGD, accumulate=2)
    with pytest.raises(TypeError, match="weighted=True"):
        tx.update(PARAMS, tx.init(PARAMS), PARAMS, weight=3)


@pytest.mark.parametrize(
    ("tx", "cause"),
    [
        (optax.chain(optax.add_decayed_weights(0.1, ONLY_A), SCALED), "'a' is changed before"),
        (optax.partition({True: SCALED, False: optax.scale(-0.1)}, ONLY_A), "'b' passes the loss"),
        (optax.flatten(SCALED), "flatten lies around"),
    ],
)
def test_a_link_with_no_state_is_not_taken_for_frozen(tx, cause):
    with pytest.raises(ValueError, match=cause):
        run(tx, PARAMS, [PARAMS])


def test_a_nan_in_a_frozen_gradient_is_no_overflow():
    tx = wrap(optax.chain(optax.freeze({"a": False, "b": True}), optax.sgd(0.5)))
    start = filled(PARAMS, 1)
    params, _ = run(tx, start, [start | {"b": filled(start["b"], NAN)}])
    assert (params["a"].tolist(), params["b"].tolist()) == ([0.5] * 2, [1] * 3)


@pytest.mark.parametrize("tx", [SGD, wrap(SGD)])
def test_float16_matmuls_with_no_scaler_are_refused(tx):
    weights = random_tree({"w": (32, 32)})
    loss = omp.autocast(lambda p: 1e-6 * (p["w"] @ p["w"].T).mean(), "float16")
    with pytest.raises(ValueError, match="dynamic_loss_scale"):
        omp.value_and_grad(loss, tx.init(weights))(weights)
    assert omp.value_and_grad(loss, SCALED.init(weights))(weights)[1]["w"].any()
