"""Which leaves of a function's argument each of its values is computed from."""

from collections.abc import Callable

import jax

from optax_mp._core.trees import PyTree, by_path
from optax_mp._programs.graph import Call, Value, upstream


class Flow:
    """The graph of `fn(tree)`, with its `inputs` and its `results` by path."""

    def __init__(self, fn: Callable[[PyTree], PyTree], tree: PyTree) -> None:
        program, result = jax.make_jaxpr(fn, return_shape=True)(tree)
        self.call = Call(program)
        self.inputs = dict(zip(by_path(tree), self.call.inputs))
        self.results = dict(zip(by_path(result), self.call.outputs))
        self._paths = {value: path for path, value in self.inputs.items()}

    def inputs_behind(self, *values: Value) -> set[str]:
        return {self._paths[x] for x in upstream(values) if x in self._paths}
