"""What is checked once for each signature, before any strategy of the step is traced."""

import functools
from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp

from optax_mp._core import checks
from optax_mp._core.dtypes import is_inexact
from optax_mp._core.state_arrays import Kind, of_kind
from optax_mp._core.trees import Leaves
from optax_mp._core.updates import trainable
from optax_mp._core.warn import quietly
from optax_mp._programs import constants
from optax_mp._programs.dataflow import Flow
from optax_mp._state.reading import checked_state
from optax_mp._state.weights import without_masters
from optax_mp._train_step import arguments, keywords
from optax_mp._train_step.arguments import Signature
from optax_mp._train_step.strategies import StepBuilder, dtype_for


def _update_alone(
    builder: StepBuilder, signature: Signature, names: Collection[str], arrays: tuple
) -> tuple[Leaves, list[Any]]:
    """The optimizer's part of the step, with these keywords. Weights stand in for gradients."""
    params, state, *_, given = signature.tree(arrays)
    grads = jax.tree.map(lambda x: x if is_inexact(x) else None, params)
    extra = {name: given[name] for name in names}
    with quietly():
        updates, state = builder.update(grads, state, params, jnp.zeros(()), extra)
    return trainable(updates), jax.tree.leaves(arguments.only_arrays(state))


def _refuse_missing_masters(builder: StepBuilder, signature: Signature) -> None:
    params, state, *_, given = signature.tree(signature.types)
    if doubtful := without_masters(builder.tx, state, builder.as_at_init(params, state)):
        # A combinator that can't be opened may still freeze them.
        names = given.keys() - set(builder.loss_keywords)
        flow = Flow(lambda x: _update_alone(builder, signature, names, x)[0], signature.types)
        moving = {path for path, x in flow.results.items() if not constants.is_zero(x)}
        checks.has_masters("this optimizer", {p: x for p, x in doubtful.items() if p in moving})


def checked(builder: StepBuilder, signature: Signature) -> StepBuilder:
    """The builder with the optimizer, the dtype and the keywords of the loss filled in."""
    params, state, of_the_model, batch, given = signature.tree(signature.types)
    arguments.refuse_nnx_statistics(params)
    usual = dtype_for(params, of_the_model if builder.dtype is None else None)
    builder = builder._replace(
        loop=signature.loop, dtype=usual if builder.dtype is None else builder.dtype
    )

    def trace_update(names: Collection[str]) -> str:
        update = functools.partial(_update_alone, builder, signature, names)
        return str(jax.make_jaxpr(update)(signature.types))

    # Without accumulation, every call closes its window.
    harmless = ["close_window"] if of_kind(checked_state(state), Kind.WRAPPER) else []
    positional = signature.loop.before_the_batch + len(batch)
    own = keywords.for_the_loss(builder.loss, positional, given, trace_update, harmless)
    builder = builder._replace(loss_keywords=own)
    _refuse_missing_masters(builder, signature)
    return builder
