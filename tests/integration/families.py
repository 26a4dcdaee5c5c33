"""A tiny model of each family, with seeded weights. `benchmarks.pytorch.families` records their
logits in transformers.
"""

import json
import zlib
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from examples.llama import config as configs
from examples.llama import files, model

RECORD = Path(__file__).with_name("family_logits.json")
TOKENS = np.arange(24)[None] ** 2 % 251
LLAMA = dict(model_type="llama", vocab_size=260, hidden_size=64, intermediate_size=96)
LLAMA |= dict(num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=1)
LLAMA |= dict(tie_word_embeddings=True, bos_token_id=256, eos_token_id=257)
STRETCHED = dict(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
CONFIGS = {
    "llama": {"unsloth_fixed": True},
    "llama 3": {"rope_scaling": STRETCHED | {"original_max_position_embeddings": 16}},
    "llama with biases": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False},
    "tied, with a head of its own": {},
    "both rotary fields": {
        "rope_scaling": {"rope_type": "linear", "factor": 4.0},
        "rope_parameters": {"rope_type": "default", "rope_theta": 50.0},
    },
    "mistral": {"model_type": "mistral", "sliding_window": 5},
    "qwen2": {"model_type": "qwen2", "sliding_window": 5, "use_sliding_window": False},
    "qwen3": {"model_type": "qwen3", "head_dim": 16},
}
TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def tokenizer(template=TEMPLATE):
    """Of bytes. It would truncate, as some that are published do."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    inner = Tokenizer(models.BPE({x: i for i, x in enumerate(alphabet)}, []))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    inner.enable_truncation(100)
    tokens = dict(bos_token="<s>", eos_token="</s>", add_bos_token=True)
    return PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=template, **tokens)


def write_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(LLAMA | changes))


def save(folder, name="llama"):
    folder.mkdir()
    write_config(folder, **CONFIGS[name])
    tokenizer({"default": TEMPLATE, "tool_use": "tools"}).save_pretrained(folder)
    config, tensors = configs.read(folder), {}
    config = config._replace(tie_word_embeddings=False) if "own" in name else config
    for leaf, shape in model.shapes(config).items():
        for layer in files.layers_of(config, leaf):
            key = files.saved_name(leaf, layer)
            drawn = np.random.default_rng(zlib.crc32(key.encode())).normal(
                size=shape[layer is not None :]
            )
            tensors[key] = np.float32(drawn / 5 + ("norm" in key))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
