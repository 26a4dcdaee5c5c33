"""Describes the public interface. Run it in a release's checkout to record that release."""

import dataclasses
import inspect
import json
import re
from pathlib import Path

import optax_mp as omp


def arguments(function):
    """`[name, kind, default]` for each argument."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def members(cls, is_shown):
    """A class's own public attributes, with the arguments of methods."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("optax_mp")]
    found = {name: getattr(cls, name) for base in ours for name in vars(base) if name[0] != "_"}
    if dataclasses.is_dataclass(cls):
        found |= dict.fromkeys(field.name for field in dataclasses.fields(cls))
    shown = {name: x for name, x in found.items() if is_shown(name)}
    return {name: arguments(x) if inspect.isfunction(x) else [] for name, x in shown.items()}


def describe(public, is_shown=lambda name: True):
    if inspect.isfunction(public):
        return {"calls": {"()": arguments(public)}}
    return {"calls": members(public, is_shown), "fields": list(getattr(public, "_fields", ()))}


if __name__ == "__main__":
    manual = "".join(page.read_text() for page in Path(__file__).parents[1].glob("docs/*.md"))

    def in_manual(name):
        return re.search(rf"[`.]{name}\b", manual)

    rows = (f'"{x}": {json.dumps(describe(getattr(omp, x), in_manual))}' for x in omp.__all__)
    print("{\n" + ",\n".join(rows) + "\n}")
