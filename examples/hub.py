"""Pretrained models, from a folder or from Hugging Face."""

from pathlib import Path

import numpy as np

FILES = ("config.json", "model.safetensors", "tokenizer.json")


def locate(name: str) -> Path:
    """The folder `name` or, if there is none, a download of the model with that name."""
    if Path(name).is_dir():
        if missing := [file for file in FILES if not Path(name, file).exists()]:
            raise SystemExit(f"{name} lacks {', '.join(missing)}. It needs {', '.join(FILES)}.")
        return Path(name)
    from huggingface_hub import hf_hub_download

    paths = [hf_hub_download(name, file) for file in FILES]
    return Path(paths[0]).parent


def tokenize(folder: Path, text: str) -> np.ndarray:
    from tokenizers import Tokenizer

    return np.array(Tokenizer.from_file(str(folder / "tokenizer.json")).compile().encode(text).ids)
