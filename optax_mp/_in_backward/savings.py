"""Whether freeing the gradients would lower a step's peak, judged from its shapes."""

from collections.abc import Sequence

from optax_mp._programs import costs, liveness
from optax_mp._programs.graph import Call, Node, Value

_LEAST_SHARE = 0.1  # of a low estimate of the temporaries, that is worth a second backward pass


def _size(node: Node | None) -> float:
    return costs.bytes_on_a_device(node.results[0]) if node else 0


def why_none(gradients: Sequence[Value], call: Call) -> str | None:
    """The reason that there is nothing to save, with the remedy. A small step is never judged."""
    matmuls = [x for x in call.walk() if x.name == "dot_general"]
    forward = max((x for x in matmuls if not x.is_backward), key=_size, default=None)
    backward = max((x for x in matmuls if x.is_backward), key=_size, default=None)
    freed = costs.resident(gradients)
    if forward and _size(forward) > max(freed + _size(backward), costs.LARGE_BYTES):
        return (
            f"The array {forward.results[0].shape}, made at {forward.source_line}, outweighs all "
            "gradients, and comes before them. Put blockwise around the loss first."
        )
    temporaries = liveness.temporary_bytes(call)
    if temporaries > costs.LARGE_BYTES and freed < _LEAST_SHARE * temporaries:
        return (
            f"The gradients are at most {freed / temporaries:.1%} of the step's temporaries. "
            "Remove it, or first shrink the activations, with jax.checkpoint and blockwise."
        )
    return None
