"""Every optimizer of optax's gives inside the wrapper what it gives in float32, or is refused."""

import functools
import inspect

import chex
import jax
import jax.numpy as jnp
import optax
import pytest
from optax import contrib

import optax_mp as omp
from tests.helpers import NAN, apply, bf16, f32, filled, random_tree

PARAMS = random_tree({"kernel": (3, 4)}, bf16)
SGD = optax.sgd(0.1)
REFUSED = {"lookahead": "Put it outside", "dpsgd": "Aggregate them outside"}
SPECIAL = {
    "lookahead": lambda: optax.lookahead(SGD, 2, 0.5),
    "dpsgd": lambda: contrib.dpsgd(0.1, 1.0, 0.1, key=0),
    "noisy_sgd": lambda: optax.noisy_sgd(0.1, key=0),
    "mechanize": lambda: contrib.mechanize(optax.adam(0.1), s_init=0.1),
    "sam": lambda: contrib.sam(SGD, optax.sgd(0.01)),
    "sam-opaque": lambda: contrib.sam(SGD, optax.sgd(0.01), opaque_mode=True),
    "schedule_free": lambda: contrib.schedule_free(SGD, 0.1),
    "split_real_and_imaginary": lambda: contrib.split_real_and_imaginary(optax.adam(0.1)),
    "reduce_on_plateau": lambda: optax.chain(SGD, contrib.reduce_on_plateau(patience=1)),
    "backtracking": lambda: optax.chain(SGD, optax.scale_by_backtracking_linesearch(5)),
}


def optimizers():
    """Found by their signatures, so that one which optax adds joins the test."""
    found = {}
    for module in (optax, contrib):
        for name, factory in inspect.getmembers(module, inspect.isfunction):
            signature = inspect.signature(factory)
            is_alias = module is contrib or factory.__module__.endswith(("alias", "lookahead"))
            is_part = name.startswith(("scale_by", "normalize", "differentially"))
            if is_alias and not is_part and "GradientTrans" in str(signature.return_annotation):
                rate = {"learning_rate": 0.05} if "learning_rate" in signature.parameters else {}
                found[name if name not in found else f"contrib.{name}"] = functools.partial(
                    factory, **rate
                )
    return found | SPECIAL


def loss(params):
    return jnp.sum((params["kernel"].astype(f32) - 0.5) ** 4) / 12


def arguments(name, masters):
    value, search = dict(value=loss(masters)), dict(grad=jax.grad(loss)(masters), value_fn=loss)
    return {
        **dict.fromkeys(["polyak_sgd", "momo", "momo_adam", "reduce_on_plateau"], value),
        **dict.fromkeys(["lbfgs", "backtracking"], value | search),
        "sam-opaque": dict(grad_fn=lambda p, _: jax.grad(loss)(p)),
        "sophia": dict(obj_fn=loss),
    }.get(name, {})


def test_the_search_finds_them():
    assert {"adam", "lbfgs", "prodigy", "sophia", "muon"} < optimizers().keys()


@pytest.mark.filterwarnings("ignore:`optimistic_adam` is deprecated")
@pytest.mark.parametrize("name", optimizers())
def test_inside_the_wrapper_as_in_float32(name):
    plain = optimizers()[name]()
    wrapped = omp.mixed_precision(plain, loss_scale=omp.static_loss_scale(4))
    if name in REFUSED:
        with pytest.raises(ValueError, match=REFUSED[name]):
            wrapped.init(PARAMS)
        return

    @jax.jit
    def plain_step(params, state):
        return apply(plain, params, state, jax.grad(loss)(params), **arguments(name, params))

    @jax.jit
    def wrapped_step(params, state, spoil):
        masters = optax.tree.scale(spoil, omp.master_params(state, params))
        grads = jax.grad(lambda p: omp.scale_loss(loss(p), state))(masters)
        return apply(wrapped, params, state, grads, **arguments(name, masters))

    expected = omp.cast(PARAMS, f32), plain.init(omp.cast(PARAMS, f32))
    actual = PARAMS, wrapped.init(PARAMS)
    for spoil in (1.0, NAN, 1.0, 1.0, 1.0):
        actual = wrapped_step(*actual, spoil)
        expected = plain_step(*expected) if spoil == 1 else expected
    assert omp.stats(actual[1])["skipped_total"] == 1
    assert not jnp.array_equal(expected[0]["kernel"], PARAMS["kernel"])
    masters = omp.master_params(actual[1], actual[0])
    chex.assert_trees_all_close(masters, expected[0], rtol=1e-4, atol=1e-6)


def test_the_way_round_for_lookahead():
    params = optax.LookaheadParams.init_synced(omp.cast(PARAMS, f32))
    tx, plain = (optax.lookahead(fast, 2, 0.5) for fast in (omp.mixed_precision(SGD), SGD))
    ends = []
    for optimizer in (tx, plain):
        carry = params, optimizer.init(params)
        for _ in range(2):
            carry = apply(optimizer, *carry, filled(PARAMS if optimizer is tx else params.fast, 1))
        ends.append(carry[0])
    chex.assert_trees_all_close(*ends)


def test_the_way_round_for_dpsgd():
    aggregate = contrib.differentially_private_aggregate(1.0, 0.1, key=0)
    tx, plain = (
        optax.chain(aggregate, omp.mixed_precision(SGD)),
        contrib.dpsgd(0.1, 1.0, 0.1, key=0),
    )
    each, wide = random_tree({"kernel": (5, 3, 4)}), omp.cast(PARAMS, f32)
    params, state = apply(tx, PARAMS, tx.init(PARAMS), each)
    expected, _ = apply(plain, wide, plain.init(wide), each)
    chex.assert_trees_all_close(omp.master_params(state, params), expected, rtol=1e-6)
