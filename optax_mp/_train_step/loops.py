"""The calls that a step takes: trees, a Flax `TrainState`, or an NNX model and its optimizer.

Each kind of loop takes its arguments apart into the same `Arguments`, and puts the step's results
back in the strategy that its user expects. All else in this folder knows only the `Arguments`.
"""

import dataclasses
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import optax

from optax_mp._core import nnx
from optax_mp._core.trees import PyTree, is_pair, replace
from optax_mp._train_step import model_state


class Arguments(NamedTuple):
    params: PyTree
    state: PyTree
    model_state: PyTree  # what the loss may change, and the optimizer doesn't train
    batch: tuple
    keywords: dict[str, Any]


# From the new weights, optimizer state and model state, and the loss's result, to the step's.
Finish = Callable[[PyTree, PyTree, PyTree, Any], Any]


@dataclasses.dataclass(frozen=True)
class Loop:
    """All that a step's program depends on, beside its `Arguments`."""

    tx: optax.GradientTransformation
    is_mutable: bool

    @property
    def before_the_batch(self) -> int:
        """How many arguments the user's loss takes before the batch."""
        return 1 + self.is_mutable

    def loss(self, loss: Callable, has_aux: bool) -> Callable:
        """If `is_mutable`, a function of the weights, the model state and the batch.

        It returns the loss, and beside it the user's result and the model state's changes.
        """
        if not self.is_mutable:
            return loss

        @functools.wraps(loss, updated=())
        def with_changes(params: PyTree, old: PyTree, *batch: Any, **keywords: Any) -> Any:
            # The loss gets its own containers, which it may change in place.
            returned = loss(params, replace(old, {}), *batch, **keywords)
            if not is_pair(returned):
                raise TypeError(
                    "With mutable=, the loss must return (value, new_model_state), and with "
                    "has_aux=True ((value, aux), new_model_state)."
                )
            return model_state.reported(returned[0], has_aux, old, returned[1])

        return with_changes

    def is_statistic(self, path: str) -> bool:
        """Whether a skipped step keeps the old value, if this leaf of the model state floats."""
        return True

    def decorator(self, compiler_options: dict[str, Any] | None) -> str:
        more = f", compiler_options={compiler_options!r}" if compiler_options else ""
        return f"@jax.jit(donate_argnums=(0, 1){more})"

    def code(self, has_aux: bool, loss_keywords: Sequence[str], passes_value: bool) -> list[str]:
        """The step as a user would write it. For a `TrainState`, it is the step on its fields."""
        named, passed, needed = code_of_keywords(has_aux, loss_keywords, passes_value)
        update = f"    updates, state = tx.update(grads, state, params{needed}, **extra)"
        if not self.is_mutable:
            aux = ", has_aux=True" * has_aux
            return [
                f"def step(params, state, *batch{named}, **extra):",
                f"    value, grads = omp.value_and_grad(loss, state{aux})(params, *batch{passed})",
                update,
                "    return optax.apply_updates(params, updates), state, value",
            ]
        return [
            f"def step(params, state, model_state, *batch{named}, **extra):",
            "    def with_aux(params):",
            f"        value, new = loss(params, model_state, *batch{passed})",
            f"        return value{'[0]' * has_aux}, (value, new)",
            "    gradient = omp.value_and_grad(with_aux, state, has_aux=True)",
            "    (_, (value, new)), grads = gradient(params)",
            update,
            "    kept = omp.keep_if_skipped(state, new, model_state)  # for statistics alone",
            "    return optax.apply_updates(params, updates), state, kept, value",
        ]


def code_of_keywords(
    has_aux: bool, loss_keywords: Sequence[str], passes_value: bool
) -> tuple[str, str, str]:
    """The ends of three lists of arguments: the step's, the loss's and the optimizer's."""
    return (
        "".join(f", {name}" for name in loss_keywords),
        "".join(f", {name}={name}" for name in loss_keywords),
        f", value=value{'[0]' * has_aux}" * passes_value,
    )


def _arguments(args: tuple, count: int, call: str) -> tuple:
    if len(args) < count:
        raise TypeError(f"The step got too few positional arguments. Call step({call}, *batch).")
    return args


def of_trees(
    tx: optax.GradientTransformation, mutable: bool, args: tuple, keywords: dict[str, Any]
) -> tuple[Loop, Arguments, Finish]:
    if args and (nnx.is_object(args[0]) or is_train_state(args[0])):
        raise TypeError(
            f"The step got a {type(args[0]).__name__}, which comes with an optimizer of its own. "
            "Leave tx out: train_step(loss) takes a TrainState, or an NNX model and its "
            "nnx.Optimizer."
        )
    if mutable:
        params, state, own, *batch = _arguments(args, 3, "params, state, model_state")
        return Loop(tx, True), Arguments(params, state, own, tuple(batch), keywords), lambda *x: x

    def finish(params: PyTree, state: PyTree, _: None, value: Any) -> tuple:
        return params, state, value

    params, state, *batch = _arguments(args, 2, "params, state")
    return Loop(tx, False), Arguments(params, state, None, tuple(batch), keywords), finish


def _train_state_class() -> Any:
    """None unless the user has imported Flax's."""
    return getattr(sys.modules.get("flax.training.train_state"), "TrainState", None)


def is_train_state(x: Any) -> bool:
    return isinstance(x, _train_state_class() or ())


def _check_train_state(given: Any, field: str | None) -> None:
    by_hand = "Write the step under jax.jit, with optax_mp.value_and_grad and optax_mp.autocast."
    if type(given).apply_gradients is not _train_state_class().apply_gradients:
        raise TypeError(
            f"{type(given).__name__} has an apply_gradients of its own, which train_step would "
            f"not call. For an average of the weights, use optax_mp.track_ema. {by_hand}"
        )
    if hasattr(given.params, "keys") and "_overwrite_with_gradient" in given.params:
        raise TypeError(
            "The params have the scales of Flax's float8 layers, which train_step would train. "
            f"Use plain layers with products='float8'. {by_hand}"
        )
    own = {x.name for x in dataclasses.fields(given)}
    own -= {x.name for x in dataclasses.fields(_train_state_class())}
    if field is not None and field not in own:
        raise ValueError(
            f"mutable={field!r} must name a field that your subclass adds to TrainState, such as "
            f"'batch_stats', but {type(given).__name__} adds {sorted(own) or 'none'}."
        )


def of_train_state(
    field: str | None, args: tuple, keywords: dict[str, Any]
) -> tuple[Loop, Arguments, Finish]:
    given, *batch = args
    _check_train_state(given, field)

    def finish(params: PyTree, state: PyTree, own: PyTree, value: Any) -> tuple:
        changed = {field: own} if field else {}
        return given.replace(step=given.step + 1, params=params, opt_state=state, **changed), value

    own = getattr(given, field) if field else None
    arguments = Arguments(given.params, given.opt_state, own, tuple(batch), keywords)
    return Loop(given.tx, field is not None), arguments, finish
