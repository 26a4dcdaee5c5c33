"""`train_step`: its arguments, and the step that plans once for each shape and then runs."""

import math
import re
from collections.abc import Callable
from typing import Any

import jax
import optax

from optax_mp._autocast.transform import autocast, without_autocast
from optax_mp._core import checks, nnx, platforms
from optax_mp._programs import costs
from optax_mp._train_step import arguments, budgets, loops, memory, nnx_loop, strategies, validation
from optax_mp._train_step.arguments import Signature
from optax_mp._train_step.budgets import Budget
from optax_mp._train_step.loops import Arguments, Finish, Loop
from optax_mp._train_step.plans import StepPlan
from optax_mp._train_step.search import Chosen, Search

_LARGEST_BLOCK = costs.LARGE_BYTES
_BLOCKS_IN_THE_ROOM = 8  # a region holds a few at once
_NEEDS_A_VALUE = jax.errors.ConcretizationTypeError, jax.errors.TracerIntegerConversionError
_TRACED_SETTING = (
    "train_step traces the numbers and the bools that a step gets, as jit does. Bind a setting to "
    "the loss instead, as in train_step(functools.partial(loss, train=True), ...)."
)


class _TrainStep:
    def __init__(
        self,
        builder: strategies.StepBuilder,
        tx: optax.GradientTransformation | None,
        mutable: str | bool | None,
        max_memory: float | None,
    ) -> None:
        self._builder, self._tx, self._mutable, self._max_memory = builder, tx, mutable, max_memory
        self._chosen: dict[Signature, Chosen] = {}
        self._has_run: set[jax.stages.Compiled] = set()
        self._recent = arguments.Recent[tuple[Chosen, int]]()  # with the bytes to transfer

    def _opened(self, args: tuple, keywords: dict[str, Any]) -> tuple[Loop, Arguments, Finish]:
        if self._tx is not None:
            return loops.of_trees(self._tx, bool(self._mutable), args, keywords)
        if args and loops.is_train_state(args[0]):
            field = self._mutable if isinstance(self._mutable, str) else None
            return loops.of_train_state(field, args, keywords)
        if len(args) < 2 or not (nnx.is_object(args[0]) and nnx.is_optimizer(args[1])):
            raise TypeError(
                "This train_step has no tx, so its step takes a Flax TrainState, or an NNX model "
                "and its nnx.Optimizer. For step(params, state, *batch), call train_step(loss, tx)."
            )
        if self._mutable:
            raise TypeError("An NNX model's variables change by themselves. Leave mutable= out.")
        return nnx_loop.of_objects(args, keywords)

    def _search(
        self, given: strategies.StepBuilder, signature: Signature, arrays: list[Any]
    ) -> Chosen:
        own = validation.checked(given, signature)
        budget = Budget.of(self._max_memory, signature, arrays)
        room = max(budget.bytes - signature.resident_bytes, 1) / _BLOCKS_IN_THE_ROOM
        block = 2 ** math.floor(math.log2(min(room, _LARGEST_BLOCK)))
        with platforms.target(signature.target):
            return Search(own._replace(block_bytes=block), signature, budget).run()

    def _planned(self, signature: Signature, arrays: list[Any]) -> Chosen:
        try:
            chosen = self._search(self._builder, signature, arrays)
        except _NEEDS_A_VALUE as error:
            error.add_note(_TRACED_SETTING)
            raise
        except TypeError as error:
            # optax has no other way to say that a transformation needs the loss.
            if not re.search(r"missing .* required keyword-only .*'value'", str(error)):
                raise
            chosen = self._search(self._builder._replace(passes_value=True), signature, arrays)
        self._chosen[signature] = chosen
        return chosen

    def plan(self, *args: Any, **keywords: Any) -> StepPlan:
        """The form for these arguments, or for their shapes. It compiles, but runs nothing."""
        arrays, signature = arguments.taken_apart(*self._opened(args, keywords)[:2])
        return (self._chosen.get(signature) or self._planned(signature, arrays)).plan

    def _cleared(self, loop: Loop, given: Arguments) -> tuple[list, Signature, Chosen, str | None]:
        """The arrays to call with, the plan, and why the call would fail, if it would."""
        if found := self._recent.get(loop, given):
            arrays, signature, (chosen, transferred) = found
            arrays, shortage = chosen.guard.cleared(arrays, transferred)
            return arrays, signature, chosen, shortage
        original, signature = arguments.taken_apart(loop, given)
        chosen = self._chosen.get(signature) or self._planned(signature, original)
        transferred = memory.bytes_to_transfer(original, signature.types)
        arrays, shortage = chosen.guard.cleared(original, transferred)
        if chosen.plan.compiled not in self._has_run and budgets.agreed(bool(shortage), max):
            # The plan was made from shapes, or before other arrays were.
            chosen = self._planned(signature, arrays)
            arrays, shortage = chosen.guard.cleared(arrays, transferred)
        if not shortage:
            self._has_run.add(chosen.plan.compiled)
            self._recent.add(original, signature, (chosen, transferred))
        return arrays, signature, chosen, shortage

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        loop, given, finish = self._opened(args, keywords)
        arrays, signature, chosen, shortage = self._cleared(loop, given)
        if shortage:
            raise ValueError(
                "The step would run out of memory, so it was not taken, and the weights and the "
                f"state are intact. {shortage}"
            )
        carried, others = tuple(arrays[: signature.carried]), arrays[signature.carried :]
        results, changes, value = chosen.plan.compiled(carried, tuple(others))
        for place, changed in enumerate(changes):
            if changed is not None:
                others[place] = changed
        return finish(*signature.tree([*results, *others])[:3], value)


