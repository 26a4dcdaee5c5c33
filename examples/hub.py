"""Pretrained models, from a folder or from Hugging Face."""

from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

_WANTED = ["*.json", "model*.safetensors", "*.jinja", "tokenizer.model"]
_NEEDED = "config.json", "model*.safetensors", "tokenizer.json"


def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=_WANTED, ignore_patterns="*/*"))
    except (OSError, ValueError) as error:
        raise SystemExit(
            f"{name} is no folder, and Hugging Face didn't give a model of that name "
            f"({type(error).__name__}). Check the spelling, or log in if the model is gated."
        ) from None


def locate(name: str) -> Path:
    """The folder `name` or, if there is none, a download of the model with that name."""
    folder = Path(name)
    if not folder.is_dir():
        if name.startswith((".", "/", "~")) or name.count("/") != 1:
            raise SystemExit(f"There is no folder {name}. Give one, or a name like owner/model.")
        folder = _download(name)
    if missing := [pattern for pattern in _NEEDED if not any(folder.glob(pattern))]:
        raise SystemExit(f"{name} lacks {', '.join(missing)}. Save it with transformers again.")
    return folder


def tokenize(folder: Path, text: str) -> np.ndarray:
    try:
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception as error:  # the library raises no narrower class
        raise SystemExit(
            f"Can't read {folder / 'tokenizer.json'}: {error}. Save it again."
        ) from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return np.array(tokenizer.encode(text).ids, np.int32)
