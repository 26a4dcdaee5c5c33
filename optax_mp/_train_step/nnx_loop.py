"""`step(model, optimizer, *batch)`, which changes NNX objects in place, as `nnx.jit` does."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax

from optax_mp._core import nnx
from optax_mp._core.trees import PyTree, by_path
from optax_mp._train_step import model_state
from optax_mp._train_step.loops import Arguments, Finish, Loop, code_of_keywords

_BY_HAND = "Write the step under nnx.jit, with optax_mp.value_and_grad and optax_mp.autocast."


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Place:
    """Stands in the batch for an object, such as an `nnx.Rngs`, whose arrays are model state."""

    index: int


def _unboxed(tree: PyTree) -> PyTree:
    """With each variable's value in its place, as an `nnx.Optimizer` gives them to optax."""

    def value(x: Any) -> Any:
        if nnx.is_shared(x):
            raise TypeError(
                "train_step can't donate variables that are refs or hijax variables. Pass "
                "nnx.vars_as(model, ref=False, hijax=False)."
            )
        return x.get_raw_value() if nnx.is_variable(x) else x

    return jax.tree.map(value, tree, is_leaf=nnx.is_variable)


def _split(objects: list[Any], trained: Any) -> tuple[Any, PyTree, PyTree]:
    """The graph, the model's trained variables, and all other variables of all objects.

    The objects are split together, so that what they share stays shared.
    """
    flax = nnx.imported()
    is_trained = flax.filterlib.to_predicate(trained)
    graph, params, others = flax.split(
        objects, lambda path, x: path[0] == 0 and is_trained(path[1:], x), ...
    )
    return graph, params.get(0, flax.State({})), others


@dataclasses.dataclass(frozen=True)
class _NnxLoop(Loop):
    graph: Any
    trained: Any = dataclasses.field(compare=False)  # a filter; the weights' tree shows its effect
    metrics: tuple[int, ...]  # the places of the `nnx.Metric`s among the objects

    @property
    def before_the_batch(self) -> int:
        return 1

    def loss(self, loss: Callable, has_aux: bool) -> Callable:
        flax = nnx.imported()

        def with_changes(params: PyTree, old: PyTree, *batch: Any, **keywords: Any) -> Any:
            objects = flax.merge(self.graph, flax.State({0: params}), old)
            graph = _split(objects, self.trained)[0]
            batch, keywords = jax.tree.map(
                lambda x: objects[x.index] if isinstance(x, _Place) else x,
                (batch, keywords),
                is_leaf=lambda x: isinstance(x, _Place),
            )
            result = loss(objects[0], *batch, **keywords)
            new_graph, new_params, new = _split(objects, self.trained)
            if new_graph != graph:
                raise TypeError(
                    "The loss adds, removes or sets attributes of an NNX object, which train_step "
                    "can't pass on. Call model.train() outside the loss, and nnx.pop what it sows, "
                    f"to return that with has_aux=True. {_BY_HAND}"
                )
            before = by_path(params)
            for path, x in by_path(_unboxed(new_params)).items():
                if x is not before[path]:
                    raise TypeError(
                        f"The loss changes {path!r}, which the optimizer trains. Give the "
                        "nnx.Optimizer a wrt that leaves it out, such as nnx.Param."
                    )
            return model_state.reported(result, has_aux, old, _unboxed(new))

        return with_changes

    def is_statistic(self, path: str) -> bool:
        """A metric would be left with a count and no total."""
        return int(path.partition("/")[0]) not in self.metrics

    def decorator(self, compiler_options: dict[str, Any] | None) -> str:
        """`nnx.jit` takes no options for the compiler."""
        flags = " ".join(f"--{name}={x}".lower() for name, x in (compiler_options or {}).items())
        comment = f'  # with XLA_FLAGS="{flags}"' if flags else ""
        return f"@nnx.jit(donate_argnums=(0, 1)){comment}"

    def code(self, has_aux: bool, loss_keywords: Sequence[str], passes_value: bool) -> list[str]:
        named, passed, needed = code_of_keywords(has_aux, loss_keywords, passes_value)
        aux = ", has_aux=True" * has_aux
        return [
            f"def step(model, optimizer, *batch{named}, **extra):",
            "    old = nnx.clone(nnx.state(model, nnx.BatchStat))",
            f"    value, grads = omp.value_and_grad(loss, optimizer{aux})(model, *batch{passed})",
            f"    optimizer.update(model, grads{needed}, **extra)",
            "    new = nnx.state(model, nnx.BatchStat)",
            "    nnx.update(model, omp.keep_if_skipped(optimizer, new, old))",
            "    return value",
        ]


def of_objects(args: tuple, keywords: dict[str, Any]) -> tuple[Loop, Arguments, Finish]:
    flax = nnx.imported()
    model, optimizer, *batch = args
    if type(optimizer).update is not flax.Optimizer.update:
        raise TypeError(
            f"{type(optimizer).__name__} has an update of its own, which train_step would not "
            f"call. Use nnx.Optimizer. {_BY_HAND}"
        )
    objects = [model]

    def taken_out(x: Any) -> Any:
        if not nnx.is_mutable(x):
            return x
        objects.append(x)
        return _Place(len(objects) - 1)

    rest = jax.tree.map(
        taken_out, (tuple(batch), keywords), is_leaf=lambda x: nnx.is_mutable(x) or nnx.is_state(x)
    )
    graph, params, others = _split(objects, optimizer.wrt)

    def finish(params: PyTree, state: PyTree, others: PyTree, value: Any) -> Any:
        flax.update(model, params)
        flax.update(objects, others)
        flax.update(optimizer.opt_state, flax.state(state))
        optimizer.step.set_value(optimizer.step.get_value() + 1)
        return value

    arguments = Arguments(*_unboxed((params, optimizer.opt_state, others)), *rest)
    metrics = tuple(index for index, x in enumerate(objects) if isinstance(x, flax.Metric))
    return _NnxLoop(optimizer.tx, True, graph, optimizer.wrt, metrics), arguments, finish
