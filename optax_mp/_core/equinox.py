"""Equinox's models, in which a Python number is a setting. Equinox is never imported here."""

import sys
from typing import Any

import jax

from optax_mp._core.trees import PyTree


def imported() -> Any:
    return sys.modules.get("equinox")


def is_model(x: Any) -> bool:
    return imported() is not None and isinstance(x, imported().Module)


def has_float_settings(tree: PyTree) -> bool:
    """Whether a model holds a Python float, such as a dropout rate, which an optimizer would take
    for a weight.
    """
    models = list(filter(is_model, jax.tree.leaves(tree, is_leaf=is_model)))
    return any(type(x) is float for x in jax.tree.leaves(models))
