"""optax's own wrappers, inside and outside ours."""

import chex
import jax
import numpy as np
import optax
import pytest

import optax_mp as omp
from tests.helpers import INF, assert_same_bits, bf16, f32, filled, random_tree, run, stream

PARAMS = random_tree({"base": (4, 4), "lora": (4, 2)}, bf16)
GRADIENTS = omp.cast(stream(PARAMS, 4), f32)
ADAM, FREEZE = omp.adamw(0.1), optax.set_to_zero()
LABELS, MASK = {"base": "frozen", "lora": "train"}, {"base": False, "lora": True}


def masters(tx, gradients=GRADIENTS):
    return omp.master_params(*run(tx, PARAMS, gradients)[::-1])


def in_float32(tx, gradients=GRADIENTS):
    return run(tx, omp.cast(PARAMS, f32), gradients)[0]


@pytest.mark.parametrize(
    ("tx", "master_bytes"),
    [
        (optax.partition({"train": omp.mixed_precision(ADAM), "frozen": FREEZE}, LABELS), 32),
        (omp.mixed_precision(optax.partition({"train": ADAM, "frozen": FREEZE}, LABELS)), 96),
        (
            optax.chain(
                optax.freeze({"base": True, "lora": False}),
                optax.masked(omp.fp32_master(ADAM), MASK),
            ),
            32,
        ),
        (
            omp.fp32_master(
                optax.chain(optax.freeze({"base": True, "lora": False}), optax.masked(ADAM, MASK))
            ),
            96,
        ),
    ],
)
def test_frozen_leaves(tx, master_bytes):
    expected = in_float32(optax.adamw(0.1)) | {"base": PARAMS["base"].astype(f32)}
    chex.assert_trees_all_close(masters(tx), expected, rtol=1e-5)
    assert omp.memory_report(tx, PARAMS).masters == master_bytes


def test_a_frozen_group_inside_the_wrapper_draws_a_warning():
    tx = omp.mixed_precision(optax.partition({"train": ADAM, "frozen": FREEZE}, LABELS))
    large = PARAMS | random_tree({"base": (512, 512)}, bf16)
    with pytest.warns(UserWarning, match="such as 'base'.*1 MiB.*outside the wrapper"):
        jax.eval_shape(tx.update, large, tx.init(large), large)


def test_a_group_beside_the_scaler_is_refused_unless_it_is_frozen():
    scaled = omp.mixed_precision(ADAM, loss_scale=omp.dynamic_loss_scale())
    state = optax.partition({"train": scaled, "frozen": FREEZE}, LABELS).init(PARAMS)
    assert omp.scale_loss(1.0, state) == 2**16
    with pytest.raises(ValueError, match="group 'frozen' gets gradients that are still scaled"):
        omp.scale_loss(1.0, optax.partition({"train": scaled, "frozen": ADAM}, LABELS).init(PARAMS))


def test_injection_outside_with_float32_hyperparameters():
    tx = optax.inject_hyperparams(
        lambda rate: omp.mixed_precision(omp.adamw(rate)), hyperparam_dtype=f32
    )
    chex.assert_trees_all_close(masters(tx(0.1)), in_float32(optax.adamw(0.1)), rtol=1e-5)


def test_multi_steps_inside():
    expected = in_float32(optax.MultiSteps(optax.adamw(0.1), 2))
    inside = omp.mixed_precision(optax.MultiSteps(ADAM, 2))
    chex.assert_trees_all_close(
        masters(inside, [filled(GRADIENTS[0], INF), *GRADIENTS]), expected, rtol=1e-5
    )


@pytest.mark.parametrize("outside", [False, True])
def test_apply_if_finite(outside):
    """The scaler in front also makes the gradients float32, as the outer form needs."""
    tx = (
        optax.apply_if_finite(omp.fp32_master(ADAM), 9)
        if outside
        else omp.fp32_master(optax.apply_if_finite(ADAM, 9))
    )
    tx = optax.chain(omp.dynamic_loss_scale(1, on_overflow="nan"), tx)
    actual = masters(tx, [filled(PARAMS, INF), *omp.cast(GRADIENTS, bf16)])
    chex.assert_trees_all_close(actual, in_float32(optax.adamw(0.1)), rtol=1e-5)


def test_tree_get_and_set():
    tx = omp.mixed_precision(
        optax.inject_hyperparams(omp.adamw)(0.1), loss_scale=omp.dynamic_loss_scale()
    )
    state = optax.tree.set(tx.init(PARAMS), learning_rate=np.float32(0), loss_scale=np.float32(4))
    params, state = run(tx, PARAMS, GRADIENTS, state)
    assert_same_bits(params, PARAMS)
    assert (optax.tree.get(state, "loss_scale"), optax.tree.get(state, "skipped_total")) == (4, 0)


def test_tree_map_params_reaches_masters_accumulators_and_moments():
    tx = omp.mixed_precision(omp.adamw(0.1, pack_below=10), accumulate=2)
    is_hole = lambda x: isinstance(x, optax.MaskedNode)  # noqa: E731
    names = optax.tree_map_params(
        tx,
        lambda x, name: x if is_hole(x) else name,
        tx.init(PARAMS),
        LABELS,
        transform_non_params=lambda _: None,
        is_leaf=is_hole,
    )
    assert sorted(jax.tree.leaves(names)) == ["frozen"] * 4 + ["train"] * 2
