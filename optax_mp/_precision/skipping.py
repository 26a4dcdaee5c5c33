"""Taking a step or leaving it out, in the way that each compiler makes fast."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from optax_mp._core.dtypes import is_traced
from optax_mp._core.platforms import branch, by_platform
from optax_mp._core.trees import PyTree


class Stages(NamedTuple):
    """A step, cut where a branch may end.

    Each flag says whether the step counts. None stands for a flag that is known to be true.
    """

    move: Callable[[jax.Array | None], PyTree]  # selects by the flag between new and old values
    unmoved: Callable[[], PyTree]
    write: Callable[[PyTree, jax.Array | None], PyTree]  # from those values to stored formats
    unwritten: Callable[[], PyTree]


def step_if(run: jax.Array | None, stages: Stages, *, seldom: bool) -> PyTree:
    """The written step if `run`, and otherwise what was stored. `seldom` if it is mostly false."""
    if run is None or not is_traced(run):
        taken = run is None or run
        return stages.write(stages.move(None), None) if taken else stages.unwritten()
    move = jax.jit(stages.move)  # so that the inner optimizer is traced once for both platforms

    def moved_in_a_branch() -> PyTree:
        # A CPU fuses one output at a time, and updates a state in place only inside a branch.
        # The writing stays outside, where it fuses with `apply_updates`.
        if jax.process_count() > 1:
            # Hosts must issue their collectives in one order. A CPU program that is loaded from the
            # compilation cache doesn't order those in a branch with those beside it, and hangs.
            return move(run)
        return branch(run, lambda: move(np.True_), stages.unmoved)

    def written_in_a_branch() -> PyTree:
        # Whatever leaves a branch passes through memory, so it leaves as it is stored.
        return branch(run, lambda: stages.write(move(np.True_), None), stages.unwritten)

    if seldom:
        return by_platform(
            cpu=lambda: stages.write(moved_in_a_branch(), run), accelerator=written_in_a_branch
        )
    # An accelerator writes all of a leaf's outputs in one pass, but not across a branch.
    return stages.write(by_platform(cpu=moved_in_a_branch, accelerator=lambda: move(run)), run)
