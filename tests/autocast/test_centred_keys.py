"""Keys with a large common part, under masks and biases."""

import jax
import jax.numpy as jnp
import pytest

import optax_mp as omp
from tests.helpers import assert_same_bits, distance, rounding_jit
from tests.slicing.attentions import ATTENTIONS, DATA, LOWEST, PARAMS, by_einsum, loss_of

SHIFTED = PARAMS | {"k": PARAMS["k"] + 100}
PADDED = {
    "a select": ATTENTIONS["nnx"][0],
    "an addition": by_einsum(lambda x, on: x + jnp.where(on["right"], 0, LOWEST)[:, None, None]),
}
CENTRED = PADDED | {
    "zeros": by_einsum(lambda x, _: x + jnp.zeros(x.shape[-2:])),
    "a learned bias": ATTENTIONS["a learned bias"][0],
}


@pytest.mark.parametrize("name", CENTRED)
def test_the_common_part_costs_no_accuracy(name):
    """Rounded as they are, such keys are a quarter off, and the gradient with them."""
    loss = loss_of(CENTRED[name])
    exact = jax.jit(jax.grad(loss))(SHIFTED, DATA)
    assert distance(rounding_jit(jax.grad(omp.autocast(loss)))(SHIFTED, DATA), exact) < 0.02


@pytest.mark.parametrize("attend", [*PADDED.values(), ATTENTIONS["documents"][0]])
def test_a_hidden_key_changes_no_bit(attend):
    run = rounding_jit(omp.autocast(attend))
    q, k, v = (jnp.asarray(SHIFTED[x]) for x in "qkv")
    first, second = (run(q, keys, v, DATA)[0, :100] for keys in (k, k.at[0, 100:].multiply(50)))
    assert_same_bits(first, second)
