import json
import os
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import pytest

from benchmarks import exactness, harness
from benchmarks.device import __main__ as device
from benchmarks.device import programs, runner, timing
from benchmarks.device.courses import COURSES
from benchmarks.device.runner import Row
from optax_mp._formats import quantization


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_every_kind_of_row_runs_at_a_small_size(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(harness, "HAS_TORCH", False)
    # `make accelerators` runs every mode, as the H100's compiler made it.
    modes = {name: exactness.MODES[name] for name in ("stochastic", "stochastic, factored")}
    monkeypatch.setattr(exactness, "MODES", modes)
    monkeypatch.setattr(exactness, "NARROW", {"Adam, int8": exactness.NARROW["Adam, int8"]})
    arguments = ["--small", "--rows", "remainder", "--output", str(tmp_path / "results")]
    arguments += ["--parts", *device.PARTS[1:]]
    monkeypatch.setattr(sys, "argv", ["device", *arguments])
    device.main()
    results = lines(tmp_path / "results")
    assert [x["name"] for x in results[:3]] == ["optax by hand", "annotated by hand", "autocast"]
    assert {x["part"] for x in results} == set(device.PARTS[1:])
    assert all(x["checked"] if x["part"] == "exactness" else x["speed"] > 0 for x in results)
    forms = programs.BLOCKWISE, programs.OFFLOAD, programs.IN_BACKWARD
    assert [len(x["checked"]) for x in results if x["name"] in forms] == [1, 1, 1]
    assert "| train | remainder |" in capsys.readouterr().out


def test_the_races_run_at_a_small_size(monkeypatch, tmp_path):
    monkeypatch.setattr(harness, "HAS_TORCH", False)
    arguments = ["--small", "--parts", "races", "--output", str(tmp_path / "results")]
    monkeypatch.setattr(sys, "argv", ["device", *arguments, "--races", *list(COURSES)[1:]])
    device.main()
    results = lines(tmp_path / "results")
    assert all(x["checked"] for x in results)
    assert [x["part"] for x in results if x["name"] == "train_step"] == list(COURSES)[1:]


def test_importing_it_leaves_the_allocator_alone():
    script = "import os, benchmarks.device.__main__, benchmarks.device.races; print(*os.environ)"
    environment = {k: x for k, x in os.environ.items() if not k.startswith("XLA_")}
    names = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert "XLA_" not in names


@pytest.mark.parametrize("name", ["Adam, int8", "Lion, int8", "Muon, int8_columns"])
def test_the_check_of_small_leaves_sees_saturated_bytes(name, monkeypatch):
    """All bits set, as CUDA 13.0 once stored them."""
    found = {}
    monkeypatch.setattr(exactness, "WIRINGS", {"bare": exactness.WIRINGS["bare"]})
    checks = exactness.Checks("cpu", require=lambda holds, claim: found.update({claim: holds}))
    checks.small_leaves(name)
    monkeypatch.setattr(quantization, "_round", lambda x, *_: jnp.full(x.shape, -1))
    with jax.make_user_context(False)(True):  # so that no trace is reused
        checks.small_leaves(name)
    assert list(found.values()) == [True, False]


def test_every_real_row_has_an_estimate_and_the_first_ones_exist():
    parts = programs.programs(programs.FULL, "gpu")
    timed = {(part, name) for part in parts for name in parts[part]}
    estimated = {tuple(key.split(": ")) for key in json.loads(device.ESTIMATES.read_text())}
    assert timed - estimated == {("gradients", programs.CUDNN)}
    assert set(device.FIRST) <= timed | {row[:2] for row in device._exactness_rows(programs.FULL)}


@pytest.mark.parametrize("error", [MemoryError("out of memory\nand more"), SystemExit("wrong")])
def test_a_failing_row_loses_nothing(error, tmp_path):
    def fail():
        assert [x["name"] for x in lines(tmp_path / "results")] == ["before"]
        raise error

    rows = [
        Row("steps", "before", lambda: {"ms": 6.0}, "before"),
        Row("steps", "failing", fail, "before"),
        Row("steps", "after", lambda: {"ms": 2.0}, "before", estimate=1.5),
        Row("steps", "with no baseline", lambda: {"ms": 1.0}, "failing"),
    ]
    runner.run(rows, 60, tmp_path / "results")
    _, failing, after, last = lines(tmp_path / "results")
    assert failing["failed"] in (["MemoryError: out of memory"], ["SystemExit: wrong"])
    assert (after["speed"], after["estimate"], last["ms"]) == (3, 1.5, 1)


def test_no_row_starts_that_may_pass_the_budget(monkeypatch, tmp_path, capsys):
    done = []
    monkeypatch.setattr(runner, "time", types.SimpleNamespace(monotonic=lambda: 40 * len(done)))
    rows = [Row("steps", name, lambda: done.append(1) or {"ms": 1.0}) for name in "abcd"]
    assert len(runner.run(rows, 100, tmp_path / "results")) == 2
    assert "No time was left for: steps: c; steps: d" in capsys.readouterr().out


def test_a_wrong_form_fails_and_is_not_timed():
    x = jax.ShapeDtypeStruct((4,), "float32")
    doubled = programs.Program(lambda p, s, g: (p, 2 * g), jnp.zeros_like, x, x)
    result = timing.timed(doubled._replace(plain=lambda p, s, g: (p, g)), 1)
    assert result == {"failed": ["the plain form's, to 1e+00"]}


def test_a_pytorch_without_the_device_is_skipped(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr("benchmarks.torch_peer", types.SimpleNamespace(DEVICE="cpu"), raising=False)
    assert timing.timed_in_torch(None, 1).keys() == {"skipped"}


def test_exactness_needs_no_cpu_back_end(monkeypatch):
    config = types.SimpleNamespace(jax_platforms="cuda")
    only_a_gpu = types.SimpleNamespace(config=config, devices={None: ["the GPU"]}.__getitem__)
    monkeypatch.setattr(exactness, "jax", only_a_gpu)
    assert exactness._reference_device() == "the GPU"
