"""The trees that the benchmarks step."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Shapes = dict[str, tuple[int, ...]]


def size(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))


def gpt(vocabulary: int = 32000, blocks: int = 6, width: int = 512) -> Shapes:
    """35.4M parameters by default."""
    shapes: Shapes = {"embed": (vocabulary, width), "positions": (256, width)}
    matrices = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    vectors = [(factor * width,) for factor in (1, 1, 3, 1, 4, 1)]
    for block in range(blocks):
        shapes |= {f"block{block}_{i}": shape for i, shape in enumerate(matrices + vectors)}
    return shapes


def many(leaves: int = 1000) -> Shapes:
    """Leaves of 64, 128, ... 4096 elements."""
    return {f"leaf{i:05}": (64 << i % 7,) for i in range(leaves)}


def gpt2_block() -> Shapes:
    return {"qkv": (768, 2304), "out": (768, 768), "up": (768, 3072), "down": (3072, 768)}


def hidden_matrices(layers: int, width: int) -> Shapes:
    """The matrices of GPT-2's blocks, at another width."""
    block = {name: tuple(n * width // 768 for n in shape) for name, shape in gpt2_block().items()}
    return {f"{layer}_{name}": shape for layer in range(layers) for name, shape in block.items()}


def abstract(shapes: Shapes, dtype: Any) -> dict[str, jax.ShapeDtypeStruct]:
    return {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape in shapes.items()}


def normal(shapes: Shapes, deviation: float, dtype: Any, seed: int) -> dict[str, jax.Array]:
    rng = np.random.default_rng(seed)
    return {
        name: jnp.asarray((rng.standard_normal(shape, np.float32) * deviation).astype(dtype))
        for name, shape in shapes.items()
    }
