"""Both memory tools on the models of `benchmarks.zoo`, against the plain step."""

import jax
import numpy as np
import optax
import pytest

import optax_mp as omp
from benchmarks.zoo.models import MODELS
from benchmarks.zoo.parts import Size
from tests.helpers import apply, distance, random_like, vector
from tests.slicing.test_blockwise import largest

SIZE = Size(vocabulary=2048, width=64, layers=2, head=32, batch=4, tokens=32)
TOKENS = np.random.default_rng(0).integers(0, 9, (SIZE.batch, SIZE.tokens + 1))
TX = omp.mixed_precision(optax.chain(optax.clip_by_global_norm(1e-2), optax.sgd(1e3)))


@pytest.mark.parametrize("name", MODELS)
def test_it_takes_the_plain_step(name):
    size = SIZE._replace(vocabulary=16, width=128) if name == "CLIP" else SIZE
    model, whole = MODELS[name](size), 128**2 if name == "CLIP" else 128 * size.vocabulary
    params = random_like(jax.eval_shape(model.init, jax.random.key(0)), 0, 0.2)
    in_blocks = omp.blockwise(model.loss, max_bytes=whole)

    def step_of(loss):
        return lambda params: apply(TX, params, TX.init(params), jax.grad(loss)(params, TOKENS))[0]

    assert largest(in_blocks, params, TOKENS) < whole or name == "CLIP"
    steps = omp.step_in_backward(step_of(in_blocks)), step_of(model.loss)
    assert distance(*(vector(jax.jit(step)(params)) - vector(params) for step in steps)) < 2e-5
