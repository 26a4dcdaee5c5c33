"""Describes the public interface. Run it in a release's checkout to record that release."""

import dataclasses
import inspect
import json
import re
from pathlib import Path

import optax_mp as omp

MANUAL = "".join(page.read_text() for page in Path(__file__).parents[1].glob("docs/*.md"))


def arguments(function):
    """`[name, kind, default]` for each argument."""
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def members(cls):
    """The attributes of a class that the manual shows, with the arguments of methods."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("optax_mp")]
    found = {name: getattr(cls, name) for base in ours for name in vars(base) if name[0] != "_"}
    if dataclasses.is_dataclass(cls):
        found |= dict.fromkeys(field.name for field in dataclasses.fields(cls))
    shown = {name: x for name, x in found.items() if re.search(rf"[`.]{name}\b", MANUAL)}
    return {name: arguments(x) if inspect.isfunction(x) else [] for name, x in shown.items()}


def describe(public):
    if inspect.isfunction(public):
        return {"calls": {"()": arguments(public)}}
    return {"calls": members(public), "fields": list(getattr(public, "_fields", ()))}


if __name__ == "__main__":
    rows = (f'"{name}": {json.dumps(describe(getattr(omp, name)))}' for name in omp.__all__)
    print("{\n" + ",\n".join(rows) + "\n}")
