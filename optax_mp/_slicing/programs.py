"""A whole program that gives slices of its results, from slices of its inputs."""

from collections.abc import Sequence
from typing import Any

import jax

from optax_mp._programs.graph import Call, upstream
from optax_mp._programs.running import Schedule
from optax_mp._slicing.cuts import Cut
from optax_mp._slicing.piece import Piece, Slice


def _can_be_made(piece: Slice) -> bool:
    return bool(piece.cut and piece.value.node and piece.step().operands() is not None)


class Sliced:
    """A program that computes the `wanted` slices, and slices all that can be sliced on the way to
    them.

    Attributes:
        input_cuts: For each input that it reads, by its position: its cut, or None for all of it.
        taken_from_whole: The slices of intermediate values that must be made whole first.
    """

    def __init__(self, call: Call, wanted: Sequence[Slice]) -> None:
        self._call, self._wanted = call, wanted
        self._piece = Piece([x.step() for x in wanted if _can_be_made(x)], _can_be_made)
        others = (x for x in wanted if not _can_be_made(x))
        self._reads = list(dict.fromkeys([*self._piece.reads, *others]))
        self.taken_from_whole = [x for x in self._reads if x.cut and x.value.node]
        computed = (x.value for x in self._reads if x.value.node)
        whole = upstream(computed, lambda x: x.node.operands if x.node else ())
        self.input_cuts: dict[int, Cut | None] = {}
        for position, value in enumerate(call.inputs):
            cuts = {x.cut for x in self._reads if x.value is value}
            if cuts or value in whole:
                is_one = len(cuts) == 1 and value not in whole
                self.input_cuts[position] = cuts.pop() if is_one else None

    def accepts(self, given: Sequence[Cut | None]) -> bool:
        """Whether inputs that are cut so will do, with nothing large made whole."""
        largest = max((x.value.size for x in self._wanted), default=0)
        if self._call.effects or any(2 * x.value.size > largest for x in self.taken_from_whole):
            return False
        return all(given[position] in (None, cut) for position, cut in self.input_cuts.items())

    def __call__(self, inputs: Sequence, given: Sequence[Cut | None], rows: Any) -> list[Any]:
        values = dict(zip(map(Slice, self._call.inputs, given), inputs))
        others = [x for x in self._reads if x not in values]
        whole = dict(zip(self._call.inputs, inputs))
        for x, array in zip(
            others, Schedule(self._call).values_of([x.value for x in others], whole)
        ):
            values[x] = x.cut.rows(array, rows) if x.cut else array
        for step, results in self._piece.run(values, jax.numpy.asarray(rows)).items():
            values |= zip(step.results, results)
        return [values[x] for x in self._wanted]
