"""What a state can't tell of an optimizer's wiring, a trace of its `update` does.

In that trace our transformations do no work. They only mark what goes in and what comes out.
"""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import optax
from jax.ad_checkpoint import checkpoint_name

from optax_mp._core import enclosing, links, search, wiring
from optax_mp._core.state_arrays import SCALERS, of_kind
from optax_mp._core.trees import Leaves, PyTree, by_path, map_named
from optax_mp._core.updates import trainable
from optax_mp._core.warn import quietly
from optax_mp._programs import constants
from optax_mp._programs.dataflow import Flow
from optax_mp._programs.graph import Value, upstream

UNSCALED = "by a loss scaler"
MASTERED = "by a master wrapper"
SKIPPED = "by an optimizer that skips"

is_probing = jax.make_user_context(False)


def marked(leaves: Leaves, mark: str) -> Leaves:
    return {path: checkpoint_name(x, f"{mark}:{path}") for path, x in leaves.items()}


def _mark_of(value: Value) -> tuple[str, str]:
    """Its mark and its leaf's path, or two empty texts."""
    name = value.equation.params["name"] if value.name == "name" else ""
    mark, _, path = name.partition(":")
    return mark, path


def _flow(update: Callable[[PyTree], tuple[PyTree, PyTree]], grads: PyTree) -> Flow:
    """Its inputs are the floating gradients. Its results are "0/" an update, or "1/" a state."""

    def run(leaves: Leaves) -> tuple[Leaves, list[Any]]:
        updates, state = update(map_named(leaves.get, grads))
        return trainable(updates), jax.tree.leaves(state)

    with quietly(), is_probing(True):
        return Flow(run, trainable(grads))


def unread(update: Callable[[PyTree], tuple[PyTree, PyTree]], grads: PyTree) -> set[str]:
    """The paths of the gradients on which neither an update nor the new state depends."""
    flow = _flow(update, grads)
    return flow.inputs.keys() - flow.inputs_behind(*flow.results.values())


def _options(value: Value) -> Iterator[Value]:
    """What it may be, but for zeros: a branch may leave a step out."""
    value = value.viewed(["convert_element_type", "copy", "pvary"])
    if value.node and value.node.kind == "cond":
        yield from (x for source in value.sources for x in _options(source))
    elif not constants.is_zero(value):
        yield value


def _faults(flow: Flow, state: PyTree) -> Iterator[str]:
    marks = {x: _mark_of(x) for x in flow.call.all_values() if _mark_of(x)[0]}
    unscaled = {x for x, (mark, _) in marks.items() if mark == UNSCALED}
    for value in unscaled:
        path = marks[value][1]
        if any(x is not flow.inputs.get(path) for x in _options(value.sources[0])):
            yield f"The gradient of {path!r} is changed before the scaler. {wiring.SCALER_FIRST}"
    around = upstream(flow.results.values(), lambda x: () if x in unscaled else x.sources)
    for path in (p for p, x in flow.inputs.items() if x in around and unscaled):
        yield (
            f"The gradient of {path!r} passes the loss scaler by, and is used still scaled. Put "
            "all trained groups inside the one mixed_precision that has the scaler."
        )
    mastered = {path for mark, path in marks.values() if mark == MASTERED}
    must_skip = links.skips_exactly(state)
    for path, update in flow.results.items():
        if not path.startswith("0/"):
            continue
        ends = {_mark_of(x)[0] for x in _options(update)}
        if path[2:] in mastered and ends != {MASTERED}:
            yield f"The update of {path[2:]!r} is changed after its master. {wiring.MASTERS_LAST}"
        if must_skip and not ends <= {MASTERED, SKIPPED}:
            yield (
                f"The update of {path[2:]!r} ends in a transformation that can't skip a step that "
                "overflows. Put the whole optimizer inside mixed_precision, and pass the scaler as "
                "its loss_scale=."
            )


def check(own: Any, *, always: bool = False) -> set[str]:
    """Raises if the optimizer around the state `own` is wired wrongly.

    Returns:
        The paths of the frozen leaves: those whose unscaled gradients nothing reads.
    """
    around = enclosing.updates_around(own)
    wiring.check_running(around)
    whole = around[-1] if around else None
    if whole is None or whole.state is own:
        return set()
    # Without masks, the order in the state is the order for every leaf.
    has_masks = search.find(whole.state, optax.MaskedState)
    if not (always or has_masks):
        return set()
    flow = _flow(whole.again, whole.updates)
    for fault in _faults(flow, whole.state):
        raise ValueError(fault)
    read = {_mark_of(x) for x in upstream(flow.results.values())}
    has_scaler = of_kind(whole.state, *SCALERS)
    return {path for path in by_path(whole.updates) if has_scaler and (UNSCALED, path) not in read}
