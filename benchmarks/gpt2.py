"""Reading a GPT-2 checkpoint, in Hugging Face's format, into the examples' model."""

import json
from pathlib import Path

import jax
import numpy as np
from flax import nnx
from safetensors.numpy import load_file

from examples import model

_NAMES = {
    "embed": "wte",
    "embed_positions": "wpe",
    "blocks": "h",
    "norm": "ln_f",
    "norm1": "ln_1",
    "norm2": "ln_2",
    "up": "mlp.c_fc",
    "down": "mlp.c_proj",
    "out": "c_proj",
    "embedding": "weight",
    "kernel": "weight",
    "scale": "weight",
}
_THIRDS = ("query", "key", "value")  # the parts of c_attn


def load(folder: Path) -> tuple[model.Size, nnx.State]:
    """The model's size, and its float32 weights."""
    config = json.loads((folder / "config.json").read_text())
    keys = "vocab_size", "n_positions", "n_embd", "n_head", "n_layer"
    size = model.Size(*(config[key] for key in keys))
    saved = load_file(folder / "model.safetensors")
    saved = {key.removeprefix("transformer."): x for key, x in saved.items()}

    def fetch(path: tuple, like: jax.ShapeDtypeStruct) -> jax.Array:
        names = jax.tree_util.keystr(path[:-1], simple=True, separator="/").split("/")
        x = saved[".".join("c_attn" if n in _THIRDS else _NAMES.get(n, n) for n in names)]
        if names[-2] in _THIRDS:
            x = np.split(x, 3, axis=-1)[_THIRDS.index(names[-2])]
        return jax.numpy.asarray(x.reshape(like.shape), like.dtype)

    return size, jax.tree.map_with_path(fetch, jax.eval_shape(lambda: model.initial_params(size)))
