"""The fine-tune, on tiny models that are written here."""

import errno
import json
import os
import re
import shutil
from datetime import datetime, timedelta
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import optax_mp as omp
from examples import data, finetune, hub
from examples.llama import config as configs
from examples.llama import export, files, model
from tests.helpers import assert_same_bits, bf16, distance, f32, rounding_jit
from tests.integration import families
from tests.integration.families import write_config

CHATS = [{"prompt": f"And {n}?", "completion": "It is " + "so " * (n % 4)} for n in range(30)]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    (tmp_path / "data").write_text(data.read_text()[:20000])
    return families.save(tmp_path / "tiny")


def arguments(folder, *others, output="out"):
    paths = "--model", folder, "--data", folder.parent / "data", "--output", folder.parent / output
    return [*map(str, (*paths, "--length=96", "--learning-rate=0.01", "--batch-size=2", *others))]


def run(folder, *others, output="out"):
    finetune.main(arguments(folder, *others, output=output))
    return folder.parent / output


def logged(output):
    return list(map(json.loads, (output / "metrics.jsonl").read_text().splitlines()))


def read(folder):
    reader = files.Reader(folder, configs.read(folder))
    return reader.config, reader.read()


@pytest.mark.parametrize("name", families.CONFIGS)
def test_each_family_has_the_logits_of_transformers(tmp_path, name):
    config, weights = read(families.save(tmp_path / "tiny", name))
    logits = jax.jit(model.logits, static_argnums=0)(config, weights, families.TOKENS)
    np.testing.assert_allclose(
        logits[0, -1, :8], json.loads(families.RECORD.read_text())[name], atol=1e-4
    )


def test_a_mistral_has_a_window_unless_it_says_otherwise(tmp_path):
    write_config(tmp_path, model_type="mistral")
    assert configs.read(tmp_path).window == 4096


@pytest.mark.parametrize(
    ("others", "name", "dtype"),
    [
        ([], "model", "bfloat16"),
        (["--rank", 4, "--alpha", 8, "--merge", "--accumulate", 2], "merged", "float32"),
    ],
)
def test_it_learns_and_the_export_has_its_loss(folder, others, name, dtype, capsys):
    if name == "merged":
        (folder.parent / "data").write_text(json.dumps(CHATS))
    output = run(folder, "--steps", 30, "--save-every", 30, *others)
    printed = capsys.readouterr().out
    before, after = map(float, re.search(r"([\d.]+) before, ([\d.]+) after", printed).groups())
    assert "the plain step" in printed
    assert after < before - 0.3
    batches = finetune.FineTune(finetune.arguments(arguments(folder, *others))).data.held_out
    config, weights = read(output / name)
    losses = [
        jax.jit(finetune.loss, static_argnums=0)(config, omp.cast(weights, f32), {}, x)
        for x in batches
    ]
    assert np.average(losses, weights=[x.learned.sum() for x in batches]) == pytest.approx(
        after, rel=5e-3
    )
    assert json.loads((output / name / "config.json").read_text())["dtype"] == dtype
    assert hub.tokenizer(output / name).chat_template.keys() == {"default", "tool_use"}
    assert (output / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] == "0.95"
    if name == "merged":
        assert json.loads((output / "adapter_config.json").read_text())["lora_alpha"] == 8
        adapters = load_file(output / "adapter_model.safetensors")
        assert adapters["base_model.model.model.layers.1.mlp.up_proj.lora_B.weight"].shape == (
            96,
            4,
        )
        assert_same_bits(weights["embed_tokens.weight"], read(folder)[1]["embed_tokens.weight"])
    else:
        assert {x.dtype.name for x in weights.values()} == {dtype}


def test_a_run_resumes_to_the_same_weights_and_takes_more_steps(folder, monkeypatch):
    others, save = (
        ("--steps", 4, "--save-every", 2, "--mode", "remainder+bfloat16"),
        finetune.Checkpoints.save,
    )
    unbroken = run(folder, *others, output="unbroken")

    def save_and_die(*given):
        save(*given)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(finetune.Checkpoints, "save", save_and_die)
        with pytest.raises(KeyboardInterrupt):
            run(folder, *others)
    with pytest.raises(SystemExit, match=r"with seed=0.*--output"):
        run(folder, *others, "--seed", 5)
    exported = run(folder, *others, "--model", f"{folder}/") / "model"
    assert_same_bits(read(exported)[1], read(unbroken / "model")[1])
    (exported / "model-mine.safetensors").write_text("mine")
    run(folder, *others, "--steps", 5)
    assert distance(read(exported)[1], read(unbroken / "model")[1]) > 0
    assert len(list(exported.glob("*.safetensors"))) == 3 + 1
    assert [x["step"] for x in logged(exported.parent)] == [1, 2, 3, 4, 5]


def test_another_model_in_the_output_is_left_alone(folder):
    other = shutil.copytree(folder, folder.parent / "out" / "model")
    with pytest.raises(SystemExit, match=r"didn't write.*another --output"):
        run(folder)
    assert_same_bits(read(other)[1], read(folder)[1])


def test_another_programs_log_is_left_alone(folder):
    (log := folder.parent / "out" / "metrics.jsonl").parent.mkdir()
    log.write_text("mine")
    with pytest.raises(SystemExit, match=r"didn't write.*another --output"):
        run(folder)
    assert log.read_text() == "mine"


