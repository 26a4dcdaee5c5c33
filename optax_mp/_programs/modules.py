"""NNX's modules, variables, random streams and optimizers, which a function changes in place."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

from optax_mp._core import nnx
from optax_mp._core.dtypes import is_inexact
from optax_mp._core.trees import PyTree


def _plain(x: Any) -> Any:
    if not nnx.is_shared(x):
        return x
    metadata = x.get_metadata() | {"ref": False, "hijax": False}
    return x.var_type.from_metadata(x.get_value(), metadata)


def _are_alike(new: PyTree, old: PyTree) -> bool:
    structure: Any = jax.tree.structure(new)
    return structure == jax.tree.structure(old)


def _is_same(new: PyTree, old: PyTree) -> bool:
    pairs = zip(jax.tree.leaves(new), jax.tree.leaves(old))
    return _are_alike(new, old) and all(a is b for a, b in pairs)


def _in_dtypes_of(new: PyTree, old: PyTree) -> PyTree:
    """Casts changed variables back to their dtypes. A 16-bit variable was float32 in the trace."""
    if not _are_alike(new, old):
        return new
    return jax.tree.map(lambda a, b: jnp.asarray(a, b.dtype) if is_inexact(b) else a, new, old)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Changes:
    """What a function has done to its objects."""

    entries: list[PyTree]  # the variables and arrays that are new or have other values
    changed: list[tuple] = dataclasses.field(metadata={"static": True})  # their paths
    paths: list[tuple] = dataclasses.field(metadata={"static": True})  # those of the others too
    graph: Any = dataclasses.field(metadata={"static": True})


class Objects:
    """Takes objects into a trace, and their changes out of it, in the steps of NNX's own `jit`.

    Attributes:
        states: Each object's arrays. It is None for one that is a part of an earlier one.
    """

    def __init__(self, objects: list[Any], tag: object) -> None:
        self._nnx, self._tag = nnx.imported(), tag
        with self._nnx.split_context(tag) as context:
            self._graph, state = context.split(objects)
        self._entries = dict(self._nnx.to_flat_state(state))
        if any(map(nnx.is_shared, self._entries.values())):
            state = self._nnx.from_flat_state({p: _plain(x) for p, x in self._entries.items()})
        self.states = [state.get(index) for index in range(len(objects))]

    def call(self, fn: Callable[[list[Any]], Any], states: list[PyTree]) -> tuple[Any, Changes]:
        """Inside the trace: calls `fn` on copies of the objects that hold `states`."""
        state = self._nnx.State({index: x for index, x in enumerate(states) if x is not None})
        before = dict(self._nnx.to_flat_state(state))
        with self._nnx.merge_context(self._tag, inner=True) as context:
            copies = context.merge(self._graph, state)
        result = fn(copies)
        with self._nnx.split_context(self._tag) as context:
            graph, state = context.split(copies)
        after = dict(self._nnx.to_flat_state(state))
        changed = [path for path, x in after.items() if not _is_same(x, before.get(path))]
        return result, Changes([after[path] for path in changed], changed, list(after), graph)

    def update(self, changes: Changes) -> None:
        """After the trace: makes the same changes to the objects themselves."""
        new = {
            path: _in_dtypes_of(x, _plain(self._entries.get(path)))
            for path, x in zip(changes.changed, changes.entries)
        }
        only_variables = all(isinstance(x, self._nnx.Variable) for x in new.values())
        has_shared = any(map(nnx.is_shared, self._entries.values()))
        if has_shared:
            is_same_graph = set(changes.paths) == self._entries.keys()
        else:
            is_same_graph = changes.graph.with_no_outer_index() == self._graph
        if only_variables and is_same_graph:
            # A merge would build the objects again, and so tie them to the caller's trace.
            for path, variable in new.items():
                if nnx.is_shared(own := self._entries[path]):
                    own.set_value(variable.get_value())
                else:
                    own.update_from_state(variable)
            return
        if has_shared:
            raise TypeError(
                "The function adds or removes attributes of an NNX object whose variables "
                "are refs or hijax variables, and autocast can't pass that on. The object is "
                "unchanged. Pass nnx.vars_as(model, ref=False, hijax=False)."
            )
        entries = self._entries | new
        state = self._nnx.from_flat_state({path: entries[path] for path in changes.paths})
        with self._nnx.merge_context(self._tag, inner=False) as context:
            context.merge(changes.graph, state)


@contextlib.contextmanager
def tracking(objects: list[Any]) -> Iterator[Objects]:
    tag = object()
    with nnx.imported().update_context(tag):
        yield Objects(objects, tag)
