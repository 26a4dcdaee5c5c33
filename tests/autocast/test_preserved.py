"""`preserve_dtypes`."""

import re

import chex
import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax import lax

import optax_mp as omp
from tests.autocast.test_autocast import W, X
from tests.helpers import assert_same_bits, bf16, f16, f32

CACHE, NEW = jnp.stack([X, -X]).astype(bf16), 1.001 * X[:1]
FROZEN = W.astype(bf16)


def write(layer, new):
    return lax.dynamic_update_slice(layer, new, (3, 0))


def updates_in_float32(lowered):
    operations = "dynamic-update-slice|scatter|select|concatenate|while|conditional"
    return re.findall(rf"f32\[\d,20,16\].* ({operations})\(", lowered.as_text("hlo"))


UPDATES = {
    "untouched": lambda cache, new: cache,
    "set": lambda cache, new: cache.at[:, 3].set(new),
    "where": lambda cache, new: jnp.where(jnp.arange(20)[:, None] == 3, new, cache),
    "rolled": lambda cache, new: jnp.concatenate([cache[:, 1:], jnp.stack([new, new])], 1),
    "unrolled": lambda cache, new: jnp.stack([write(layer, new) for layer in cache]),
    "vmap": jax.vmap(write, (0, None)),
    "jit": jax.jit(jax.checkpoint(lambda cache, new: cache.at[0].set(write(cache[0], new)))),
    "scan": lambda cache, new: lax.scan(lambda _, layer: (0, write(layer, new)), 0, cache)[1],
    "carry": lambda cache, new: lax.fori_loop(0, 3, lambda i, c: c.at[:, i].set(new), cache),
    "while": lambda cache, new: lax.while_loop(
        lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1].at[:, c[0]].set(new)), (0, cache)
    )[1],
    "cond": lambda cache, new: lax.cond(
        new[0, 0] < 9, lambda: cache.at[:, 3].set(new), lambda: cache
    ),
}


@pytest.mark.parametrize("update", UPDATES.values(), ids=UPDATES)
def test_a_cache_keeps_its_dtype_and_is_updated_in_16_bits(update):
    assert omp.autocast(update)(CACHE, NEW).dtype == f32
    cast = omp.autocast(update, preserve_dtypes=True)
    assert_same_bits(cast(CACHE, NEW), update(CACHE.astype(f32), NEW).astype(bf16))
    assert not updates_in_float32(jax.jit(cast).lower(CACHE, NEW))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: 1.001 * x,
        lambda x: x @ FROZEN,
        lambda x: x.at[0].add(0.001),
        lambda x: lax.fori_loop(0, 3, lambda _, x: 1.001 * x, x),
        lambda x: lax.cond(x[0, 0, 0] < 9, lambda: 1.001 * x, lambda: x),
        lambda x: jnp.concatenate([x, 1.001 * x]),
    ],
)
def test_a_computed_result_is_float32_as_before(fn):
    assert_same_bits(omp.autocast(fn, preserve_dtypes=True)(CACHE), omp.autocast(fn)(CACHE))


def test_frozen_weights_pass_through_a_gradient_step():
    def loss(adapter, frozen):
        return (X @ frozen["a"] @ frozen["b"] @ adapter).sum(), frozen

    frozen = {"a": W.astype(bf16), "b": W.astype(f16)}
    _, returned = jax.grad(omp.autocast(loss, preserve_dtypes=True), has_aux=True)(W, frozen)
    assert_same_bits(returned, frozen)


def test_without_it_the_update_is_in_float32():
    assert updates_in_float32(jax.jit(omp.autocast(UPDATES["set"])).lower(CACHE, NEW))


def test_an_nnx_cache_is_updated_in_16_bits():
    def step(cache, new):
        cache[...] = cache[...].at[:, 3].set(new)

    cache, cast = nnx.Cache(CACHE), omp.autocast(step, preserve_dtypes=True)
    assert not updates_in_float32(nnx.jit(cast).lower(cache, NEW))
    cast(cache, NEW)
    chex.assert_trees_all_equal(cache[...], CACHE.at[:, 3].set(NEW.astype(bf16)))


def test_a_constant_beyond_the_dtype_keeps_its_result_in_float32():
    masked = omp.autocast(lambda x, m: jnp.where(m, x, -1e9), preserve_dtypes=True)
    assert masked(jnp.ones(2, jnp.float16), jnp.array([True, False])).tolist() == [1, -1e9]
    assert masked(jnp.ones(2, jnp.bfloat16), jnp.array([True, False])).dtype == jnp.bfloat16
