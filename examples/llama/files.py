"""A Llama's weights in Hugging Face's files, read and written a tensor or a layer at a time."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from examples.llama import model
from examples.llama.config import Config

_INDEX = "model.safetensors.index.json"
_FOR_CHAT = "tokenizer*", "special_tokens_map.json", "generation_config.json", "chat_template.*"
_AGAIN = "Download or save the model again."

Fetch = Callable[[str, int | None], np.ndarray]  # a weight by its name and, in a stack, its layer


def saved_name(name: str, layer: int | None) -> str:
    if layer is not None:
        return f"model.layers.{layer}.{name.removeprefix(model.LAYERS)}"
    return name if name.startswith("lm_head") else f"model.{name}"


def _layers_of(config: Config, name: str) -> list[int | None]:
    return [*range(config.num_hidden_layers)] if name.startswith(model.LAYERS) else [None]


class Reader:
    """It checks at once that the files have each weight of the config, and no other."""

    def __init__(self, folder: Path, config: Config) -> None:
        self._config, self._files, found = config, {}, {}
        for path in sorted(folder.glob("model*.safetensors")):
            try:
                with safe_open(path, "numpy") as file:
                    shapes = {
                        key: tuple(file.get_slice(key).get_shape()) for key in file.offset_keys()
                    }
            except (SafetensorError, OSError) as error:
                raise SystemExit(f"{path} is damaged: {error}. {_AGAIN}") from None
            if twice := shapes.keys() & found.keys():
                raise SystemExit(f"{folder} has {min(twice)} in two files. Remove the stale one.")
            found |= shapes
            self._files |= dict.fromkeys(shapes, path)
        for name, shape in model.shapes(config).items():
            for layer in _layers_of(config, name):
                key, wanted = saved_name(name, layer), shape if layer is None else shape[1:]
                if found.pop(key, None) != wanted:
                    raise SystemExit(f"{folder} has no {key} of shape {wanted}. {_AGAIN}")
        # Some files repeat a tied head, and old ones have the rotary rates.
        if extra := [key for key in found if not key.endswith(("lm_head.weight", "inv_freq"))]:
            raise SystemExit(f"{folder} has {extra[0]}, which its config has no use for. {_AGAIN}")

    def fetch(self, name: str, layer: int | None) -> np.ndarray:
        key = saved_name(name, layer)
        with safe_open(self._files[key], "numpy") as file:
            return file.get_tensor(key)

    def read(self, dtype: Any = None) -> model.Weights:
        """In `dtype`, or as they were saved. Only one tensor at a time is in any other."""
        weights = {}
        for name, shape in model.shapes(self._config).items():
            tensors = (self.fetch(name, layer) for layer in _layers_of(self._config, name))
            stack = np.stack([x.astype(dtype or x.dtype) for x in tensors])
            weights[name] = jnp.asarray(stack.reshape(shape))
        return weights


def export_model(fetch: Fetch, config: Config, source: Path, folder: Path) -> None:
    """In float32, as much of a short fine-tune is less than a step of bfloat16."""
    folder.mkdir(parents=True, exist_ok=True)
    for stale in folder.glob("model*.safetensors"):
        stale.unlink()
    groups, files, size = [None, *range(config.num_hidden_layers)], {}, 0
    for number, layer in enumerate(groups, 1):
        names = [name for name in model.shapes(config) if layer in _layers_of(config, name)]
        tensors = {
            saved_name(x, layer): np.ascontiguousarray(fetch(x, layer), np.float32) for x in names
        }
        file = f"model-{number:05}-of-{len(groups):05}.safetensors"
        save_file(tensors, folder / file, {"format": "pt"})
        files |= dict.fromkeys(tensors, file)
        size += sum(x.nbytes for x in tensors.values())
    (folder / _INDEX).write_text(
        json.dumps({"metadata": {"total_size": size}, "weight_map": files})
    )
    saved = json.loads((source / "config.json").read_bytes())
    saved |= {
        "dtype": "float32",
        "torch_dtype": "float32",
    }  # or it would be rounded as it is loaded
    (folder / "config.json").write_text(json.dumps(saved, indent=2))
    for path in (path for pattern in _FOR_CHAT for path in source.glob(pattern)):
        shutil.copyfile(path, folder / path.name)


def export_adapters(adapters: model.Weights, base_name: str, rank: int, folder: Path) -> None:
    """Under PEFT's names."""
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {
        f"base_model.model.{saved_name(name, layer)}": np.ascontiguousarray(x)
        for name, stack in adapters.items()
        for layer, x in enumerate(np.asarray(stack))
    }
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    saved = dict(peft_type="LORA", task_type="CAUSAL_LM", base_model_name_or_path=base_name)
    saved |= dict(r=rank, lora_alpha=rank, target_modules=model.ADAPTED)
    (folder / "adapter_config.json").write_text(json.dumps(saved, indent=2))


def with_adapters(reader: Reader, adapters: model.Weights) -> Fetch:
    """The saved weights, with all their bits, plus the adapters' changes."""

    def fetch(name: str, layer: int | None) -> np.ndarray:
        weight = reader.fetch(name, layer).astype(np.float32)
        down, up = (adapters.get(name.replace(".weight", f".lora_{half}.weight")) for half in "AB")
        return weight if down is None else weight + np.asarray(up[layer]) @ np.asarray(down[layer])

    return fetch
