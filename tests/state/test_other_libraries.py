"""The readers on other libraries' states, and on states and trees as users really have them."""

from typing import Any, NamedTuple

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from flax.training.train_state import TrainState

import optax_mp as omp
from tests.helpers import arr, assert_same_bits, bf16, f32, filled, random_tree, run, stream

PARAMS = random_tree({"a": (8, 16), "b": (4,)})
WARM_UP = optax.linear_schedule(0, 1e-2, 100)


class Velocity(NamedTuple):
    steps: Any
    speed: Any


def homemade(dtype=f32):
    def update(grads, state, params):
        speed = jax.tree.map(lambda v, g: (0.5 * v + g).astype(dtype), state.speed, grads)
        return optax.tree.scale(-1 / (1 + state.steps), speed), Velocity(state.steps + 1, speed)

    return optax.GradientTransformation(
        lambda params: Velocity(jnp.zeros((), int), optax.tree.zeros_like(params, dtype)), update
    )


STRANGERS = {
    "adagrad": (optax.adagrad(0.1), 4 * 132),
    # A row and a column of a, all of b, and three placeholders of one element.
    "adafactor": (optax.adafactor(0.1, min_dim_size_to_factor=8), 4 * (8 + 16 + 4 + 3)),
    "homemade": (homemade(), 4 * 132),
}


def moved(state, params, tx, new_params=None, **options):
    new_params = params if new_params is None else new_params
    return omp.carry_over(state, params, tx.init(new_params), new_params, **options)


@pytest.mark.parametrize(("tx", "moments"), STRANGERS.values(), ids=STRANGERS)
def test_a_strangers_moments_are_counted_and_carried(tx, moments):
    assert omp.memory_report(tx, PARAMS).moments == moments
    assert omp.memory_report(omp.mixed_precision(tx, accumulate=2), PARAMS).moments == moments
    params, state = run(tx, PARAMS, stream(PARAMS, 3))
    grown = params | {"c": arr([1, 2])}
    actual, _ = run(tx, grown, [filled(grown, 1)], moved(state, params, tx, grown))
    expected, _ = run(tx, params, [filled(params, 1)], state)
    chex.assert_trees_all_close({key: actual[key] for key in params}, expected, rtol=1e-6)


def test_no_factor_of_a_resized_leaf_is_carried():
    tx = STRANGERS["adafactor"][0]
    params, state = run(tx, PARAMS, stream(PARAMS, 1))
    carried = moved(state, params, tx, params | {"a": jnp.ones((8, 32))})
    assert not any(x.any() for x in (carried[0].v_row["a"], carried[0].v_col["a"]))


def test_a_flat_state_is_carried_only_to_the_same_parameters():
    tx = optax.flatten(optax.trace(0.9))
    params, state = run(tx, PARAMS, stream(PARAMS, 1))
    assert_same_bits(moved(state, params, tx), state)
    with pytest.warns(UserWarning, match="starts afresh"):
        assert not moved(state, params, tx, {"z": params["a"], "b": params["b"]}).trace.any()


def test_parameters_in_a_named_tuple():
    params, tx = Velocity(arr([1, 2], bf16), arr([3], bf16)), omp.mixed_precision(optax.adam(0.1))
    params, state = run(tx, params, stream(params, 2))
    assert_same_bits(moved(state, params, tx, same_moments=True)[0], state[0])


def test_a_float_never_becomes_a_code():
    params, state = run(homemade(), PARAMS, [filled(PARAMS, 0.3)])
    with pytest.raises(ValueError, match=r"'speed/a' is float32 in old_state and int8"):
        moved(state, params, homemade(jnp.int8))


@pytest.mark.parametrize("size", [1e-6, 1e-3, 0.1, 1, 1e5])
def test_adamaxs_moments_are_not_taken_for_adams(size):
    gradients, tx = stream(PARAMS, 30, size), omp.adamw(1e-3, weight_decay=0, eps=0)
    for adamax in ADAMAXES:
        with pytest.raises(ValueError, match="could be Adamax's"):
            moved(run(adamax, PARAMS, gradients)[1], PARAMS, tx)


ADAMAXES = optax.adamax(1e-3, eps=1e-12), optax.adamax(1e-3, b2=0.92)


