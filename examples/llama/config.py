"""A model's config, as transformers reads it. What the model here lacks is refused by name."""

from pathlib import Path
from typing import Any

import numpy as np
import transformers

from examples.llama.model import Config

FAMILIES = "llama", "mistral", "qwen2", "qwen3"
_IMPLEMENTED = {"hidden_act": "silu", "attention_dropout": 0, "quantization_config": None}


def _refusal(folder: Path, what: str) -> SystemExit:
    return SystemExit(
        f"The config in {folder} has {what}, which this example doesn't implement. It takes "
        f"unquantized models of the families {', '.join(FAMILIES)}."
    )


def _rotary_rates(folder: Path, given: dict[str, Any], size: int) -> np.ndarray:
    kind = given["rope_type"]
    if kind not in ("default", "linear", "llama3") or given.get("partial_rotary_factor", 1) != 1:
        raise _refusal(folder, f"the rope_type {kind!r} with the fields {sorted(given)}")
    rates = given["rope_theta"] ** (-np.arange(0, size, 2) / size)
    if kind != "llama3":
        return rates / given["factor"] if kind == "linear" else rates
    # Slow rotations are stretched, fast ones stay, and those between are blended.
    turns = rates * given["original_max_position_embeddings"] / (2 * np.pi)
    bounds = given["low_freq_factor"], given["high_freq_factor"]
    return rates * np.interp(turns, bounds, (1 / given["factor"], 1))


def _window(folder: Path, saved: Any) -> int | None:
    if saved.model_type in ("llama", "mistral"):
        return saved.sliding_window if saved.model_type == "mistral" else None
    if len(kinds := set(saved.layer_types)) > 1:
        raise _refusal(folder, "a window in only some layers")
    return saved.sliding_window if kinds == {"sliding_attention"} else None


def _biased(saved: Any) -> tuple[str, ...]:
    names = ["q_proj", "k_proj", "v_proj"] * (saved.model_type == "qwen2")
    if saved.model_type in ("llama", "qwen3") and saved.attention_bias:
        names += ["q_proj", "k_proj", "v_proj", "o_proj"]
    if saved.model_type == "llama" and saved.mlp_bias:
        names += ["gate_proj", "up_proj", "down_proj"]
    return tuple(names)


def read(folder: Path) -> Config:
    try:
        family = transformers.PreTrainedConfig.get_config_dict(folder)[0].get("model_type")
        if family not in FAMILIES:
            raise _refusal(folder, f"the model_type {family!r}")
        saved = transformers.AutoConfig.from_pretrained(folder)
    except Exception as error:  # its checks raise several classes
        cause = " ".join(str(error).split())
        raise SystemExit(f"Can't read the config in {folder}: {cause}") from None
    if saved.model_type != family:
        raise _refusal(folder, f"the layers of {saved.model_type!r}")
    for name, value in _IMPLEMENTED.items():
        if getattr(saved, name, None) not in (value, None):
            raise _refusal(folder, f"{name}={getattr(saved, name)!r}")
    size = getattr(saved, "head_dim", None) or saved.hidden_size // saved.num_attention_heads
    return Config(
        **{name: getattr(saved, name) for name in Config._fields[:10] if name != "head_dim"},
        head_dim=size,
        rotary_rates=tuple(_rotary_rates(folder, saved.rope_parameters, size)),
        window=_window(folder, saved),
        biased=_biased(saved),
        norms_heads=family == "qwen3",
    )
