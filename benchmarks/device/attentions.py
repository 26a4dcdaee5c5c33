"""Each way in which an attention reaches the device's kernel, against its gradient in float32."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import optax_mp as omp
from benchmarks import workloads

_LENGTH = 1024


def _packed(documents: int, **options: Any) -> Callable[[], dict[str, Any]]:
    def options_of() -> dict[str, Any]:
        numbers = jnp.arange(_LENGTH) ** 2 * jnp.array([[documents], [1]]) // _LENGTH**2
        return dict(mask=numbers[:, None, :, None] == numbers[:, None, None], **options)

    return options_of


# The number of tokens, and the options of `jax.nn.dot_product_attention`.
CASES: dict[str, tuple[int, Callable[[], dict[str, Any]]]] = {
    "packed": (_LENGTH, _packed(18, is_causal=True)),
    "packed, both ways": (_LENGTH, _packed(18)),
    "too many documents": (_LENGTH, _packed(100, is_causal=True)),
    "an odd length": (197, dict),
    "an odd length, with a mask": (197, lambda: dict(mask=jnp.arange(197)[None] % 3 > 0)),
    "lengths": (_LENGTH, lambda: dict(key_value_seq_lengths=jnp.array([0, 333], jnp.int32))),
    "ALiBi": (_LENGTH, lambda: dict(bias=0.5 * jnp.arange(_LENGTH)[None], is_causal=True)),
}


def check(name: str) -> dict[str, list[str]]:
    length, options_of = CASES[name]
    shapes = {"q": (2, length, 8, 64)} | dict.fromkeys("kv", (2, length, 2, 64))
    params = workloads.normal(shapes, 1.0, jnp.float32, 0)

    def loss(params: dict[str, jax.Array]) -> jax.Array:
        mixed = jax.nn.dot_product_attention(*(params[x] for x in "qkv"), **options_of())
        return jnp.sin(mixed).sum()

    with jax.default_matmul_precision("highest"):
        expected = jax.jit(jax.grad(loss))(params)
    actual = jax.jit(jax.grad(omp.autocast(loss, attention="auto")))(params)
    gap = np.max([np.linalg.norm(actual[x] - y) / np.linalg.norm(y) for x, y in expected.items()])
    return {"checked" if gap < 0.02 else "failed": [f"the gradient is {gap:.0e} from float32's"]}
