"""Real processes: two hosts, and a run that is killed."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

SHARDED = "tests.integration.small_sharded"


@contextlib.contextmanager
def started(*arguments):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1"}
    command = [sys.executable, "-m", *map(str, arguments)]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, cwd=Path(__file__).parents[2], env=environment
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def finished(process):
    output, _ = process.communicate(timeout=600)
    assert process.returncode == 0
    return output.splitlines()


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def test_an_overflow_on_one_host_makes_both_skip():
    command = "tests.integration.two_hosts", free_address()
    with started(*command, 0) as first, started(*command, 1) as second:
        for process in (first, second):
            results = [line for line in finished(process) if line.startswith("result")]
            assert results == ["result 1.0 2.0 ['<root>']", "result 0.5 2.0 ['<root>']"]


def test_the_example_runs_on_two_hosts_with_a_cold_and_a_warm_cache(monkeypatch, tmp_path):
    """In the second run process 0 loads the step, and process 1 compiles it."""
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    last = set()
    for _ in range(2):
        command = SHARDED, "--steps", 6, "--coordinator", free_address(), "--processes", 2
        with started(*command) as first, started(*command, "--process-id", 1) as second:
            last |= {finished(process)[-1] for process in (first, second)}
        assert list(tmp_path.glob("jit_step*"))
    assert len(last) == 1
    assert last.pop().startswith("devices: 2")


def test_a_killed_run_ends_with_the_same_bits(tmp_path):
    command = SHARDED, "--steps", 20, "--save-every", 5  # in the middle of a window
    with started(*command, "--checkpoint-dir", tmp_path) as victim:
        assert victim.stdout.readline().startswith("step 5")
        victim.send_signal(signal.SIGKILL)
        assert victim.wait() == -signal.SIGKILL
    with started(*command, "--checkpoint-dir", tmp_path) as resumed, started(*command) as alone:
        lines = finished(resumed)
        assert lines[0] in ("resumed after step 5", "resumed after step 10")
        assert lines[-1] == finished(alone)[-1]
