"""`train_step`."""

import math
import re
from collections.abc import Callable
from typing import Any

import jax
import optax

from optax_mp._autocast.transform import autocast
from optax_mp._core import checks, platforms
from optax_mp._core.trees import PyTree
from optax_mp._programs import costs
from optax_mp._train_step import arguments, budgets, forms, validation
from optax_mp._train_step.arguments import Signature
from optax_mp._train_step.budgets import Budget
from optax_mp._train_step.plans import StepPlan
from optax_mp._train_step.search import Chosen, Search

_LARGEST_BLOCK = costs.LARGE_BYTES
_BLOCKS_IN_THE_ROOM = 8  # a stretch holds a few at once


class _Step:
    def __init__(self, forms: forms.Forms, max_memory: float | None) -> None:
        self._forms, self._max_memory = forms, max_memory
        self._chosen: dict[Signature, Chosen] = {}
        self._has_run: set[jax.stages.Compiled] = set()

    def _search(self, given: forms.Forms, signature: Signature, arrays: list[Any]) -> Chosen:
        own = validation.checked(given, signature)
        budget = Budget.of(self._max_memory, signature, arrays)
        room = max(budget.bytes - signature.resident_bytes, 1) / _BLOCKS_IN_THE_ROOM
        block = 2 ** math.floor(math.log2(min(room, _LARGEST_BLOCK)))
        with platforms.target(signature.target):
            return Search(own._replace(max_bytes=block), signature, budget).run()

    def _planned(self, signature: Signature, arrays: list[Any]) -> Chosen:
        try:
            chosen = self._search(self._forms, signature, arrays)
        except TypeError as error:
            # optax has no other way to say that a transformation needs the loss.
            if not re.search(r"missing .* required keyword-only .*'value'", str(error)):
                raise
            chosen = self._search(self._forms._replace(passes_value=True), signature, arrays)
        self._chosen[signature] = chosen
        return chosen

    def plan(self, params: PyTree, state: PyTree, *batch: Any, **extra: Any) -> StepPlan:
        """The form for these arguments, or for their shapes. It compiles, but runs nothing."""
        arrays, signature = arguments.taken_apart(params, state, batch, extra)
        return (self._chosen.get(signature) or self._planned(signature, arrays)).plan

    def __call__(self, params: PyTree, state: PyTree, *batch: Any, **extra: Any) -> tuple:
        arrays, signature = arguments.taken_apart(params, state, batch, extra)
        chosen = self._chosen.get(signature) or self._planned(signature, arrays)
        arrays, shortage = chosen.guard.cleared(arrays)
        if chosen.plan.compiled not in self._has_run and budgets.agreed(bool(shortage), max):
            # The plan was made from shapes, or before other arrays were.
            chosen = self._planned(signature, arrays)
            arrays, shortage = chosen.guard.cleared(arrays)
        if shortage:
            raise ValueError(
                "The step would run out of memory, so it was not taken, and the weights and the "
                f"state are intact. {shortage}"
            )
        self._has_run.add(chosen.plan.compiled)
        carried, others = tuple(arrays[: signature.carried]), tuple(arrays[signature.carried :])
        results, value = chosen.plan.compiled(carried, others)
        return *signature.tree([*results, *others])[:2], value


def train_step(
    loss: Callable,
    tx: optax.GradientTransformation,
    *,
    max_memory: float | None = None,
    has_aux: bool = False,
    attention: Callable | str | None = "auto",
    products: str | None = None,
) -> _Step:
    """The usual train step, jitted and donated, in the fastest form that fits the device.

    The loss runs under `autocast`: in float16 if the weights are, and otherwise in bfloat16. If the
    compiled step needs too much memory, it takes remedies that change no number but for the order
    of sums: a checkpoint around the bodies of scans, `blockwise`, `offload` and `step_in_backward`.
    With memory to spare, checkpointed layers save their matmuls, by `save_matmuls`.

    It never changes the optimizer. If nothing fits, a `ValueError` names a mode that would. A call
    that no longer has room raises one too, and leaves the weights and the state intact.

    Args:
        loss: `loss(params, *batch)`, a float32 function of trees or of an Equinox model.
        tx: The optimizer.
        max_memory: The bytes that a step may take on each device, with the weights and the state.
            It never plans for more than is free. None is all of that, and on a CPU no limit.
        has_aux: Whether `loss` returns a pair of the loss and something else.
        attention: A kernel for the attentions, as for `autocast`. "auto" is cuDNN on a GPU,
            wherever that is known to work. None is XLA.
        products: "float8" runs large matmuls in float8, as for `autocast`.

    Returns:
        `step(params, state, *batch, **extra)`, which gives the new weights and state, sharded as
        they came, and the result of `loss`. A keyword goes to the loss if that names it, and
        otherwise to `tx.update`, which also gets the loss as `value` if it needs one. `step.plan`
        takes the same arguments or their shapes, and gives a `StepPlan`. Each shape of batch gets
        its own.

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
    autocast(loss, attention=attention, products=products)  # which checks all three
    if max_memory is not None:
        if isinstance(max_memory, bool | str):
            raise TypeError(f"max_memory must be bytes, such as 24e9, but got {max_memory!r}.")
        wanted = "a positive number of bytes, such as 24e9"
        max_memory = float(checks.number("max_memory", max_memory, lambda x: x > 0, wanted))
    optimizer = checks.transformation("tx", tx)
    return _Step(
        forms.Forms(loss, optimizer, has_aux, attention, products, None, _LARGEST_BLOCK), max_memory
    )