@pytest.mark.parametrize("b2", [0.95, 0.999])
def test_adams_moments_are_taken_if_some_gradients_are_small_and_else_once_confirmed(b2):
    adam, tx, large = optax.adam(1e-3, b2=b2), omp.adamw(1e-3), stream(PARAMS, 30, 1e5)
    _, state = run(adam, PARAMS, [x | {"b": filled(x["b"], 1e-2)} for x in large])
    assert counts(moved(state, PARAMS, tx)) == [30]
    _, state = run(adam, PARAMS, large)
    with pytest.raises(ValueError, match="same_moments=True"):
        moved(state, PARAMS, tx)
    assert counts(moved(state, PARAMS, tx, same_moments=True)) == [30]
    assert counts(moved(adam.init(PARAMS), PARAMS, tx)) == [0]


def after_100_steps(tx):
    return optax.tree.set(run(tx, PARAMS, stream(PARAMS, 1))[1], count=jnp.array(100))


def counts(state):
    return [int(x) for _, x in optax.tree.get_all_with_path(state, "count")]


@pytest.mark.parametrize("adam", [omp.adamw, optax.adamw])
def test_a_new_group_warms_up_and_the_old_leaves_go_on(adam):
    grown = PARAMS | {"c": arr([1])}
    tx = optax.partition(
        {"new": adam(WARM_UP), "old": adam(WARM_UP)}, dict(a="old", b="old", c="new")
    )
    state = moved(after_100_steps(adam(WARM_UP)), PARAMS, tx, grown, same_moments=True)
    assert counts(state) == [0, 0, 100, 100]


def test_a_new_link_warms_up_wherever_it_stands():
    old, link = omp.adamw(WARM_UP), optax.scale_by_schedule(WARM_UP)
    state = after_100_steps(old)
    assert counts(moved(state, PARAMS, optax.chain(old, link))) == [100, 100, 0]
    assert counts(moved(state, PARAMS, optax.chain(link, old))) == [0, 100, 100]
    assert counts(moved(state, PARAMS, omp.muon(WARM_UP))) == [100, 100, 100]


def test_a_group_that_shows_no_leaves_is_not_guessed_at():
    tx = optax.partition({"all": optax.sgd(WARM_UP)}, lambda _: "all")
    with pytest.warns(UserWarning, match="new group 'all'"):
        assert counts(moved(after_100_steps(optax.sgd(WARM_UP)), PARAMS, tx)) == [0]


def test_a_window_moves_between_plain_and_weighted_only_when_closed():
    plain, weighted = (
        omp.mixed_precision(optax.sgd(1.0), accumulate=2, weighted=w) for w in (False, True)
    )
    with pytest.raises(ValueError, match="close_window"):
        moved(run(plain, PARAMS, stream(PARAMS, 1))[1], PARAMS, weighted)
    assert (
        moved(run(plain, PARAMS, stream(PARAMS, 2))[1], PARAMS, weighted).window_state.window_calls
        == 0
    )


def test_one_path_twice_under_a_mask_is_refused():
    params = {"a": {"b": arr([1], bf16)}, "a/b": arr([2], bf16)}
    tx = optax.masked(omp.fp32_master(optax.sgd(0.1)), {"a": False, "a/b": True})
    for read in (omp.master_params, lambda state, params: moved(state, params, tx)):
        with pytest.raises(ValueError, match="Two leaves have the path 'a/b'"):
            read(tx.init(params), params)
    unmasked = omp.fp32_master(optax.sgd(0.1)).init(params)
    assert_same_bits(omp.master_params(unmasked, params), omp.cast(params, f32))


def test_flax_float8_scales_beside_the_parameters():
    params = {"params": {"w": arr([1], bf16)}, "_overwrite_with_gradient": {"scale": arr([2])}}
    tx = omp.mixed_precision(optax.chain(optax.sgd(2.0**-10), omp.track_ema(0.0)))
    state = TrainState.create(apply_fn=None, params=params, tx=tx).apply_gradients(grads=params)
    expected = params | {"params": {"w": arr([1 - 2**-10])}}
    assert_same_bits(omp.master_params(state, state.params), expected)
    assert_same_bits(omp.ema_params(state, state.params), expected)
    loaded, state = omp.with_master_params(state, state.params, filled(expected, 1.001))
    assert omp.master_params(state, loaded)["params"]["w"] == arr([1.001])
    assert omp.last_overflow(state, loaded) == []


def test_a_state_on_the_host():
    params = omp.cast(PARAMS, bf16)
    tx = omp.mixed_precision(optax.chain(omp.muon(), omp.track_ema(0.5)), accumulate=2)
    params, state = run(tx, params, stream(params, 2))
    host = jax.device_put(state, params["a"].sharding.with_memory_kind("pinned_host"))
    for read in (
        omp.master_params,
        omp.ema_params,
        lambda s, p: moved(s, p, tx),
        lambda s, _: omp.stats(s),
    ):
        assert_same_bits(read(host, params), read(state, params))
    omp.check(host, params)


