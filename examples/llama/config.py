"""A Llama's `config.json`. A field that the model here doesn't implement is refused by name."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

# The one value of each that is implemented. A field may also be missing or null.
_FIXED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "attention_dropout": 0,
    "rope_interleaved": False,
    "partial_rotary_factor": 1,
    "sliding_window": None,
}
# These change no result of the model.
_HARMLESS = {
    *("architectures", "model_type", "dtype", "torch_dtype", "use_cache", "initializer_range"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "pretraining_tp", "is_llama_config"),
    *("transformers_version", "transformers.js_config", "_name_or_path"),
    "_attn_implementation_autoset",
}
_ROTARY_FIELDS = {
    "default": set(),
    "linear": {"factor"},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"},
}


class Config(NamedTuple):
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rms_norm_eps: float
    tie_word_embeddings: bool
    max_position_embeddings: int
    rotary_rates: tuple[float, ...]  # in radians a token


def _refusal(path: Path, what: str) -> SystemExit:
    return SystemExit(
        f"{path} has {what}, which this example doesn't implement. Take a plain Llama, such as "
        "HuggingFaceTB/SmolLM2-135M-Instruct, or add it in examples/llama."
    )


def _rotary_rates(path: Path, saved: dict[str, Any], size: int) -> np.ndarray:
    """transformers 4 saves `rope_theta` and `rope_scaling`, and 5 saves `rope_parameters`."""
    given = saved.pop("rope_scaling", {}) | saved.pop("rope_parameters", {})
    theta = given.pop("rope_theta", saved.pop("rope_theta", 10000))
    kind = given.pop("rope_type", given.pop("type", "default"))
    if given.keys() != _ROTARY_FIELDS.get(kind):
        raise _refusal(path, f"the rope_type {kind!r} with the fields {sorted(given)}")
    rates = theta ** (-np.arange(0, size, 2) / size)
    if kind != "llama3":
        return rates / given.get("factor", 1)
    # Slow rotations are stretched, fast ones stay, and those between are blended.
    turns = rates * given["original_max_position_embeddings"] / (2 * np.pi)
    bounds = given["low_freq_factor"], given["high_freq_factor"]
    return rates * np.interp(turns, bounds, (1 / given["factor"], 1))


def read(folder: Path) -> Config:
    path = folder / "config.json"
    try:
        saved = {k: x for k, x in json.loads(path.read_bytes()).items() if x is not None}
    except (OSError, ValueError) as error:
        raise SystemExit(f"Can't read {path}: {error}. Download or save the model again.") from None
    if saved.get("model_type") not in ("llama", "mistral"):
        raise _refusal(path, f"the model_type {saved.get('model_type')!r}")
    if missing := [name for name in Config._fields[:5] if name not in saved]:
        raise SystemExit(f"{path} lacks {', '.join(missing)}. Download or save the model again.")
    heads = saved["num_attention_heads"]
    defaults = dict(num_key_value_heads=heads, head_dim=saved["hidden_size"] // heads)
    defaults |= dict(rms_norm_eps=1e-6, tie_word_embeddings=False, max_position_embeddings=2048)
    saved = defaults | saved
    rates = _rotary_rates(path, saved, saved["head_dim"])
    for name, value in saved.items():
        if name not in {*Config._fields, *_HARMLESS} and value != _FIXED.get(name):
            raise _refusal(path, f"{name}={value!r}")
    return Config(*(saved[name] for name in Config._fields[:-1]), tuple(rates))
