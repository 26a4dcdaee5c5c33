"""The plan for an attention: its blocks in XLA, and what a kernel would be asked."""

import enum
import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from optax_mp._attention import frames, layouts, masks, recognition, structure, terms
from optax_mp._attention.diagonals import Diagonals
from optax_mp._attention.frames import Frame
from optax_mp._attention.mask_inputs import MaskInputs
from optax_mp._attention.masks import Band
from optax_mp._attention.recognition import ElementwiseOp, Scores, ValueMatmul
from optax_mp._attention.terms import Terms
from optax_mp._core.dtypes import is_floating
from optax_mp._fusion import support
from optax_mp._fusion.support import Kernel
from optax_mp._programs import costs
from optax_mp._programs.graph import Call, Node
from optax_mp._slicing.blocks import block_count

_BANDS = 8  # each is a program of its own. Eight leave 56% of a causal attention's work.
_LEAST_QUERIES = 16
_CALLED = {"tanh": "a soft cap", "stop_gradient": "a stop_gradient", "select_n": "a mask's filler"}
_NO_ATTENTION = (
    "attention= is given, but optax_mp finds no attention: a matmul, a softmax over the keys, and "
    "a matmul with the values. It can't see into a custom derivative, a kernel or an autocast, so "
    "put autocast around blockwise."
)


class MaskKind(enum.Enum):
    """What a mask is, beyond its band."""

    ANY = enum.auto()
    LENGTH = enum.auto()  # proved
    DOCUMENTS = enum.auto()  # likely, and checked on each call


class QueryBlock(NamedTuple):
    """Some neighbouring queries with the keys that they may see, in `blocks` blocks."""

    queries: range
    keys: range
    blocks: int


class Attention(NamedTuple):
    """One attention of the program.

    Attributes:
        head_blocks: How many blocks of heads there are. Each runs all `query_blocks`.
        all_keys: The block of queries for scores in which some query has no key.
        terms: For a kernel, or why there are none. None if no kernel is wanted.
    """

    scores: Scores
    value_matmul: ValueMatmul
    frame: Frame
    band: Band
    mask_inputs: MaskInputs
    head_blocks: int
    query_blocks: list[QueryBlock]
    all_keys: QueryBlock
    terms: Terms | str | None
    mask_kind: MaskKind

    @property
    def matmuls(self) -> tuple[Node, Node]:
        return self.scores.matmul, self.value_matmul.matmul


def _devices_along(frame: Frame, factor: layouts.Factor) -> int:
    """Over how many devices an axis lies, as far as Explicit axes say."""
    found = [1]
    for value, layout in frame.operands:
        if any(x.holds(factor) for x in layouts.flat(layout)):
            found.append(costs.devices_along(value, layouts.cut_of(layout, factor).axis))
    return max(found)


def _obstacle(op: ElementwiseOp) -> str:
    what = _CALLED.get(op.node.name, op.node.name)
    return f"a kernel can't express {what} at {op.node.source_line}"


def _terms(
    scores: Scores, value_matmul: ValueMatmul, frame: Frame, band: Band, diagonals: Diagonals
) -> Terms | str:
    for node, *_ in (x for x in value_matmul.chain.ops if x.node.name not in terms.NEUTRAL):
        return f"its weights are changed at {node.source_line}, as by dropout"
    # A kernel's window has the main diagonal in it.
    band = band._replace(first=min(band.first, 0), last=max(band.last, 0))
    if frame.queries.size - frame.keys.size > band.last:
        return "some queries have no key in their window"
    found = terms.terms_of(scores.chain.ops, frame, band, diagonals)
    return found if isinstance(found, Terms) else _obstacle(found)


def _mask_kind(own: Terms, frame: Frame, diagonals: Diagonals) -> MaskKind:
    if structure.is_a_length(own, frame, diagonals):
        return MaskKind.LENGTH
    is_packed = structure.compares_documents(own, frame, diagonals)
    return MaskKind.DOCUMENTS if is_packed else MaskKind.ANY


def warnings_of(kernel: Kernel, scores: Node, reason: str) -> list[str]:
    """The warnings for an attention that stays in XLA. With "auto", only large scores are worth
    one.
    """
    if kernel.is_optional and costs.bytes_on_a_device(scores.results[0]) <= costs.LARGE_BYTES:
        return []
    return [f"The attention at {scores.source_line} runs without the kernel: {reason}."]