@pytest.mark.parametrize(
    "read",
    [
        omp.stats,
        lambda state: omp.scale_loss(1.0, state),
        lambda state: omp.keep_if_skipped(state, arr(1), arr(0)),
    ],
)
def test_nothing_computes_in_the_hosts_memory(read):
    """A CPU would, but a GPU's compiler refuses."""
    inner = optax.chain(omp.clip_by_global_norm(1), optax.sgd(1.0))
    tx = omp.mixed_precision(inner, loss_scale=omp.dynamic_loss_scale(), accumulate=2)
    host = jax.device_put(tx.init(PARAMS), PARAMS["a"].sharding.with_memory_kind("pinned_host"))
    program = jax.make_jaxpr(read)(host).jaxpr
    readers = {
        x.primitive.name for x in program.eqns if {*map(id, x.invars)} & {*map(id, program.invars)}
    }
    assert readers == {"device_put"}


@pytest.mark.parametrize("master", ["full", "remainder", "stochastic"])
@pytest.mark.parametrize("inner", [optax.adam(0.1), omp.adamw(0.1), omp.muon()])
def test_a_state_saved_in_16_bits_is_refused_with_a_remedy_that_works(inner, master):
    params, tx = omp.cast(PARAMS, bf16), omp.mixed_precision(inner, master=master)
    state = tx.init(params)
    narrowed = omp.cast(state, bf16)
    with pytest.raises(ValueError, match=r"cast_like|not made with master"):
        jax.eval_shape(tx.update, params, narrowed, params)
    assert_same_bits(optax.tree.cast_like(narrowed, state), state)


@pytest.mark.parametrize(
    "tx", [omp.adamw(0.1), omp.muon(), omp.track_ema(0.9), omp.dynamic_loss_scale()]
)
def test_a_bare_link_refuses_a_narrowed_state(tx):
    with pytest.raises(ValueError, match="bfloat16"):
        jax.eval_shape(tx.update, PARAMS, omp.cast(tx.init(PARAMS), bf16), PARAMS)


def test_remainders_restored_as_masters_are_noticed():
    params, tx = omp.cast(PARAMS, bf16), omp.mixed_precision(optax.sgd(0.1), master="remainder")
    params, state = run(tx, params, stream(params, 1))
    as_orbax_would = optax.tree.cast_like(state, omp.mixed_precision(optax.sgd(0.1)).init(params))
    with pytest.raises(ValueError, match="restored as 'full'"):
        omp.check(as_orbax_would, params)


def test_cast_leaves_settings_alone():
    model = omp.cast({"dropout": eqx.nn.Dropout(0.1), "eps": 1e-8, "w": jnp.ones(1)}, jnp.float16)
    assert (model["dropout"].p, model["eps"], model["w"].dtype) == (0.1, 1e-8, jnp.float16)


def test_odd_names_and_sizes():
    tx = omp.mixed_precision(omp.adamw(0.1, moments="int8", pack_below=2), master="stochastic")
    params = {"\ud800": arr([1, 1], bf16), "<packed>": arr([1], bf16)}
    updates, _ = tx.update(params, tx.init(params), params)
    chex.assert_trees_all_close(updates, filled(omp.cast(params, f32), -0.1), atol=0.02)
    with pytest.raises(ValueError, match="Rename that leaf"):
        tx.init({"<packed>": arr([1, 1])})
    long, sgd = (
        jax.ShapeDtypeStruct((2**32 + 5,), bf16),
        omp.mixed_precision(optax.sgd(0.1), master="stochastic"),
    )
    assert (
        jax.eval_shape(sgd.update, long, jax.eval_shape(sgd.init, long), long)[0].shape
        == long.shape
    )


def test_inner_state_serves_schedule_free_evaluation():
    plain = optax.contrib.schedule_free_adamw(0.1)
    narrow = omp.cast(PARAMS, bf16)
    wide, expected = run(plain, omp.cast(narrow, f32), stream(PARAMS, 3))
    params, state = run(omp.mixed_precision(plain), narrow, stream(PARAMS, 3))
    evaluate = optax.contrib.schedule_free_eval_params
    actual = evaluate(omp.inner_state(state), omp.master_params(state, params))
    chex.assert_trees_all_close(actual, evaluate(expected, wide), atol=1e-5)
    with pytest.raises(ValueError, match="has 0"):
        omp.inner_state(expected)