def test_an_export_that_is_killed_leaves_the_last_one(folder, monkeypatch):
    reader, replace = files.Reader(folder, configs.read(folder)), Path.replace
    target, tokenizer = export.Folder(folder.parent / "out", "a"), hub.tokenizer(folder)
    export.whole_model(reader.fetch, reader.config, folder, tokenizer, target, 1)

    def die_at_the_last(path, to):
        if path.name == files.INDEX:
            raise KeyboardInterrupt
        replace(path, to)

    monkeypatch.setattr(Path, "replace", die_at_the_last)
    with pytest.raises(KeyboardInterrupt):
        export.whole_model(
            lambda *x: -reader.fetch(*x), reader.config, folder, tokenizer, target, 2
        )
    assert_same_bits(read(target.path)[1], reader.read())


def test_a_dry_run_needs_only_the_config(folder, capsys):
    for path in [*folder.glob("*.safetensors"), *folder.glob("tokenizer*")]:
        path.unlink()
    assert not run(folder, "--dry-run", "--memory", 1).exists()
    assert "A step for 1.00 GB" in capsys.readouterr().out
    with pytest.raises(SystemExit, match=r"alone take.*--mode.*figures are for this machine"):
        run(folder, "--dry-run", "--memory", 1e-5)


def test_a_conversation_sees_no_other(folder):
    (config, weights), documents = read(folder), np.arange(24)[None] // 10
    together = model.logits(config, weights, families.TOKENS, documents)[:, 10:20]
    assert distance(together, model.logits(config, weights, families.TOKENS[:, 10:20])) < 1e-5


def test_late_positions_keep_their_angles(folder):
    config, weights = read(folder)
    weights, tokens = omp.cast(omp.cast(weights, bf16), f32), np.arange(1024)[None] ** 2 % 251

    def late(weights):
        return model.logits(config, weights, tokens)[:, 512:]

    expected = jax.jit(late)(weights)
    ours, no_rules = (
        distance(rounding_jit(omp.autocast(late, lower=x))(weights), expected) for x in (None, ".*")
    )
    assert ours < 0.05 < 0.2 < no_rules


def test_epochs_evaluation_data_and_the_log(folder, capsys):
    rows = [{"q": f"{n}" * 40, "a": "so" * 10} for n in range(8)]  # one fills a row of 96
    (folder.parent / "data").write_text(json.dumps(rows))
    (folder.parent / "other").write_text(json.dumps(rows[:3]))
    others = "--eval-data", folder.parent / "other", "--columns", "prompt=q", "completion=a"
    run(folder, "--dry-run", *others)
    assert f"assistant\n«{'so' * 10}</s>»" in capsys.readouterr().out
    log = logged(run(folder, "--epochs", 1.5, *others))
    assert len(log) == 1.5 * 8 / 2
    assert log[0].keys() == {"step", "loss", "learning_rate", "grad_norm", "tokens_per_second"}
    assert [x["learning_rate"] for x in log[:2]] == pytest.approx([0, 0.01])
    assert log[-1]["eval_loss"] < log[0]["loss"]


def test_a_run_resumes_after_midnight_and_its_export_stops_where_it_learned_to(folder, monkeypatch):
    dated = "{{ strftime_now('%d %b %Y') }}" + families.TEMPLATE
    families.tokenizer(dated).save_pretrained(folder)
    write_config(folder, eos_token_id=5)
    with_tensors(folder, lambda old: {name: x.astype(bf16) for name, x in old.items()})
    (folder.parent / "data").write_text(json.dumps(CHATS))

    class Yesterday(datetime):
        @classmethod
        def now(cls):
            return datetime.now() - timedelta(days=1)

    with monkeypatch.context() as patch:
        patch.setattr("examples.checkpoints.datetime", Yesterday)
        run(folder, "--steps", 1, "--rank", 2)
    merged = run(folder, "--steps", 2, "--rank", 2, "--merge") / "merged"
    assert json.loads((merged / "generation_config.json").read_text())["eos_token_id"] == [5, 257]
    assert {x.dtype.name for x in read(merged)[1].values()} == {"bfloat16"}


@pytest.mark.parametrize(("old", "new"), [("model.", ""), ("model.embed_tokens", "lm_head")])
def test_it_reads_the_other_names_that_transformers_loads(folder, old, new):
    expected = read(folder)[1]
    with_tensors(folder, lambda saved: {name.replace(old, new): x for name, x in saved.items()})
    assert_same_bits(read(folder)[1], expected)


def test_a_full_disk_is_named(monkeypatch):
    def download(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(hub, "snapshot_download", download)
    with pytest.raises(SystemExit, match=r"No space left.*HF_HOME"):
        hub.locate("owner/model")


def with_tensors(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")


MISTAKES = {
    "hidden_act='gelu'": lambda x: write_config(x, hidden_act="gelu"),
    "quantization_config": lambda x: write_config(x, quantization_config={"bits": 4}),
    "rope_type 'yarn'": lambda x: write_config(
        x, rope_parameters={"rope_type": "yarn", "factor": 2.0}
    ),
    "'gpt2'.*llama, mistral, qwen2, qwen3": lambda x: write_config(x, model_type="gpt2"),
    "Can't read the config": lambda x: (x / "config.json").write_text("{"),
    "no folder": lambda x: x.rename(x.with_name("moved")),
    "lacks tokenizer.json": lambda x: (x / "tokenizer.json").unlink(),
    "Can't read the weights": lambda x: (x / "model.safetensors").write_bytes(b"damaged"),
    "no model.layers.2": lambda x: write_config(x, num_hidden_layers=3),
    "no use for": lambda x: with_tensors(x, lambda old: old | {"model.norm.bias": np.ones(1)}),
    "no token to learn from": lambda x: (x.parent / "data").write_text(""),
    "takes 64 tokens": lambda x: write_config(x, max_position_embeddings=64),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_gets_one_line(folder, message):
    MISTAKES[message](folder)
    with pytest.raises(SystemExit, match=message) as refusal:
        run(folder)
    assert "\n" not in str(refusal.value)