class Finder:
    """Plans the attentions whose scores exceed `max_bytes`, and all that the kernel takes."""

    def __init__(self, max_bytes: float, kernel: Kernel | None) -> None:
        self._max_bytes, self._kernel = max_bytes, kernel
        self._has_attention, self._warnings = False, list[str]()
        self._diagonals: Callable[[int, int], Diagonals] = functools.cache(Diagonals)

    def _blocks(
        self, scores: Scores, frame: Frame, band: Band
    ) -> tuple[int, list[QueryBlock], QueryBlock]:
        result, queries, keys = scores.matmul.results[0], frame.queries.size, frame.keys.size
        unseen, heads = costs.unseen_devices(result), frame.batch[-1]
        # Without a limit these blocks are only a kernel's fallback, which must not be whole either.
        limit = self._max_bytes if self._max_bytes < math.inf else costs.LARGE_BYTES
        blocks = costs.bytes_on_a_device(result) / limit
        bands = min(_BANDS, queries // _LEAST_QUERIES) if band.hides_some(frame) else 1
        length = math.ceil(queries / max(bands, 1))
        head_blocks = 1
        if _devices_along(frame, heads) == 1:
            head_blocks = block_count(heads.size, blocks * length / queries, 1, unseen)

        def query_block(own: range, seen: range) -> QueryBlock:
            share = len(own) * len(seen) / (queries * keys * head_blocks)
            return QueryBlock(own, seen, block_count(len(own), blocks * share, 1, unseen))

        parts = (range(x, min(x + length, queries)) for x in range(0, queries, length))
        query_blocks = [query_block(x, band.keys_of(x, keys)) for x in parts]
        return head_blocks, query_blocks, query_block(range(queries), range(keys))

    def _of(self, scores: Scores, call: Call) -> Attention | str | None:
        """The plan for a matmul.

        It is None if that begins no attention, and a reason if the attention has no plan here.
        """
        weights = recognition.softmax_of(scores, call)
        value_matmul = weights and recognition.value_matmul_of(scores, weights, call)
        if not value_matmul:
            is_mixed = weights and recognition.reaches_a_matmul(weights.end, call)
            return "its weights are also returned, or used elsewhere" if is_mixed else None
        if (frame := frames.frame_of(scores, value_matmul)) is None:
            return None
        if _devices_along(frame, frame.queries) * _devices_along(frame, frame.keys) > 1:
            return "its tokens are sharded"
        diagonals, mask_inputs = (
            self._diagonals(frame.queries.size, frame.keys.size),
            MaskInputs(frame),
        )
        band = masks.band_of(scores.chain.ops, frame, diagonals)
        if not masks.keeps_hidden_weights_zero(value_matmul.chain.ops, frame, band, diagonals):
            band = band.widened(frame)
        found, kind = (
            self._kernel and _terms(scores, value_matmul, frame, band, diagonals),
            MaskKind.ANY,
        )
        if self._kernel and isinstance(found, Terms):
            kind = kind if self._kernel.function else _mask_kind(found, frame, diagonals)
            matmuls = scores.matmul, value_matmul.matmul
            found = support.obstacle(self._kernel, frame, found, matmuls) or found
        # The gradient of a whole bias would be summed once for each block. A stretch cuts it.
        given = (
            x.value for x in mask_inputs.read if x.queries and x.keys and x.value.constant is None
        )
        is_small = costs.bytes_on_a_device(scores.matmul.results[0]) <= self._max_bytes
        if not isinstance(found, Terms) and (is_small or any(is_floating(x.dtype) for x in given)):
            return found
        blocks = self._blocks(scores, frame, band)
        return Attention(scores, value_matmul, frame, band, mask_inputs, *blocks, found, kind)

    def in_call(self, call: Call) -> Iterator[Attention]:
        for node in call.nodes:
            if node.name != "dot_general" or not call.readers[node.results[0]]:
                continue
            if not self._kernel and costs.bytes_on_a_device(node.results[0]) <= self._max_bytes:
                continue
            scores = recognition.scores_of(node, call)
            if not (found := scores and self._of(scores, call)):
                continue
            self._has_attention = True
            reason = found.terms if isinstance(found, Attention) else found
            if self._kernel and isinstance(reason, str):
                self._warnings += warnings_of(self._kernel, node, reason)
            if isinstance(found, Attention):
                yield found

    def warnings(self) -> list[str]:
        """The warnings of all calls so far."""
        is_missed = self._kernel and not self._kernel.is_optional and not self._has_attention
        return [_NO_ATTENTION] if is_missed else list(dict.fromkeys(self._warnings))
