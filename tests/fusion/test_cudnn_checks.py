"""What `attention="cudnn"` passes on and declines, against JAX's own checks. Nothing runs."""

import warnings

import jax
import jax.numpy as jnp
import pytest

import optax_mp as omp
from benchmarks import cudnn_stand_ins
from tests.helpers import bf16


@pytest.fixture(autouse=True)
def _an_h100():
    with cudnn_stand_ins.an_h100():
        yield


def loss(q, k, bias, **options):
    return jax.nn.dot_product_attention(q, k, k, bias, **options).astype(float).sum()


def shapes(dtype, queries=64, keys=64, size=64, key_heads=4, bias=None):
    given = (2, queries, 4, size), (2, keys, key_heads, size), bias
    return [x and jax.ShapeDtypeStruct(x, dtype) for x in given]


CASES = {
    "plain": ({}, {}),
    "causal, grouped": (dict(key_heads=2), dict(is_causal=True)),
    "odd lengths": (dict(queries=63, keys=65), {}),
    "a bias": (dict(bias=(1, 4, 64, 64)), {}),
    "a bias and odd queries": (dict(queries=63, bias=(2, 4, 63, 64)), {}),
    "a bias and odd keys": (dict(keys=63, bias=(2, 1, 64, 63)), {}),
    "a head of 20": (dict(size=20), {}),
    "a head of 256": (dict(size=256), {}),
    "a head of 264": (dict(size=264), {}),
    "a window to the left": ({}, dict(is_causal=True, local_window_size=(9, 0))),
    "a window to the right": ({}, dict(local_window_size=(9, 3))),
}


@pytest.mark.parametrize("name", CASES)
def test_it_declines_just_what_jax_refuses_but_pads_odd_lengths(name):
    sizes, options = CASES[name]
    direct = jax.grad(lambda *x: loss(*x, **options, implementation="cudnn"))
    try:
        is_supported = bool(jax.make_jaxpr(direct)(*shapes(bf16, **sizes)))
    except (NotImplementedError, ValueError):
        is_supported = "odd" in name
    ours = omp.autocast(omp.blockwise(lambda *x: loss(*x, **options), attention="cudnn"))
    with warnings.catch_warnings(record=True, action="always") as told:
        program = str(jax.make_jaxpr(jax.grad(ours))(*shapes(jnp.float32, **sizes)))
    assert ("dot_product_attention_bwd" in program) == is_supported
    assert any("without the kernel" in str(x.message) for x in told) != is_supported


def test_a_model_that_calls_cudnn_itself_works_or_is_told_how():
    arguments = shapes(bf16, bias=(1, 4, 64, 64))

    def casting(count):
        def model(*given):
            cast = [x.astype(bf16) for x in given[:count]]
            return loss(*cast, *given[count:], implementation="cudnn")

        return jax.make_jaxpr(jax.grad(omp.autocast(model)))(*arguments)

    assert "dot_product_attention_bwd" in str(casting(3))
    for count in (0, 2):
        with pytest.raises((NotImplementedError, TypeError), match="and the bias to 16 bits"):
            casting(count)
