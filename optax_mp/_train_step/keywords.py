"""Which of a step's keywords go to the loss, and which to the optimizer."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

# For the keywords that it is given, the text of the optimizer's program.
TraceUpdate = Callable[[Collection[str]], str]


def _open_parameters(loss: Callable, positional: int) -> set[str]:
    """The loss's parameters that the weights and the batch leave for keywords."""
    try:
        parameters = list(inspect.signature(loss).parameters.values())
    except (TypeError, ValueError):  # a builtin, for one
        return set()
    return {
        x.name
        for index, x in enumerate(parameters)
        if x.kind is x.KEYWORD_ONLY or (x.kind is x.POSITIONAL_OR_KEYWORD and index >= positional)
    }


def for_the_loss(
    loss: Callable,
    positional: int,
    keywords: Mapping[str, Any],
    trace_update: TraceUpdate,
    harmless: Collection[str],
) -> tuple[str, ...]:
    """The keywords that the loss names.

    It raises if the optimizer reads one of them, or doesn't read all the others.

    optax's transformations accept any keyword, so only a trace tells which they read. The
    `harmless` ones mean something to the optimizer even where they change nothing.
    """
    named = sorted(keywords.keys() & _open_parameters(loss, positional))
    others = {name for name in keywords if name not in named}
    if not keywords:
        return ()

    def program(names: Collection[str]) -> str | None:
        try:
            return trace_update(names)
        except TypeError:  # it needs another keyword, or refuses one of these
            return None

    usual = program(others)
    for name in named:
        if program({*others, name}) not in (None, usual):
            raise TypeError(
                f"Both the loss and the optimizer read {name}=. Pass the loss's by position, or "
                "rename that parameter."
            )
    for name in sorted(others.difference(harmless)) if usual is not None else ():
        if keywords[name] is not None and program(others - {name}) == usual:
            raise TypeError(
                f"The step got {name}=, which nothing reads: the loss has no parameter of that "
                "name, and the optimizer ignores it. Add it to the loss's signature, or leave it "
                "out."
            )
    return tuple(named)
