"""Mistakes in the order of the links. No link sees its neighbours, but the state shows them."""

import collections
import warnings
from collections.abc import Iterator
from typing import Any

import jax

from optax_mp._clipping.limits import ClipState
from optax_mp._core import search
from optax_mp._core.trees import PyTree, by_path, unboxed
from optax_mp._precision.loss_scales import SCALERS
from optax_mp._precision.master_step import MasterState
from optax_mp._precision.wrapper import MixedPrecisionState


def loss_scale(state: PyTree) -> jax.Array | None:
    scalers = search.find(state, SCALERS)
    if len(scalers) > 1:
        raise ValueError(
            f"The optimizer has {len(scalers)} loss scalers, but a loss has one scale. Keep one: "
            "as loss_scale= of a mixed_precision around the rest, or as the first link."
        )
    return unboxed(scalers[0].loss_scale) if scalers else None


def masters(state: PyTree) -> dict[str, jax.Array]:
    """What the wrappers in `state` keep beside the weights, by path."""
    kept = [by_path(node.masters) for node in search.find(state, MasterState)]
    for path, times in collections.Counter(path for paths in kept for path in paths).items():
        if times > 1:
            raise ValueError(
                f"The leaf {path!r} has {times} masters, so each wrapper would undo the other's "
                "steps. Use one wrapper, as the last link, around the whole optimizer."
            )
    return {path: x for leaves in kept for path, x in leaves.items()}


def _chains(node: Any) -> Iterator[tuple]:
    """The states of each `optax.chain` in `node`: plain tuples."""
    if type(node) is tuple:
        yield node
    if isinstance(node, (tuple, dict)):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _chains(child)


def _ends_in_wrapper(link: Any) -> bool:
    if type(link) is tuple and link:
        return _ends_in_wrapper(link[-1])
    if hasattr(link, "hyperparams"):
        return _ends_in_wrapper(link.inner_state)
    return isinstance(link, (MasterState, MixedPrecisionState))


def check_wiring(state: PyTree) -> jax.Array | None:
    """The loss scale, if any. Raises on what is never right, and warns of what rarely is."""
    scale = loss_scale(state)
    masters(state)
    for links in _chains(state):
        for index, link in enumerate(links[:-1]):
            if _ends_in_wrapper(link):
                warnings.warn(
                    "A link follows mixed_precision or fp32_master in the chain, and changes "
                    "updates that the masters have already taken. Move it inside the wrapper.",
                    stacklevel=3,
                )
            if search.find(link, ClipState) and search.find(links[index + 1 :], SCALERS):
                warnings.warn(
                    "A clipper comes before the loss scaler, so it clips gradients that are still "
                    "scaled. Move it after the scaler, or inside mixed_precision.",
                    stacklevel=3,
                )
    return scale
