"""Every call that the last release's manual shows still binds, and means the same."""

import json
from pathlib import Path

import pytest

import optax_mp as omp
from tests.released_interface import describe

RELEASED = json.loads(Path(__file__).with_name("released.json").read_text())
CHANGED = {"kernel_order"}  # each has its step in docs/upgrading.md


def by_position(arguments):
    return [name for name, kind, _ in arguments if kind == "POSITIONAL_OR_KEYWORD"]


@pytest.mark.parametrize("name", RELEASED)
def test_released_calls_still_bind(name):
    then = RELEASED[name]
    assert name in omp.__all__
    now = describe(getattr(omp, name))
    assert now.get("fields") == then.get("fields")
    for call, old in then["calls"].items():
        new = now["calls"][call]
        assert by_position(new)[: len(by_position(old))] == by_position(old)
        defaults = {argument: default for argument, _, default in new}
        for argument, _, default in old:
            assert defaults.pop(argument) == default or default is None or argument in CHANGED
        assert None not in defaults.values()  # no new argument is required
