"""The remedies for a loss that has no scan: checkpoints around its layers, and smaller blocks."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_mp as omp
from optax_mp._programs.graph import Call
from optax_mp._train_step import checkpoints, loops, segments, strategies
from tests.helpers import bf16

SGD = omp.mixed_precision(optax.sgd(1.0))


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, x):
        mask = nn.make_causal_mask(x[..., 0])
        for _ in range(6):
            x += nn.SelfAttention(2)(nn.LayerNorm()(x), mask)
            hidden = nn.Dropout(0.1, deterministic=False)(nn.gelu(nn.Dense(128)(x)))
            x += nn.Dense(32)(hidden)
        return x


def transformer_loss(params, x):
    return jnp.mean(Transformer().apply(params, x, rngs=jax.random.key(2)) ** 2)


@pytest.fixture(scope="module")
def arguments():
    x = jax.random.normal(jax.random.key(0), (2, 32, 32))
    return jax.jit(Transformer().init)(jax.random.key(1), x), x


def test_checkpoints_change_no_number_and_add_less_than_a_forward_pass(arguments):
    both = transformer_loss, checkpoints.checkpointed(transformer_loss)
    chex.assert_trees_all_close(*(jax.jit(jax.grad(x))(*arguments) for x in both), atol=1e-4)
    plain, ours = (len(omp.precision_report(jax.grad(x), *arguments).products) for x in both)
    forward = len(omp.precision_report(transformer_loss, *arguments).products)
    assert forward / 2 < ours - plain < forward


def test_only_the_residual_stream_crosses_a_cut_and_each_attention_is_still_fused(arguments):
    found = segments.of_unrolled_layers(Call(jax.make_jaxpr(transformer_loss)(*arguments)))
    assert len(found) > 2
    assert {tuple(x.shape for x in each.results) for each in found} == {((2, 32, 32),)}
    calls = []

    def kernel(*args, **options):
        calls.append(options.get("is_causal"))
        return jax.nn.dot_product_attention(*args, **options)

    fn = omp.autocast(checkpoints.checkpointed(transformer_loss), attention=kernel)
    jax.eval_shape(fn, *arguments)
    assert calls == 6 * [True]


def test_batch_statistics_hinder_no_cut():
    def loss(kernels, x):
        means = []
        for kernel in kernels:
            x = jnp.tanh(x @ kernel)
            means.append(x.mean(0))
        return x.sum(), means

    program = jax.make_jaxpr(loss)([jnp.eye(16)] * 16, jnp.ones((512, 16)))
    assert len(segments.of_unrolled_layers(Call(program))) >= 3


@pytest.mark.parametrize(("hidden", "first"), [(256, "checkpoint"), (16, "blockwise")])
def test_blocks_come_first_for_logits_but_not_for_large_layers(hidden, first):
    def loss(up, down, head, x):
        for _ in range(8):
            x += jnp.tanh(x @ up) @ down
        return jax.nn.logsumexp(x @ head, -1).mean()

    shapes = (16, hidden), (hidden, 16), (16, 256), (512, 16)
    call = Call(jax.make_jaxpr(loss)(*map(jnp.ones, shapes)))
    builder = strategies.StepBuilder(loss, loops.Loop(SGD, False), False, None, {}, bf16, 2**16)
    assert builder.candidates(call, has_a_host=False)[:2] == [(), (first,)]


def test_smaller_blocks_come_before_a_refusal(on_a_cpu):
    def loss(params, x, visible):
        query, key, value = ((x @ w).reshape(1, 2048, 4, 16) for w in params)
        mask = visible[None, None, None]
        return jnp.mean(jax.nn.dot_product_attention(query, key, value, mask=mask) ** 2)

    started = omp.cast_and_init(SGD, [jnp.eye(64)] * 3, bf16)
    arguments = *started, np.ones((2048, 64), np.float32), np.ones(2048, bool)
    assert omp.train_step(loss, SGD, max_memory=20e6).plan(*arguments).peak_bytes < 20e6
