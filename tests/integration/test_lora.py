"""The LoRA example, on a tiny Llama that is written here."""

import json

import jax
import numpy as np
import pytest
from safetensors.flax import load_file, save_file

import optax_mp as omp
from examples import data, llama, lora
from tests.helpers import bf16, distance, f32, random_tree, rounding_jit

CONFIG = dict(model_type="llama", num_hidden_layers=1, rms_norm_eps=1e-5, rope_theta=10000)
CONFIG |= dict(num_attention_heads=2, num_key_value_heads=1)
TOKENS = np.frombuffer(data.read_text().encode(), np.uint8).astype(np.int32)


@pytest.fixture
def folder(tmp_path):
    layer = {f"self_attn.{x}_proj": (16 if x in "kv" else 32, 32) for x in "qkvo"}
    layer |= {"mlp.gate_proj": (48, 32), "mlp.up_proj": (48, 32), "mlp.down_proj": (32, 48)}
    layer |= {"input_layernorm": (32,), "post_attention_layernorm": (32,)}
    shapes = {f"layers.0.{k}": v for k, v in layer.items()} | {"embed_tokens": (256, 32)}
    weights = random_tree({f"model.{k}.weight": v for k, v in (shapes | {"norm": (32,)}).items()})
    save_file({k: (x / 3).astype(bf16) for k, x in weights.items()}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    (tmp_path / "tokenizer.json").touch()
    return tmp_path


def test_it_learns_and_the_merged_model_is_the_adapted_one(folder):
    arguments = "--steps 300 --learning-rate 0.02 --length 64 --evaluation-length 128 --merge"
    args = lora.arguments().parse_args([*arguments.split(), "--output", str(folder / "out")])
    exact, before, after = lora.fine_tune(folder, TOKENS, args).values()
    assert before == pytest.approx(exact, rel=1e-3)
    assert after < before - 0.5

    saved = load_file(folder / "out" / "adapter_model.safetensors")
    adapters = {name.removeprefix("base_model.model."): x for name, x in saved.items()}
    assert adapters["model.layers.0.self_attn.k_proj.lora_B.weight"].shape == (16, 16)
    config, base = llama.load(folder)
    adapted = llama.log_probabilities(config, omp.cast(base, f32), adapters, TOKENS[None, :64])
    merged = llama.log_probabilities(*llama.load(folder / "out" / "merged"), {}, TOKENS[None, :64])
    assert distance(merged, adapted) < 1e-5


def test_late_positions_keep_their_angles(folder):
    config, weights = llama.load(folder)
    weights = {k: 3 * x.astype(f32) for k, x in weights.items()}

    def late(weights):
        return llama.log_probabilities(config, weights, {}, TOKENS[None, :1024])[:, 512:]

    expected = jax.jit(late)(weights)
    assert distance(rounding_jit(omp.autocast(late))(weights), expected) < 0.05
    assert distance(rounding_jit(omp.autocast(late, lower=".*"))(weights), expected) > 0.2


def test_another_architecture_is_refused(folder):
    (folder / "config.json").write_text(json.dumps(CONFIG | {"model_type": "gpt2"}))
    with pytest.raises(SystemExit, match="gpt2 model"):
        llama.load(folder)
