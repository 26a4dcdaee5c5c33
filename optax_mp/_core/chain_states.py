"""The chains in an optimizer's state, and which of their transformations skip a step that
overflows.
"""

import collections
from collections.abc import Iterator
from typing import Any

import jax
import optax

from optax_mp._core import search
from optax_mp._core.state_arrays import MASTERS, Kind, kind_of, of_kind
from optax_mp._core.trees import PyTree

INJECTED = optax.InjectHyperparamsState, optax.InjectStatefulHyperparamsState
# These hand each call on, and keep nothing but the states inside them.
_TRANSPARENT = optax.MaskedState, optax.PartitionState


def without_injection(state: Any) -> Any:
    """The state inside that of `optax.inject_hyperparams`."""
    return without_injection(state.inner_state) if isinstance(state, INJECTED) else state


def bare_scalers(state: PyTree) -> list[Any]:
    """The dynamic scalers that are in a chain on their own, not the `loss_scale` of a wrapper."""
    driven = set(map(id, of_kind(of_kind(state, Kind.WRAPPER), Kind.DYNAMIC_SCALER)))
    return [x for x in of_kind(state, Kind.DYNAMIC_SCALER) if id(x) not in driven]


def _is_our_optimizer(node: Any) -> bool:
    """Whether this is the state of `adamw` or `lion`, with a direction, a decay and a rate, or of
    `muon`, with two groups.
    """
    if isinstance(node, optax.PartitionState) and node.inner_states.keys() == {"muon", "adamw"}:
        node = node.inner_states["muon"].inner_state
    return type(node) is tuple and len(node) == 3 and kind_of(node[0]) is Kind.DIRECTION


def skips(member: Any) -> bool:
    """Whether it leaves the weights and its own state alone when a scaler before it overflows."""
    return kind_of(member) in (*MASTERS, Kind.COMPRESSION) or _is_our_optimizer(member)


def of_chain(node: Any) -> list[Any]:
    """The transformations of a chain in their order, with the chains inside it spelled out.

    The state of `optax.chain` is a plain tuple, and that of `named_chain` a dictionary.
    """
    if isinstance(node, collections.OrderedDict) or (type(node) is tuple and not skips(node)):
        parts = node.values() if isinstance(node, dict) else node
        return [member for part in parts for member in of_chain(part)]
    inside = without_injection(node)
    is_scheduled = getattr(node, "hyperparams_states", None)
    return [node] if inside is node or is_scheduled else of_chain(inside)


def inside(member: Any) -> list[list[Any]]:
    """The chains that a combinator runs."""
    if isinstance(member, optax.PartitionState):
        return [[group] for group in member.inner_states.values()]
    fields = member._asdict() if search.is_record(member) else {}
    return [of_chain(x) for name, x in fields.items() if name.endswith("state")]


def all_chains(state: PyTree) -> Iterator[list[Any]]:
    yield of_chain(state)
    for _, record in search.walk(state):
        # The parts of these two are records of their own.
        if not (isinstance(record, optax.PartitionState) or kind_of(record) is Kind.WRAPPER):
            yield from inside(record)


def _holds_one_that_skips(member: Any) -> bool:
    return skips(member) or any(_holds_one_that_skips(x) for chain in inside(member) for x in chain)


def _remembers(member: Any) -> bool:
    """Whether an overflow would leave a trace in its state. Our own skip it themselves."""
    if kind_of(member) in (Kind.CLIPPER, Kind.AVERAGE) or isinstance(member, optax.ZeroNansState):
        return False
    if isinstance(member, _TRANSPARENT):
        return any(_remembers(x) for chain in inside(member) for x in chain)
    return bool(jax.tree.leaves(member))


def after_the_scaler(chain: list[Any]) -> list[Any] | None:
    """The transformations that follow a bare dynamic scaler, or None if there is none."""
    for index, member in enumerate(chain):
        if bare_scalers(member):
            within = (x for each in inside(member) for x in after_the_scaler(each) or ())
            return [*within, *chain[index + 1 :]]
    return None


def moving_on(chain: list[Any]) -> Iterator[Any]:
    """The transformations before or around one that skips, whose states wouldn't wait for it."""
    last = max((index for index, x in enumerate(chain) if _holds_one_that_skips(x)), default=-1)
    for member in (x for x in chain[: last + 1] if not skips(x)):
        if not _holds_one_that_skips(member):
            yield from filter(_remembers, [member])
        elif isinstance(member, (*_TRANSPARENT, optax.ApplyIfFiniteState)):
            yield from (x for each in inside(member) for x in moving_on(each))
        else:
            yield member


def is_stateless_group(member: Any) -> bool:
    """Whether it is a group with no state, as `optax.set_to_zero` under a mask is.

    The state doesn't tell whether it is that.
    """
    return isinstance(member, optax.MaskedState) and type(member.inner_state) is optax.EmptyState


def ends_in_a_skip(chain: list[Any]) -> bool:
    stepping = [x for x in chain if not is_stateless_group(x) and kind_of(x) is not Kind.AVERAGE]
    if not stepping or skips(last := stepping[-1]):
        return bool(stepping)
    groups = [x for x in inside(last) if not all(map(is_stateless_group, x))]
    is_passed_on = isinstance(last, (*_TRANSPARENT, optax.ApplyIfFiniteState))
    return is_passed_on and bool(groups) and all(map(ends_in_a_skip, groups))


def skips_exactly(state: PyTree) -> bool:
    """Whether an overflow of a bare scaler moves nothing but the scale.

    optax's optimizers step on zeros, and so move.
    """
    chain = after_the_scaler(of_chain(state))
    return chain is not None and ends_in_a_skip(chain)


def has_stateless_groups(state: PyTree) -> bool:
    """Whether the state has a stateless group outside our own optimizers and wrappers."""

    def within(chain: list[Any]) -> bool:
        others = [x for x in chain if not skips(x)]
        return any(is_stateless_group(x) or any(map(within, inside(x))) for x in others)

    return within(of_chain(state))
