"""Random trees, dtypes, magnitudes, overflows and chains, against the float64 references."""

import functools

import chex
import jax
import numpy as np
import optax
from hypothesis import given, settings
from hypothesis import strategies as st

import optax_mp as omp
from tests import reference
from tests.helpers import (
    INF,
    NAN,
    arr,
    assert_same_bits,
    bf16,
    f16,
    f32,
    once,
    random_like,
    stepper,
)

CLIPPERS = {
    omp.clip_by_global_norm: reference.clip_globally,
    omp.clip_by_leaf_norm: reference.clip_leaves,
    omp.clip_by_value: reference.clip_values,
}
shapes = st.sampled_from([(), (1,), (7,), (3, 5), (2, 3, 11), (91, 91)])
chains = st.lists(st.sampled_from(list(CLIPPERS)), min_size=1, max_size=3)


def trees(*dtypes):
    leaves = st.builds(jax.ShapeDtypeStruct, shapes, st.sampled_from(dtypes))
    return st.dictionaries(st.sampled_from("abc"), leaves, min_size=1)


def clipped(chain, limit, grads):
    return functools.reduce(lambda g, link: CLIPPERS[link](g, limit), chain, reference.wide(grads))


@given(trees(bf16, f32), chains, st.integers(-33, 37), st.integers(-30, 37), st.integers(0, 99))
def test_chains_of_clippers(tree, chain, exponent, limit_exponent, seed):
    grads, limit = random_like(tree, seed, 10.0**exponent), 10.0**limit_exponent
    updates, _ = once(optax.chain(*(link(limit) for link in chain)), grads)
    chex.assert_trees_all_close(updates, clipped(chain, limit, grads), rtol=1e-5, atol=2e-38)


@settings(max_examples=8)
@given(
    trees(f16, bf16, f32),
    chains,
    st.sampled_from(["full", "remainder"]),
    st.integers(1, 3),
    st.integers(1, 3),
    st.lists(st.sampled_from([None, None, None, INF, NAN]), min_size=8, max_size=30),
)
def test_whole_runs(tree, chain, master, length, hysteresis, faults):
    params = random_like(tree, 0)
    scaler = omp.dynamic_loss_scale(16, growth_interval=3, hysteresis=hysteresis, max_scale=64)
    inner = optax.chain(*(link(0.7) for link in chain), omp.adamw(0.01))
    tx = omp.mixed_precision(inner, loss_scale=scaler, master=master, accumulate=length)
    rules = reference.Rules(
        reference.AdamW(params, 0.01),
        reference.Scaler(16, 3, hysteresis, high=64),
        functools.partial(clipped, chain, 0.7),
        length,
    )
    state = tx.init(params)
    for index, fault in enumerate(faults):
        grads = random_like(tree, index + 1, rules.scaler.scale)
        if fault is not None:
            key = sorted(tree)[index % len(tree)]
            grads[key] = grads[key].at[(-1,) * grads[key].ndim].set(fault)
        rules.step(grads)
        params, state = stepper(tx)(params, state, grads)
        stats = omp.stats(state)
        assert (stats["loss_scale"], stats["skipped_total"]) == (rules.scaler.scale, rules.skipped)
    chex.assert_trees_all_close(omp.master_params(state, params), rules.adam.weights, atol=2e-5)


@settings(max_examples=200)
@given(
    st.floats(width=32, allow_nan=False, allow_infinity=False, allow_subnormal=False),
    st.sampled_from([f16, bf16]),
    st.sampled_from(["full", "remainder"]),
)
def test_any_float32_loads_and_comes_back(value, dtype, master):
    weight = arr(0, dtype)
    state = omp.mixed_precision(optax.identity(), master=master).init(weight)
    weight, state = omp.with_master_params(state, weight, arr(value))
    assert np.isfinite(float(weight))
    if master == "full" or abs(value) < 3.396e38:  # beyond, no finite bfloat16 is near enough
        assert_same_bits(omp.master_params(state, weight), arr(value))
    if master == "full":
        largest = float(jax.numpy.finfo(dtype).max)
        assert weight == arr(np.clip(value, -largest, largest), dtype)
