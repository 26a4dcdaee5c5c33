"""All that the package knows of the inside of optax's combinators.

A combinator such as `optax.chain` returns a closure over the transformations that it combines.
This file tells such a closure by its code object, and reads its variables. Any other function is
opaque, and is only ever called: the user's, and one of optax's whose variables have other names.
"""

import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import optax

from optax_mp._core.trees import PyTree

_ANY = optax.identity()
# For each combinator, an example of it and the variables that are read here.
_EXAMPLES = {
    "chain": (optax.chain(_ANY), {"update_fns"}),
    "named_chain": (optax.named_chain(), {"transforms"}),
    "masked": (optax.masked(_ANY, True), {"inner", "mask"}),
    "partition": (optax.partition({}, None), {"transforms", "param_labels"}),
    "with_extra_args_support": (optax.with_extra_args_support(_ANY), {"tx"}),
    "inject_hyperparams": (optax.inject_hyperparams(optax.identity)(), {"inner_factory"}),
    "identity": (_ANY, set()),
    "set_to_zero": (optax.set_to_zero(), set()),
}
_NAMES = {
    tx.update.__code__: name
    for name, (tx, variables) in _EXAMPLES.items()
    if variables.issubset(tx.update.__code__.co_freevars)
}


class Part(NamedTuple):
    """A transformation inside a combinator, with its state and the gradients that it is given."""

    update: Callable
    state: PyTree
    grads: PyTree


def _is_a_function(mask: Any) -> bool:
    """Whether a mask is a function.

    An Equinox model is callable too, but a mask in its shape has booleans for leaves.
    """
    leaves = jax.tree.leaves(mask)
    return bool(leaves) and all(map(callable, leaves))


def _chosen(grads: PyTree, labels: PyTree, is_chosen: Callable[[Any], bool]) -> PyTree:
    return jax.tree.map(lambda x, grad: grad if is_chosen(x) else optax.MaskedNode(), labels, grads)


class Combinator(NamedTuple):
    """One of optax's combinators, opened.

    `name` is optax's own, such as "chain", or None for an opaque function.
    """

    name: str | None
    variables: Mapping[str, Any]

    @classmethod
    def of(cls, update: Callable) -> "Combinator":
        if not isinstance(update, types.FunctionType) or update.__code__ not in _NAMES:
            return cls(None, {})
        values = (cell.cell_contents for cell in update.__closure__ or ())
        return cls(_NAMES[update.__code__], dict(zip(update.__code__.co_freevars, values)))

    @classmethod
    def running_in(cls, frame: types.FrameType) -> "Combinator":
        name = _NAMES.get(frame.f_code)
        return cls(name, dict(frame.f_locals) if name else {})

    def in_order(self) -> dict[Any, Callable] | None:
        """For a chain, its updates by the keys of their states."""
        if self.name == "chain":
            return dict(enumerate(self.variables["update_fns"]))
        if self.name == "named_chain":
            return {name: tx.update for name, tx in self.variables["transforms"]}
        return None

    def states_so_far(self) -> PyTree:
        """For a running chain, the new states of the transformations that have returned."""
        return self.variables.get("new_state") if self.in_order() else None

    def parts(self, state: PyTree, grads: PyTree) -> list[Part] | None:
        """The transformations that it runs, in order.

        It is None unless the combinator only hands gradients on.
        """
        if (updates := self.in_order()) is not None:
            return [Part(update, state[key], grads) for key, update in updates.items()]
        if self.name == "identity":
            return []
        if self.name == "with_extra_args_support":
            return [Part(self.variables["tx"].update, state, grads)]
        if self.name == "masked":
            mask = self.variables["mask"]
            own = _chosen(grads, mask(grads) if _is_a_function(mask) else mask, bool)
            return [Part(self.variables["inner"].update, state.inner_state, own)]
        if self.name == "partition":
            labels = self.variables["param_labels"]
            labels = labels(grads) if callable(labels) else labels

            def group(label: Any, tx: optax.GradientTransformation) -> Part:
                own = _chosen(grads, labels, lambda x: x == label)
                return Part(tx.update, state.inner_states[label].inner_state, own)

            return [group(*x) for x in self.variables["transforms"].items()]
        return None


def with_inner(update: Any, replaced: Callable[[Any], Any]) -> Callable | None:
    """The same combinator around `replaced(tx)` in place of each `tx`. None for any other function.

    These three give an inner transformation its gradients unchanged, in the caller's own trace.
    """
    name, variables = Combinator.of(update)
    if name == "masked":
        new = {"inner": replaced(variables["inner"])}
    elif name == "partition":
        new = {"transforms": {label: replaced(x) for label, x in variables["transforms"].items()}}
    elif name == "inject_hyperparams":
        new = {"inner_factory": lambda **given: replaced(variables["inner_factory"](**given))}
    else:
        return None
    cells = tuple(map(types.CellType, {**variables, **new}.values()))
    return types.FunctionType(update.__code__, update.__globals__, closure=cells)
