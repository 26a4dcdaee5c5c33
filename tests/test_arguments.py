"""Mistakes raise errors that name the cause and the remedy."""

import jax
import jax.numpy as jnp
import optax
import pytest

import optax_mp as omp
from tests.helpers import INF, NAN, bf16, f16, on_masters

SGD, W = optax.sgd(0.1), {"w": jnp.ones(2, bf16)}
WRAPPED, DYNAMIC = omp.mixed_precision(SGD), omp.dynamic_loss_scale()


def update(tx, grads=W, params=W, made_by=None, made_for=W):
    return jax.eval_shape(tx.update, grads, (made_by or tx).init(made_for), params)


def injected(factory, *args, **kwargs):
    return optax.inject_hyperparams(factory)(*args, **kwargs)


@pytest.mark.parametrize("scale", [0, -1.0, INF, NAN, 1e39])
@pytest.mark.parametrize("factory", [omp.static_loss_scale, omp.dynamic_loss_scale])
def test_bad_scale(factory, scale):
    with pytest.raises(ValueError, match="scale must be positive and finite"):
        factory(scale)


@pytest.mark.parametrize("limit", [-1, NAN])
@pytest.mark.parametrize(
    "factory",
    [omp.clip_by_global_norm, omp.clip_by_leaf_norm, omp.clip_by_value, omp.clip_adaptive],
)
def test_bad_limit(factory, limit):
    with pytest.raises(ValueError, match="must be zero or positive"):
        factory(limit)


@pytest.mark.parametrize(
    "tx", [WRAPPED, omp.fp32_master(SGD), omp.adamw(0.1), omp.muon(), omp.clip_adaptive(0.1)]
)
def test_missing_params(tx):
    with pytest.raises(ValueError, match=r"update\(grads, state, params\)"):
        update(tx, params=None)