def _check_mutable(mutable: Any, has_a_tx: bool) -> None:
    if mutable and not isinstance(mutable, bool if has_a_tx else str):
        raise TypeError(
            f"mutable is {mutable!r}. With a tx, pass True, and call step(params, state, "
            "model_state, *batch). For a TrainState, name its field, such as 'batch_stats'."
        )


def _merged(own: dict[str, Any], of_the_loss: dict[str, Any]) -> dict[str, Any]:
    """The options that are set, on `train_step` or on an `autocast` that is the loss."""
    own = {name: x for name, x in own.items() if x is not None}
    for name in own.keys() & of_the_loss.keys():
        if own[name] != of_the_loss[name]:
            raise TypeError(
                f"train_step has {name}={own[name]!r}, and its loss is an autocast with "
                f"{name}={of_the_loss[name]!r}. Pass the plain loss, and all options to train_step."
            )
    return of_the_loss | own


def train_step(
    loss: Callable,
    tx: optax.GradientTransformation | None = None,
    *,
    mutable: str | bool | None = None,
    max_memory: float | None = None,
    has_aux: bool = False,
    attention: Callable | str | None = "auto",
    dtype: jax.typing.DTypeLike | None = None,
    products: str | None = None,
    keep: checks.Keep = None,
    lower: checks.Keep = None,
) -> _TrainStep:
    """The usual train step, jitted and donated, in the fastest form that fits the device.

    The loss runs under `autocast`. If the compiled step needs too much memory, it takes remedies
    that change no number but for the order of sums: checkpoints around the layers, `blockwise`,
    `offload` and `step_in_backward`. With memory to spare, checkpointed layers save their matmuls,
    by `save_matmuls`.

    It never changes the optimizer. If nothing fits, a `ValueError` names a mode that would. A call
    that no longer has room raises one too, and leaves the weights and the state intact.

    Args:
        loss: `loss(params, *batch)`, a float32 function of trees, or of an Equinox or NNX model.
        tx: The optimizer. None is for a Flax `TrainState` or an `nnx.Optimizer`, which hold one.
        mutable: For a model state beside the weights, such as batch statistics: True with a `tx`,
            or the name of a `TrainState`'s field. The loss is then
            `loss(params, model_state, *batch)`, and returns its result and the new model state. A
            skipped step keeps the old floating leaves, and the others go on.
        max_memory: The bytes that a step may take on each device, with the weights and the state.
            It never plans for more than is free. None is all of that, and on a CPU no limit.
        has_aux: Whether `loss` returns a pair of the loss and something else.
        attention: A kernel for the attentions, as for `autocast`. "auto" is cuDNN on a GPU,
            wherever that is known to work. None is XLA.
        dtype: That of the matmuls, as for `autocast`. None is float16 if the weights are, and
            otherwise bfloat16.
        products: "float8" runs large matmuls in float8, as for `autocast`.
        keep: The matmuls that stay in float32, as for `autocast`.
        lower: The matmuls that run wholly in `dtype`, as for `autocast`.

    Returns:
        The step. With a `tx`, `step(params, state, *batch)` gives the new weights and state,
        sharded as they came, and the result of `loss`; with `mutable`, the model state follows the
        state in both. Without a `tx`, `step(train_state, *batch)` gives the new `TrainState` and
        that result, and `step(model, optimizer, *batch)` changes both in place and gives the
        result. A keyword goes to the loss if that names it, and otherwise to `tx.update`, which
        also gets the loss as `value` if it needs one. `step.plan` takes the same arguments or their
        shapes, and gives a `StepPlan`. Each shape of batch gets its own.

    Examples:
        >>> tx = omp.mixed_precision(optax.sgd(0.25))
        >>> params, state = omp.cast_and_init(tx, jnp.zeros(2), jnp.bfloat16)
        >>> step = omp.train_step(lambda w, x: ((w - x) ** 2).sum(), tx, max_memory=24e9)
        >>> step.plan(params, state, jnp.ones(2)).remedies
        ()
        >>> params, state, value = step(params, state, jnp.ones(2))
        >>> print(params, value)
        [0.5 0.5] 2.0
    """
    loss, of_the_loss = without_autocast(loss)
    dtype = None if dtype is None else checks.float_dtype("dtype", dtype)
    own = {"dtype": dtype, "products": products, "keep": keep, "lower": lower}
    own["attention"] = None if attention == "auto" else attention
    options = _merged(own, of_the_loss)
    autocast(loss, **options)  # which checks them all
    attention, dtype = options.pop("attention", attention), options.pop("dtype", None)
    _check_mutable(mutable, tx is not None)
    if max_memory is not None:
        if isinstance(max_memory, bool | str):
            raise TypeError(f"max_memory must be bytes, such as 24e9, but got {max_memory!r}.")
        wanted = "a positive number of bytes, such as 24e9"
        max_memory = float(checks.number("max_memory", max_memory, lambda x: x > 0, wanted))
    loop = Loop(optax.identity(), False)  # each call brings its own
    every = strategies.StepBuilder(loss, loop, has_aux, attention, options, dtype, _LARGEST_BLOCK)
    return _TrainStep(
        every, tx if tx is None else checks.transformation("tx", tx), mutable, max_memory
    )
