"""What `train_step` has chosen for one shape of its arguments."""

import dataclasses
import math
import os

import jax

from optax_mp._core.tables import Report, Table
from optax_mp._saving.choosing import Choice
from optax_mp._train_step.memory import size
from optax_mp._train_step.strategies import Remedies


def named(remedies: Remedies) -> str:
    return ", ".join(remedies) or "the plain step"


def recomputed(choice: Choice | None, has_checkpoints: bool) -> str:
    if not has_checkpoints:
        return ""
    if choice is None:
        return "Checkpointed layers are computed again, as their policies say."
    if not choice.recomputed:
        return "Checkpointed layers save their matmuls, and compute only the rest again."
    lines = dict.fromkeys(
        os.path.basename(node.source_line.partition(" (")[0])
        for each in choice.recomputed
        for node in each.nodes
    )
    return (
        f"Checkpointed layers compute the matmuls at {', '.join(lines)} again. To save those would "
        f"take {size(sum(x.bytes for x in choice.recomputed))} more."
    )


@dataclasses.dataclass(frozen=True, repr=False)
class StepPlan(Report):
    """The strategy that a step takes. Bytes are for each device.

    Attributes:
        remedies: Some of "checkpoint", "blockwise", "offload" and "step_in_backward".
        peak_bytes: The compiled peak, with the weights and the state.
        resident_bytes: The weights and the state.
        max_bytes: The budget.
        tried: The peak of each strategy that was compiled, by its remedies. It is infinite for
            one that the compiler refused, or that needs more than the host's pinned pool.
        code: Makes the same step by hand, from `loss` and `tx`.
        recomputed: Says what the backward pass computes again, if the loss has checkpoints.
        compiled: The program that runs, for its text, its costs or a profile.
    """

    remedies: Remedies
    peak_bytes: int
    resident_bytes: int
    max_bytes: float
    tried: dict[Remedies, float]
    code: str
    recomputed: str
    compiled: jax.stages.Compiled

    def _verdict(self, remedies: Remedies) -> str:
        if self.tried[remedies] > self.max_bytes or self.tried[remedies] == math.inf:
            return "too large"
        return "taken" if remedies == self.remedies else "slower"

    def _table(self) -> Table:
        peaks = {x: size(peak) if peak < math.inf else "" for x, peak in self.tried.items()}
        rows = [(named(x), peak, self._verdict(x)) for x, peak in peaks.items()]
        budget = "no limit" if self.max_bytes == float("inf") else size(self.max_bytes)
        sentences = f"Weights and state take {size(self.resident_bytes)}.", self.recomputed
        summary = f"{' '.join(filter(None, sentences))} By hand:\n\n{self.code}"
        return Table(f"A step for {budget} on each device", ("form", "peak", ""), rows, summary)
