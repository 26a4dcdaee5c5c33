"""The examples, the notebook and the benchmarks, at small sizes."""

import importlib
import re
import sys
from pathlib import Path

import jax.numpy as jnp
import nbclient
import nbformat
import numpy as np
import optax
import pytest

import optax_mp as omp
from benchmarks import harness, step, workloads
from examples import data, model, training
from tests.helpers import assert_same_bits

SIZE = model.Size(width=16, heads=2, layers=1)
CLIP = omp.clip_by_global_norm(1.0)
CHAINS = {
    "wrapper": omp.mixed_precision(
        optax.chain(CLIP, omp.adamw(1e-2)), loss_scale=omp.dynamic_loss_scale()
    ),
    "links": optax.chain(
        omp.static_loss_scale(1024.0), omp.clip_by_leaf_norm(1.0), omp.fp32_master(optax.lion(5e-3))
    ),
    "flat": optax.chain(
        omp.dynamic_loss_scale(on_overflow="nan"), CLIP, omp.mixed_precision(optax.lion(5e-3))
    ),
    "float32 weights": omp.mixed_precision(
        omp.muon(0.02, scale="match_adamw"), loss_scale=omp.dynamic_loss_scale()
    ),
}


@pytest.mark.parametrize("name", CHAINS)
def test_each_chain_trains_the_transformer_in_float16(name):
    corpus, loss = data.Corpus.of_bytes(), model.loss_function(SIZE)
    trainer = training.Trainer(
        CHAINS[name], lambda p, b: loss(omp.cast(p, jnp.float16), b), corpus.validation(2)
    )
    dtype = jnp.float32 if "32" in name else jnp.float16
    start = omp.cast_and_init(CHAINS[name], model.initial_params(SIZE), dtype)
    assert trainer.train(name, start, corpus.batch, 60).final_loss < 3.4  # from ln 256 = 5.5


def test_the_plain_chain_ends_with_the_wrappers_weights_through_overflows():
    corpus, scaler = data.Corpus.of_bytes(), omp.dynamic_loss_scale(2**20, growth_interval=4)
    clip = optax.clip_by_global_norm(1.0)  # ours would sum in another order inside the wrapper
    chains = [
        optax.chain(scaler, clip, omp.fp32_master(omp.adamw(1e-2))),
        omp.mixed_precision(optax.chain(clip, omp.adamw(1e-2)), loss_scale=scaler),
    ]
    plain, wrapped = (
        training.Trainer(tx, model.loss_function(SIZE), corpus.validation(1)).train(
            "", omp.cast_and_init(tx, model.initial_params(SIZE), jnp.float16), corpus.batch, 40
        )
        for tx in chains
    )
    assert plain.log["skipped_total"][-1] >= 8
    np.testing.assert_array_equal(plain.log["skipped"], wrapped.log["skipped"])
    assert_same_bits(plain.params, wrapped.params)


@pytest.fixture
def run_main(monkeypatch, capsys):
    def run(module, *arguments):
        monkeypatch.setattr(model, "Size", lambda: SIZE)
        monkeypatch.setattr(sys, "argv", [module, *map(str, arguments)])
        importlib.import_module(module).main()
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        ("demo", ["--steps", 3], r"float16, optax_mp +5\.\d+ +[+-]0\.\d+% +0 +14\.\d"),
        ("muon", ["--steps", 3, "--seeds", 1], r"seed 0: AdamW ends at \d"),
        ("spikes", ["--steps", 3], r"clip_spikes\(\) +validation loss \d.* 0 steps clipped"),
        ("singular_values", [], "Plot"),
    ],
)
def test_examples_report_and_plot(name, arguments, expected, run_main, tmp_path):
    assert re.search(
        expected, run_main(f"examples.{name}", *arguments, "--plot", tmp_path / "a.png")
    )
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_modes(run_main):
    output = run_main("examples.modes", "--steps", 3, "--seeds", 1, "--modes", "remainder")
    assert re.search(r"remainder +12\.\d+ +5\.\d+ +[+-]0\.", output)


def test_the_digits_average_matches_float32(run_main):
    output = run_main("examples.digits", "--steps", 60)
    wide, narrow = map(float, re.findall(r"float\d\d +([\d.]+)% +1\n", output))
    assert narrow == pytest.approx(wide, abs=0.6)
    assert narrow > 90
    assert float(re.search(r"differ by ([\d.]+)%", output)[1]) < 3


def test_soak(run_main):
    assert run_main("benchmarks.soak", "--steps", 2000).count("checked") == 2


def test_the_benchmarks_peers_compute_the_same_weights(monkeypatch, capsys):
    monkeypatch.setattr(harness, "HAS_TORCH", False)
    step.compare("small", workloads.many(3), jnp.float16, 1)
    assert "checked: the same weights" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "Can't read"), (b"\xff\xfe", "UTF-8"), (b"short", "5000 or more")],
)
def test_bad_text(content, message, tmp_path):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        data.Corpus.of_bytes(tmp_path / "text")


def test_the_notebook_finds_and_cures_its_faults():
    folder = Path(model.__file__).parent
    notebook = nbformat.read(folder / "debugging.ipynb", as_version=4)
    nbclient.NotebookClient(notebook, timeout=600).execute(cwd=str(folder))
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    text = "".join(output.get("text", "") for output in outputs)
    assert "1 of 20 leaves: blocks/0/up/bias." in text
    without, with_scale = map(
        float, re.search(r"without a scale: (\S+), with: (\S+)", text).groups()
    )
    assert with_scale < 3.3 < 5 < without  # an untrained model has about 5.5
    kinds = [kind for output in outputs for kind in output.get("data", {})]
    assert (kinds.count("image/png"), kinds.count("text/html")) == (3, 2)
    assert "keep=['^blocks/0/down/kernel$']" in text
    exact, mended = map(float, re.search(r"float32: (\S+), float16: (\S+)", text).groups())
    assert mended == pytest.approx(exact, rel=0.005)
