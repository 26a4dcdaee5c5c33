"""The input of a checkpointed layer waits for the backward pass in the host's memory."""

from collections.abc import Callable, Collection
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name

from optax_mp._core.dtypes import is_floating
from optax_mp._programs import jaxprs
from optax_mp._programs.graph import Call, Node, Value

_NAME = "offloaded by blockwise"
_TO_THE_HOST = jax.checkpoint_policies.save_and_offload_only_these_names(
    names_which_can_be_saved=[],
    names_which_can_be_offloaded=[_NAME],
    offload_src="device",
    offload_dst="pinned_host",
)


def inputs_of(checkpoint: Node, call: Call, activations: Collection[Value]) -> list[Value]:
    """The activations that only this checkpoint reads.

    What all layers read, such as an encoder's result, is kept once anyway.
    """
    if checkpoint.kind != "checkpoint" or not jaxprs.has_matmuls(checkpoint.calls[0].program):
        return []

    def is_its_own(x: Value) -> bool:
        is_made_here = x.node in call.nodes or (x in call.inputs and x.node is None and x.sources)
        return bool(is_made_here) and sum(y.kind == "checkpoint" for y in call.readers[x]) == 1

    found = (x for x in checkpoint.operands if x in activations and is_floating(x.dtype))
    return [x for x in dict.fromkeys(found) if len(x.shape) > 1 and is_its_own(x)]


def policy(checkpoint: Node) -> Callable:
    """A policy that offloads the named inputs, beside what the checkpoint's own policy saves."""
    own = jaxprs.checkpoint_options(checkpoint.equation)["policy"]

    def either(primitive: Any, *args: Any, **params: Any) -> Any:
        chosen = _TO_THE_HOST if own is None or params.get("name") == _NAME else own
        return chosen(primitive, *args, **params)

    return either


def naming(inputs: Collection[Value]) -> Callable:
    """An `around` for `task_of_call`, which names these inputs so that the policy finds them."""

    def around(body: Callable, outer: dict[Value, Any]) -> Callable:
        def named(*args: Any) -> Any:
            marked = {x: checkpoint_name(outer[x], _NAME) for x in inputs if x in outer}
            return body(*args, outer=outer | marked)

        return named

    return around
