"""The transformations that each gradient passes through, and the mistakes that those show.

`_core.wiring` judges a state alone. But a state doesn't say which leaves a mask lets through, nor
whether a transformation without a state freezes its leaves or trains them.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol, runtime_checkable

from optax_mp._chains.combinators import Combinator, Part
from optax_mp._chains.enclosing import Running, Surroundings
from optax_mp._core import chain_states, wiring
from optax_mp._core.dtypes import is_inexact
from optax_mp._core.state_arrays import MASTERS, SCALERS, Kind, kind_of, of_kind
from optax_mp._core.trees import PyTree, by_path


@runtime_checkable
class Freezing(Protocol):
    """The `update` of a master wrapper, whose inner optimizer may freeze some leaves."""

    def unread(self, state: PyTree, params: PyTree, extra: dict[str, Any]) -> set[str]:
        """The paths of the gradients that it doesn't read."""


class Stage(NamedTuple):
    """A transformation that can't be opened any further, and what it does to a gradient."""

    part: Part
    freezes: bool
    unscales: bool
    has_masters: bool
    skips: bool
    is_average: bool


Routes = dict[str, list[Stage]]


def _stages(parts: list[Part]) -> Iterator[Stage]:
    for part in parts:
        combinator, state = Combinator.of(part.update), part.state
        if (inside := combinator.parts(state, part.grads)) is not None:
            yield from _stages(inside)
            continue
        yield Stage(
            part,
            freezes=combinator.name == "set_to_zero",
            unscales=bool(of_kind(state, *SCALERS)),
            has_masters=bool(of_kind(state, *MASTERS)),
            skips=chain_states.ends_in_a_skip(chain_states.of_chain(state)),
            is_average=kind_of(chain_states.without_injection(state)) is Kind.AVERAGE,
        )


def _routes(parts: list[Part], grads: PyTree) -> Routes:
    found: Routes = {path: [] for path, x in by_path(grads).items() if is_inexact(x) and x.size}
    for stage in _stages(parts):
        for path in found.keys() & by_path(stage.part.grads).keys():
            found[path].append(stage)
    return found


def of_optimizer(update: Callable, state: PyTree, params: PyTree) -> Routes:
    return _routes([Part(update, state, params)], params)


def _of_running(running: list[Running]) -> Iterator[tuple[PyTree, Routes]]:
    """The running combinators, each with its state, but for those that are already opened as a part
    of an outer one.
    """
    outer_is_opened = False
    for call in reversed(running):
        if outer_is_opened and call.is_called_by_optax:
            outer_is_opened = call.combinator.name not in (None, "inject_hyperparams")
            continue
        parts = call.combinator.parts(call.state, call.updates)
        outer_is_opened = parts is not None
        if parts is not None:
            yield call.state, _routes(parts, call.updates)


def _faults_of_scaling(path: str, route: list[Stage]) -> Iterator[str]:
    scaler = next((index for index, x in enumerate(route) if x.unscales), None)
    if scaler is None and not (route and route[0].freezes):
        yield (
            f"The gradient of {path!r} passes the loss scaler by, and is used still scaled. Put "
            "all trained groups inside the one mixed_precision that has the scaler, and freeze the "
            "others with optax.set_to_zero or optax.freeze."
        )
    if scaler is not None and not all(x.freezes for x in route[:scaler]):
        yield f"The gradient of {path!r} is changed before the scaler. {wiring.SCALER_FIRST}"


def _faults(state: PyTree, routes: Routes, must_skip: bool) -> Iterator[str]:
    has_scaler = bool(of_kind(state, *SCALERS))
    for path, route in routes.items():
        if has_scaler:
            yield from _faults_of_scaling(path, route)
        if any(x.has_masters for x in route[:-1]):
            yield f"The update of {path!r} is changed after its master. {wiring.MASTERS_LAST}"
        stepping = [x for x in route if not x.is_average]
        if must_skip and not (stepping and (stepping[-1].skips or stepping[-1].freezes)):
            yield (
                f"The update of {path!r} ends in a transformation that can't skip a step that "
                "overflows. Put the whole optimizer inside mixed_precision, and pass the scaler as "
                "its loss_scale=."
            )


def checked(around: Surroundings) -> list[Routes]:
    """The routes through the running combinators. Raises if the optimizer is wired wrongly."""
    wiring.check(around.state)
    for call in around.running:
        wiring.check_combinator(call.factory, call.state)
    found, promises_a_skip = [], chain_states.skips_exactly(around.state)
    for state, routes in _of_running(around.running):
        must_skip = promises_a_skip and chain_states.ends_in_a_skip(chain_states.of_chain(state))
        for fault in _faults(state, routes, must_skip):
            raise ValueError(fault)
        found.append(routes)
    return found


def frozen_after_the_scaler(routes: Routes, extra: dict[str, Any]) -> set[str]:
    """The paths whose unscaled gradients nothing reads."""
    following = {
        path: after
        for path, route in routes.items()
        for before, after in itertools.pairwise(route)
        if before.unscales
    }
    frozen = {path for path, stage in following.items() if stage.freezes}
    for stage in {id(x): x for x in following.values()}.values():
        update, state, grads = stage.part
        if isinstance(update, Freezing):
            frozen |= {x for x in update.unread(state, grads, extra) if following.get(x) is stage}
    return frozen