VALUE_ERRORS = {
    "min_scale <= initial_scale <= max_scale": lambda: omp.dynamic_loss_scale(
        8, min_scale=16, max_scale=4
    ),
    "growth_factor": lambda: omp.dynamic_loss_scale(growth_factor=0.5),
    "backoff_factor": lambda: omp.dynamic_loss_scale(backoff_factor=2),
    "growth_interval": lambda: omp.dynamic_loss_scale(growth_interval=2.5),
    "hysteresis": lambda: omp.dynamic_loss_scale(hysteresis=0),
    "on_overflow.*'zeros', 'nan'": lambda: omp.dynamic_loss_scale(on_overflow="skip"),
    "b2": lambda: omp.adamw(0.1, b2=1.0),
    "learning_rate": lambda: omp.adamw(-0.1),
    "weight_decay": lambda: omp.muon(weight_decay=NAN),
    "moments": lambda: omp.adamw(0.1, moments="int4"),
    "alignment is in bytes": lambda: omp.scale_by_adam(alignment=6),
    "mu_dtype=bfloat16 can't go with": lambda: omp.adamw(0.1, mu_dtype="bfloat16", moments="int8"),
    "eps_root": lambda: omp.adamw(0.1, eps_root=-1.0),
    "kernel_order": lambda: omp.muon(kernel_order="torch"),
    r"stacked\['w'\] must be": lambda: omp.muon(stacked={"w": -1}),
    r"split\['w'\] must be": lambda: omp.muon(split={"w": (2, 0)}),
    "stacked gives 'w' the axes": lambda: omp.muon_routes(W, stacked={"w": 2}),
    "split can't cut": lambda: omp.muon_routes({"w": jnp.ones((4, 8))}, split={"w": 3}),
    "threshold": lambda: omp.clip_spikes(0),
    "master must be": lambda: omp.mixed_precision(SGD, master="none"),
    "accumulate must be": lambda: omp.mixed_precision(SGD, accumulate=0),
    "seed": lambda: omp.mixed_precision(SGD, seed=-1),
    "steps": lambda: omp.orthogonalize(steps=0),
    "table of finite triples": lambda: omp.muon(coefficients=[(1.0, 2.0)]),
    "rank 2 or more": lambda: omp.newton_schulz(jnp.ones(3)),
    "no regular expression": lambda: omp.muon(route={"(": "muon"}),
    "must be 'muon', 'adamw'": lambda: omp.muon(route={"w": "sgd"}),
    "keep.*matches no leaf": lambda: omp.cast(W, f16, keep="norm"),
    "loss_scale= instead": lambda: omp.mixed_precision(optax.chain(DYNAMIC, SGD)).init(W),
    "two loss scalers": lambda: omp.mixed_precision(
        omp.static_loss_scale(2), loss_scale=DYNAMIC
    ).init(W),
    "already keeps masters": lambda: omp.mixed_precision(omp.fp32_master(SGD)).init(W),
    "2 loss scalers.*two optimizers": lambda: omp.scale_loss(
        1.0, optax.chain(DYNAMIC, DYNAMIC).init(W)
    ),
    "'w' has 2 masters": lambda: omp.scale_loss(1.0, optax.chain(WRAPPED, WRAPPED).init(W)),
    "hyperparam_dtype": lambda: injected(omp.adamw, 0.1).init(W),
    "'w'.*eqx.apply_updates": lambda: update(WRAPPED, params={"w": jnp.ones(2)}),
    r"'w' has shape \(3,\) in the gradients": lambda: update(WRAPPED, grads={"w": jnp.ones(3)}),
    "'w' is in the parameters but not in the gradients": lambda: update(WRAPPED, grads={"w": None}),
    "master='remainder'": lambda: update(
        omp.mixed_precision(SGD, master="remainder"), made_by=WRAPPED
    ),
    "another loss_scale": lambda: update(omp.mixed_precision(SGD, accumulate=2), made_by=WRAPPED),
    "layout.*'w'": lambda: update(on_masters(omp.adamw(0.1)), made_for={"w": jnp.ones(3)}),
    "other moments": lambda: update(
        on_masters(omp.scale_by_muon(normuon=True)), made_by=omp.scale_by_muon()
    ),
    "made for 2 floating leaves": lambda: update(DYNAMIC, made_for=[1.0, 2.0]),
    "in masters": lambda: omp.with_master_params(WRAPPED.init(W), W, {"w": jnp.ones(3)}),
    "state was made for": lambda: omp.master_params(WRAPPED.init(W), {"v": W["w"]}),
}
TYPE_ERRORS = {
    "static_loss_scale": lambda: omp.mixed_precision(SGD, loss_scale=1024.0),
    "loss_scale must be": lambda: omp.mixed_precision(SGD, loss_scale=optax.chain(DYNAMIC, SGD)),
    "Call the factory": lambda: omp.fp32_master(omp.adamw),
    "max_norm must be a number": lambda: omp.clip_by_global_norm("1"),
    "not the parameters": lambda: omp.scale_loss(1.0, W),
    "holds none": lambda: omp.stats((jnp.ones(2), jnp.ones(2))),
    "auxiliary": lambda: omp.scale_gradient((1.0, {}), WRAPPED.init(W)),
    "its own state": lambda: update(WRAPPED, made_by=SGD),
    "floating dtype": lambda: omp.cast(W, jnp.int8),
    "below 16 bits": lambda: WRAPPED.init(jnp.ones(2, jnp.float8_e4m3fn)),
    r"static_args=\('steps'": lambda: update(injected(omp.orthogonalize, steps=3)),
    r"static_args=\('alignment'": lambda: update(
        injected(omp.scale_by_adam, alignment=8), made_for=1.0
    ),
}


@pytest.mark.parametrize("message", [*VALUE_ERRORS, *TYPE_ERRORS])
def test_mistake(message):
    with pytest.raises(ValueError if message in VALUE_ERRORS else TypeError, match=message):
        (VALUE_ERRORS | TYPE_ERRORS)[message]()


@pytest.mark.parametrize(
    ("links", "message"),
    [
        ((WRAPPED, optax.scale(0.5)), "A transformation follows"),
        (
            (optax.chain(DYNAMIC, omp.fp32_master(SGD)), optax.scale(0.5)),
            "A transformation follows",
        ),
        ((omp.clip_by_value(1), DYNAMIC, WRAPPED), "still scaled"),
        ((optax.named_chain(("z", WRAPPED), ("a", optax.scale(0.5))),), "A transformation follows"),
        ((optax.named_chain(("z", omp.clip_by_value(1)), ("a", DYNAMIC)),), "still scaled"),
        ((omp.clip_spikes(), omp.mixed_precision(SGD, loss_scale=DYNAMIC)), "still scaled"),
    ],
)
def test_links_out_of_order(links, message):
    with pytest.raises(ValueError, match=message):
        omp.scale_gradient(1.0, optax.chain(*links).init(W))
