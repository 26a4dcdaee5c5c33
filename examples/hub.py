"""Pretrained models, from a folder or from Hugging Face."""

from pathlib import Path
from typing import Any

import numpy as np
import transformers
from huggingface_hub import constants, errors, snapshot_download

_SMALL_FILES = ["*.json", "*.jinja", "tokenizer.model"]
_OTHER_FORMATS = ["*/*.json", "*/*.safetensors"]


def _download(name: str, patterns: list[str]) -> Path:
    try:
        return Path(
            snapshot_download(name, allow_patterns=patterns, ignore_patterns=_OTHER_FORMATS)
        )
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise SystemExit(
            f"{name} is no folder, and Hugging Face didn't give a model of that name "
            f"({type(error).__name__}). Check the spelling, or log in if the model is gated."
        ) from None
    except (OSError, RuntimeError) as error:
        cause = " ".join(str(error).split())
        raise SystemExit(
            f"Can't download {name} to {constants.HF_HUB_CACHE}: {cause}. Check the connection and "
            "the free space there; HF_HOME names another disk."
        ) from None


def locate(name: str, only_config: bool = False) -> Path:
    """The folder `name` or, if there is none, a download of the model with that name.

    With `only_config` it fetches no weights, and needs no tokenizer.
    """
    folder, needed = Path(name), ["config.json"]
    if not folder.is_dir():
        if name.startswith((".", "/", "~")) or name.count("/") != 1:
            raise SystemExit(f"There is no folder {name}. Give one, or a name like owner/model.")
        folder = _download(name, _SMALL_FILES + ([] if only_config else ["model*.safetensors"]))
    needed += [] if only_config else ["model*.safetensors", "tokenizer.json"]
    if missing := [pattern for pattern in needed if not any(folder.glob(pattern))]:
        raise SystemExit(f"{name} lacks {', '.join(missing)}. Save it with transformers again.")
    return folder


def tokenizer(folder: Path) -> Any:
    try:
        return transformers.AutoTokenizer.from_pretrained(folder)
    except Exception as error:  # the library raises no narrower class
        cause = " ".join(str(error).split())
        raise SystemExit(f"Can't read the tokenizer in {folder}: {cause}") from None


def tokenize(folder: Path, text: str) -> np.ndarray:
    return np.array(tokenizer(folder)(text, verbose=False).input_ids, np.int32)
