"""A model's weights in Hugging Face's files, read a tensor at a time."""

import json
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from examples.llama import model
from examples.llama.model import Config

INDEX = "model.safetensors.index.json"
_HEAD, _TABLE = "lm_head.weight", "model.embed_tokens.weight"
_AGAIN = "Download or save the model again."


def saved_name(name: str, layer: int | None) -> str:
    if layer is not None:
        return f"model.layers.{layer}.{name.removeprefix(model.LAYERS)}"
    return name if name.startswith("lm_head") else f"model.{name}"


def _with_prefix(key: str) -> str:
    """A model that was saved without its head has none."""
    return key if key.startswith(("model.", "lm_head")) else f"model.{key}"


def layers_of(config: Config, name: str) -> list[int | None]:
    return [*range(config.num_hidden_layers)] if name.startswith(model.LAYERS) else [None]


def _shards(folder: Path) -> list[Path]:
    """The files that transformers would load."""
    if (whole := folder / "model.safetensors").exists():
        return [whole]
    return [folder / x for x in {*json.loads((folder / INDEX).read_bytes())["weight_map"].values()}]


class Reader:
    """It checks at once that the files have each weight of the config, and no other.

    Attributes:
        config: The given one, but untied if the files have a head of their own, as in transformers.
    """

    def __init__(self, folder: Path, config: Config) -> None:
        self.config, self._files, found = config, {}, {}
        try:
            for path in _shards(folder):
                with safe_open(path, "numpy") as file:
                    shapes = {x: tuple(file.get_slice(x).get_shape()) for x in file.offset_keys()}
                found |= {_with_prefix(key): shape for key, shape in shapes.items()}
                self._files |= {_with_prefix(key): (path, key) for key in shapes}
        except (SafetensorError, OSError, ValueError) as error:
            raise SystemExit(f"Can't read the weights in {folder}: {error}. {_AGAIN}") from None
        if config.tie_word_embeddings and _HEAD in found and _TABLE not in found:
            found[_TABLE], self._files[_TABLE] = found.pop(_HEAD), self._files[_HEAD]
        if found.keys() >= {_HEAD, _TABLE}:
            head, table = (self.fetch(f"{x}.weight", None) for x in ("lm_head", "embed_tokens"))
            is_tied = config.tie_word_embeddings and np.array_equal(head, table)
            self.config = config._replace(tie_word_embeddings=is_tied)
        for name, shape in model.shapes(self.config).items():
            for layer in layers_of(config, name):
                key, wanted = saved_name(name, layer), shape if layer is None else shape[1:]
                if found.pop(key, None) != wanted:
                    raise SystemExit(f"{folder} has no {key} of shape {wanted}. {_AGAIN}")
        # Some files repeat a tied head, and old ones have the rotary rates.
        if extra := [key for key in found if not key.endswith((_HEAD, "inv_freq"))]:
            raise SystemExit(f"{folder} has {extra[0]}, which its config has no use for. {_AGAIN}")

    def fetch(self, name: str, layer: int | None) -> np.ndarray:
        path, key = self._files[saved_name(name, layer)]
        with safe_open(path, "numpy") as file:
            return file.get_tensor(key)

    def read(self, dtype: Any = None) -> model.Weights:
        """In `dtype`, or as they were saved. Only one tensor at a time is in any other."""
        weights = {}
        for name, shape in model.shapes(self.config).items():
            tensors = (self.fetch(name, layer) for layer in layers_of(self.config, name))
            stack = np.stack([x.astype(dtype or x.dtype) for x in tensors])
            weights[name] = jnp.asarray(stack.reshape(shape))
        return weights
