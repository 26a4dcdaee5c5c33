"""The fine-tune, on a tiny Llama that is written here."""

import json
import re

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

import optax_mp as omp
from examples import data, finetune, hub
from examples.checkpoints import Checkpoints
from examples.llama import config as configs
from examples.llama import files, model
from tests.helpers import assert_same_bits, bf16, distance, f32, random_tree, rounding_jit

CONFIG = dict(model_type="llama", vocab_size=256, hidden_size=64, intermediate_size=96)
CONFIG |= dict(num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=1)
CONFIG |= dict(
    tie_word_embeddings=True, rope_parameters={"rope_theta": 1e4, "rope_type": "default"}
)


def write_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))


@pytest.fixture
def folder(tmp_path):
    """In float32 and in shards, with a tokenizer of bytes that would truncate."""
    source, folder = tmp_path / "source", tmp_path / "tiny"
    source.mkdir()
    write_config(source, dtype="bfloat16")
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({x: i for i, x in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.enable_truncation(100)
    tokenizer.save(str(source / "tokenizer.json"))
    (source / "chat_template.jinja").write_text("{{ messages }}")
    config = configs.read(source)
    weights = random_tree(model.shapes(config))
    files.export_model(
        lambda name, layer: (weights[name] if layer is None else weights[name][layer]) / 4,
        config,
        source,
        folder,
    )
    (tmp_path / "text").write_text(data.read_text()[:20000])
    return folder


def run(folder, *arguments, output="out"):
    paths = [
        "--model",
        folder,
        "--text",
        folder.parent / "text",
        "--output",
        folder.parent / output,
    ]
    sizes = ["--length=32", "--evaluation-length=64", "--learning-rate=0.01", "--batch-size=4"]
    finetune.main([*map(str, (*paths, *sizes, *arguments))])
    return folder.parent / output


def read(folder):
    config = configs.read(folder)
    return config, files.Reader(folder, config).read()


def held_out_loss(folder, text):
    batches = data.Corpus(hub.tokenize(folder, data.read_text(text)), 64, 1).validation(2)
    return float(model.loss(*read(folder), batches[:, 0]))


@pytest.mark.parametrize(
    ("arguments", "export"), [([], "model"), (["--rank", 4, "--merge"], "merged")]
)
def test_it_learns_and_the_export_has_its_loss(folder, arguments, export, capsys):
    output = run(folder, "--steps", 40, "--save-every", 40, *arguments)
    printed = capsys.readouterr().out
    before, after = map(float, re.search(r"([\d.]+) before, ([\d.]+) after", printed).groups())
    assert "compiled peak" in printed
    assert after < before - 0.3
    assert held_out_loss(output / export, folder.parent / "text") == pytest.approx(after, rel=2e-3)
    assert json.loads((output / export / "config.json").read_text())["dtype"] == "float32"
    assert (output / export / "chat_template.jinja").exists()
    assert (output / "loss.png").read_bytes().startswith(b"\x89PNG")
    if export == "merged":
        adapters = load_file(output / "adapter_model.safetensors")
        assert adapters["base_model.model.model.layers.1.self_attn.k_proj.lora_B.weight"].shape == (
            32,
            4,
        )
        assert_same_bits(*(read(x)[1]["embed_tokens.weight"] for x in (output / export, folder)))


def test_a_run_that_dies_resumes_to_the_same_weights_and_only_with_the_same_settings(
    folder, monkeypatch
):
    arguments, save = ("--steps", 4, "--save-every", 2, "--mode", "remainder"), Checkpoints.save
    unbroken = run(folder, *arguments, output="unbroken")

    def save_and_die(*given):
        save(*given)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "save", save_and_die)
        with pytest.raises(KeyboardInterrupt):
            run(folder, *arguments)
    with pytest.raises(SystemExit, match=r"another steps.*--output"):
        run(folder, *arguments, "--steps", 5)
    assert_same_bits(read(run(folder, *arguments) / "model")[1], read(unbroken / "model")[1])


def test_late_positions_keep_their_angles(folder):
    config, weights = read(folder)
    weights, tokens = omp.cast(omp.cast(weights, bf16), f32), np.arange(1024)[None] ** 2 % 251

    def late(weights):
        return model.logits(config, jax.tree.map(lambda x: 2 * x, weights), tokens)[:, 512:]

    expected = jax.jit(late)(weights)
    ours, no_rules = (
        distance(rounding_jit(omp.autocast(late, lower=x))(weights), expected) for x in (None, ".*")
    )
    assert ours < 0.05 < 0.2 < no_rules


@pytest.mark.parametrize("field", ["rope_scaling", "rope_parameters"])
def test_llama_3_stretches_slow_rotations(tmp_path, field):
    scaling = dict(
        rope_type="llama3",
        factor=8,
        low_freq_factor=1,
        high_freq_factor=4,
        original_max_position_embeddings=1256.637,
    )
    write_config(tmp_path, **{"rope_parameters": None, field: scaling}, head_dim=8, rope_theta=1e4)
    # They turn 200, 20, 2 and 0.2 times. The third is a third of the way from 1/8 to 1.
    expected = [1, 0.1, 0.01 * (1 / 8 + 7 / 24), 0.001 / 8]
    assert configs.read(tmp_path).rotary_rates == pytest.approx(expected, rel=1e-5)


def damage(folder):
    file = folder / "model-00002-of-00003.safetensors"
    file.write_bytes(file.read_bytes()[:-9])


MISTAKES = {
    "hidden_act='gelu'": lambda x: write_config(x, hidden_act="gelu"),
    "attention_bias=True": lambda x: write_config(x, attention_bias=True),
    "logit_scale=2": lambda x: write_config(x, logit_scale=2),
    "rope_type 'yarn'": lambda x: write_config(
        x, rope_parameters={"rope_type": "yarn", "factor": 2}
    ),
    "model_type 'gpt2'": lambda x: write_config(x, model_type="gpt2"),
    "no folder": lambda x: x.rename(x.with_name("moved")),
    "lacks tokenizer.json": lambda x: (x / "tokenizer.json").unlink(),
    "00002-of-00003.safetensors is damaged": damage,
    "no model.layers.1": lambda x: (x / "model-00003-of-00003.safetensors").unlink(),
    "no use for": lambda x: save_file({"model.norm.bias": np.ones(1)}, x / "model.safetensors"),
    "0 tokens": lambda x: (x.parent / "text").write_text(""),
    "5 tokens": lambda x: (x.parent / "text").write_text("short"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_gets_one_line(folder, message):
    MISTAKES[message](folder)
    with pytest.raises(SystemExit, match=message) as refusal:
        run(folder)
    assert "\n" not in str(refusal.value)


def test_a_byte_order_mark_and_windows_line_ends_change_no_token(folder):
    clean, other = folder.parent / "text", folder.parent / "windows"
    other.write_text(clean.read_text(), "utf-8-sig", newline="\r\n")
    tokens = [hub.tokenize(folder, data.read_text(path)) for path in (clean, other)]
    assert len(tokens[0]) == len(clean.read_bytes())
    np.testing.assert_array_equal(*tokens)
