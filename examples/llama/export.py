"""Writing a model for transformers, or adapters for PEFT, with no harm to what is there."""

import contextlib
import json
import shutil
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from safetensors.numpy import save_file

from examples.llama import files, model
from examples.llama.model import Config

Fetch = Callable[[str, int | None], np.ndarray]  # a weight by its name and, in a stack, its layer
_OWNER = "exported_by_run.txt"


class Folder(NamedTuple):
    """A place for the exports of one `run`. No one else may have files there like `pattern`."""

    path: Path
    run: str
    pattern: str = "*"

    def check(self) -> None:
        owner = self.path / _OWNER
        is_ours = owner.exists() and owner.read_text() == self.run
        if not is_ours and (other := next(self.path.glob(self.pattern), None)):
            raise SystemExit(
                f"This run didn't write {other}, and its export would go there. Give another "
                "--output, or move those files."
            )

    @contextlib.contextmanager
    def staging(self, last: str) -> Iterator[Path]:
        """A folder whose files then move in, each at once. The one named `last` switches over."""
        self.check()
        self.path.mkdir(parents=True, exist_ok=True)
        if not (owner := self.path / _OWNER).exists() or owner.read_text() != self.run:
            owner.write_text(self.run)
        staged = self.path / f".staged-{self.run}"
        shutil.rmtree(staged, ignore_errors=True)  # of an export that was killed
        staged.mkdir()
        yield staged
        for file in sorted(filter(Path.is_file, staged.rglob("*")), key=lambda x: x.name == last):
            target = self.path / file.relative_to(staged)
            target.parent.mkdir(exist_ok=True)
            file.replace(target)
        shutil.rmtree(staged)


def _smallest(x: np.ndarray) -> np.ndarray:
    """bfloat16 if that loses no bit. Much of a short fine-tune is less than one of its steps."""
    if x.dtype.itemsize == 2:
        return np.ascontiguousarray(x)
    wide = np.ascontiguousarray(x, np.float32)
    narrow = wide.astype(jnp.bfloat16)
    return narrow if np.array_equal(narrow, wide) else wide


def generation_config(source: Path, ends: Collection[int]) -> dict[str, Any]:
    """The source's, which also stops at `ends`. A base model's doesn't know the end of a turn."""
    own, of_the_model = (source / f"{x}.json" for x in ("generation_config", "config"))
    saved = json.loads((own if own.exists() else of_the_model).read_bytes())
    saved = saved if own.exists() else {k: x for k, x in saved.items() if k.endswith("_token_id")}
    stops = [] if saved.get("eos_token_id") is None else np.ravel(saved["eos_token_id"]).tolist()
    return saved | {"eos_token_id": list(dict.fromkeys([*stops, *sorted(ends)])) or None}


def whole_model(
    fetch: Fetch,
    config: Config,
    source: Path,
    tokenizer: Any,
    folder: Folder,
    step: int,
    ends: Collection[int] = (),
) -> None:
    """The shards have the step in their names, so the last export stays whole until the index."""
    with folder.staging(files.INDEX) as staged:
        shards, size, dtypes = {}, 0, set()
        for number, layer in enumerate([None, *range(config.num_hidden_layers)]):
            names = [x for x in model.shapes(config) if layer in files.layers_of(config, x)]
            tensors = {files.saved_name(x, layer): _smallest(fetch(x, layer)) for x in names}
            shard = f"model-{folder.run}-step-{step}-{number:03}.safetensors"
            save_file(tensors, staged / shard, {"format": "pt"})
            shards |= dict.fromkeys(tensors, shard)
            size += sum(x.nbytes for x in tensors.values())
            dtypes |= {x.dtype.name for x in tensors.values()}
        dtype = dtypes.pop() if len(dtypes) == 1 else "float32"
        index = {"metadata": {"total_size": size}, "weight_map": shards}
        (staged / files.INDEX).write_text(json.dumps(index))
        saved = json.loads((source / "config.json").read_bytes())
        saved |= dict(
            dtype=dtype, torch_dtype=dtype, tie_word_embeddings=config.tie_word_embeddings
        )
        (staged / "config.json").write_text(json.dumps(saved, indent=2))
        tokenizer.save_pretrained(staged)
        generation = json.dumps(generation_config(source, ends), indent=2)
        (staged / "generation_config.json").write_text(generation)
    for shard in folder.path.glob(f"model-{folder.run}-step-*.safetensors"):
        if shard.name not in shards.values():
            shard.unlink()


def adapters(
    weights: model.Weights, base_name: str, rank: int, alpha: float, folder: Folder
) -> None:
    tensors = {
        f"base_model.model.{files.saved_name(name, layer)}": np.ascontiguousarray(x)
        for name, stack in weights.items()
        for layer, x in enumerate(np.asarray(stack))
    }
    saved = dict(peft_type="LORA", task_type="CAUSAL_LM", base_model_name_or_path=base_name)
    saved |= dict(r=rank, lora_alpha=alpha, target_modules=model.ADAPTED)
    with folder.staging("adapter_model.safetensors") as staged:
        save_file(tensors, staged / "adapter_model.safetensors", {"format": "pt"})
        (staged / "adapter_config.json").write_text(json.dumps(saved, indent=2))


def merged(reader: files.Reader, weights: model.Weights, scale: float) -> Fetch:
    """The saved weights plus the changes of the adapters' `weights`, in the saved dtype."""

    def fetch(name: str, layer: int | None) -> np.ndarray:
        weight = reader.fetch(name, layer)
        down, up = (weights.get(name.replace(".weight", f".lora_{half}.weight")) for half in "AB")
        if down is None:
            return weight
        change = scale * np.asarray(up[layer]) @ np.asarray(down[layer])
        return (weight.astype(np.float32) + change).astype(weight.dtype)

    return fetch
