"""Tracing a function on what users pass: trees with leaves that are not arrays, and NNX objects."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from optax_mp._core import nnx
from optax_mp._core.dtypes import SIXTEEN_BITS
from optax_mp._core.trees import PyTree, by_path
from optax_mp._programs import modules, wrappers
from optax_mp._programs.jaxprs import Program

_CLOSED_OVER_MODULE = (
    "optax_mp traces the function, as jit does, so it can't change an NNX object that it only "
    "closes over. Pass the object as an argument."
)
_CLOSED_OVER_ARRAY = (
    "Under autocast a 16-bit argument stands for a float32 one, and here it meets an array that "
    "keeps its 16 bits: one that the function closes over, or casts. Pass that array, such as a "
    "frozen kernel, as an argument too, or cast it with .astype(x.dtype)."
)
CUDNN = (
    "Under autocast a 16-bit argument stands for a float32 one, which cuDNN doesn't take. Leave "
    "implementation='cudnn' out of the model, and use autocast(blockwise(loss, "
    "attention='cudnn')); or cast the query, the key, the value and the bias to 16 bits."
)


def is_array(x: Any) -> bool:
    return (
        isinstance(x, (jax.Array, np.ndarray, jax.ShapeDtypeStruct))
        and x.dtype != jax.dtypes.float0
    )


def _parted(tree: PyTree) -> tuple[list[Any], Callable[[Sequence], PyTree]]:
    """The arrays of `tree`, and a function that puts others in their place."""
    leaves, treedef = jax.tree.flatten(tree)
    rest = [(is_array(x), None if is_array(x) else x) for x in leaves]

    def joined(arrays: Sequence) -> PyTree:
        given = iter(arrays)
        return jax.tree.unflatten(treedef, [next(given) if taken else x for taken, x in rest])

    return list(filter(is_array, leaves)), joined


def _array_count(tree: PyTree) -> int:
    return sum(map(is_array, jax.tree.leaves(tree)))


def _array_paths(tree: PyTree) -> list[str]:
    return [path for path, x in by_path(tree).items() if is_array(x)]


class Traced(NamedTuple):
    program: Program
    inputs: list[Any]
    finish: Callable[[Sequence], PyTree]  # from the program's results to the function's
    names: Sequence[tuple[str, int]] = ()  # each input's path, and how early its argument comes
    first_argument: Sequence[int] = ()  # the positions of its arrays among the inputs
    result_paths: Sequence[str] = ()  # the function's own results; changes to objects may follow


def _as_float32(x: Any) -> Any:
    """The float32 type that stands for a 16-bit array.

    It keeps the mesh, which tells `blockwise` how many devices share the array.
    """
    return jax.typeof(x).update(dtype=np.dtype(np.float32)) if x.dtype in SIXTEEN_BITS else x


def _refuse_16_bit_refs(args: Sequence[PyTree]) -> None:
    for x in jax.tree.leaves(args):
        if isinstance(x, jax.Ref) and x.dtype in SIXTEEN_BITS:
            raise TypeError(
                f"autocast got a {x.dtype} jax.Ref, and would compute with it in 16 bits. Pass its "
                "value, ref[...], and write the result back outside; or keep it in float32."
            )


def trace_pure(fn: Callable, args: Sequence[PyTree], upcast: bool = False) -> Traced:
    """Traces a function of trees.

    With `upcast`, the program takes float32 for the arrays that have 16 bits.

    What is no array stays as it is, like a static argument of `jit`.
    """
    inputs, with_inputs = _parted(args)
    if upcast:
        _refuse_16_bit_refs(args)
    with_outputs = []

    def flat(*arrays: Any) -> list[Any]:
        outputs, joined = _parted(fn(*with_inputs(arrays)))
        with_outputs.append(joined)
        return outputs

    program = jax.make_jaxpr(flat)(*(map(_as_float32, inputs) if upcast else inputs))
    return Traced(program, inputs, with_outputs[0])


def _parameter_names(fn: Callable, count: int) -> list[str]:
    """The names of the first `count` positional arguments."""
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):  # a builtin, for one
        parameters = []
    names = [x.name for x in parameters if x.kind <= x.POSITIONAL_OR_KEYWORD]
    return [*names, *(f"args/{index}" for index in range(len(names), count))][:count]


def _names(trees: Sequence[PyTree], names: Sequence[str]) -> list[tuple[str, int]]:
    """An array in a tree has the path that `cast` knows it by, and a bare one its argument's name.

    Weights mostly come in a tree, and in an early argument.
    """
    found = []
    for rank, (tree, name) in enumerate(zip(trees, names)):
        found += [(name, len(trees))] if is_array(tree) else [(x, rank) for x in _array_paths(tree)]
    return found


@contextlib.contextmanager
def _tracing(fn: Callable, args: tuple, kwargs: dict[str, Any], upcast: bool) -> Iterator[Traced]:
    inside, build = wrappers.opened(fn)
    trees = [*inside, *args, *kwargs.values()]
    names = [*["fn"] * len(inside), *_parameter_names(fn, len(args)), *kwargs]
    result_paths: list[str] = []

    def call(*trees: PyTree) -> PyTree:
        given = trees[len(inside) :]
        keywords = dict(zip(kwargs, given[len(args) :]))
        result = build(list(trees[: len(inside)]))(*given[: len(args)], **keywords)
        result_paths[:] = _array_paths(result)
        return result

    def described(traced: Traced, trees: Sequence[PyTree]) -> Traced:
        start, end = (_array_count(trees[: len(inside) + n]) for n in (0, min(len(args), 1)))
        return traced._replace(
            names=_names(trees, names),
            first_argument=range(start, end),
            result_paths=result_paths,
        )

    outline: Any
    nodes, outline = jax.tree.flatten(trees, lambda x: nnx.is_mutable(x) or nnx.is_state(x))
    places = [index for index, node in enumerate(nodes) if nnx.is_mutable(node)]
    if not places:
        yield described(trace_pure(call, trees, upcast), trees)
        return

    def with_objects(nodes: list[Any], objects: list[Any]) -> list[PyTree]:
        given = dict(zip(places, objects))
        return outline.unflatten(given.get(index, node) for index, node in enumerate(nodes))

    with modules.tracking([nodes[index] for index in places]) as objects:

        def pure(*trees: PyTree) -> tuple[PyTree, modules.Changes]:
            nodes = outline.flatten_up_to(list(trees))
            states = [nodes[index] for index in places]
            return objects.call(lambda x: call(*with_objects(nodes, x)), states)

        def finish(outputs: Sequence) -> PyTree:
            result, changes = traced.finish(outputs)
            objects.update(changes)
            return result

        # Each object's state stands in its place, so its arrays get their paths in the argument.
        trees = with_objects(nodes, objects.states)
        traced = trace_pure(pure, trees, upcast)
        yield described(traced._replace(finish=finish), trees)


def _traces_as_given(fn: Callable, args: tuple, kwargs: dict[str, Any]) -> bool:
    try:
        with _tracing(fn, args, kwargs, upcast=False):
            return True
    except Exception:
        return False


@contextlib.contextmanager
def tracing(fn: Callable, args: tuple, kwargs: dict[str, Any], *, upcast: bool) -> Iterator[Traced]:
    """Traces `fn(*args, **kwargs)`. `fn` may be a module itself.

    NNX objects stay as they are, unless `finish` is called inside the block.
    """
    with contextlib.ExitStack() as stack:
        try:
            traced = stack.enter_context(_tracing(fn, args, kwargs, upcast))
        except Exception as error:
            if type(error).__name__ == "TraceContextError":
                error.add_note(_CLOSED_OVER_MODULE)
            elif upcast and "must be fp16/bf16" in str(error):
                error.add_note(CUDNN)
            elif upcast and "float16" in str(error) and _traces_as_given(fn, args, kwargs):
                error.add_note(_CLOSED_OVER_ARRAY)
            raise
        yield traced
