"""The kernels of an optimized HLO program, and the bytes that they move."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", re.M | re.S)
_INSTRUCTION = re.compile(r"^ +(ROOT )?(%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*))$", re.M)
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\](\{[^}]*\})?")
_NAME = re.compile(r"%([\w.-]+)")
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
_COLLECTIVES = {"all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute"}
# A TPU reserves a buffer, or reads slices that lie side by side as one, without a kernel.
_FREE_CALLS = re.compile(r'custom_call_target="(AllocateBuffer|ConcatBitcast)"')


class Array(NamedTuple):
    size: int  # in bytes
    on_chip: bool


def _arrays(shape: str) -> list[Array]:
    return [
        Array(
            math.prod(map(int, filter(None, sizes.split(",")))) * int(bits or 8) // 8,
            "S(1)" in layout,
        )
        for _, bits, sizes, layout in _ARRAY.findall(shape)
    ]


def _in_memory(arrays: list[Array]) -> int:
    return sum(array.size for array in arrays if not array.on_chip)


class Instruction(NamedTuple):
    shape: str
    opcode: str
    operands: list[str]
    attributes: str
    text: str
    is_root: bool

    def called(self, pattern: str) -> list[str]:
        """The computations in the attributes whose names match."""
        return _NAME.findall(" ".join(re.findall(rf"{pattern}=(\{{.*?\}}|\S+)", self.attributes)))


def _untouched(fusion: dict[str, Instruction]) -> int:
    """The bytes of a kernel's operands and results that lie outside the slices that it touches.

    So a layer of a scan is charged for its own weights and activations, and not for the stack.
    """

    def size(name: str) -> int:
        return _in_memory(_arrays(fusion[name].shape))

    def readers(name: str) -> Iterator[tuple[str, str]]:
        """Each with the name by which it reads the array."""
        for other, x in fusion.items():
            if name in x.operands:
                yield from readers(other) if x.opcode == "bitcast" else [(other, name)]

    total = 0
    for parameter in (name for name, x in fusion.items() if x.opcode == "parameter"):
        found = list(readers(parameter))
        opcodes = {fusion[x].opcode if fusion[x].operands[0] == by else None for x, by in found}
        if opcodes == {"dynamic-slice"}:
            total += max(size(parameter) - sum(size(x) for x, _ in found), 0)
        elif opcodes == {"dynamic-update-slice"} and len(found) == 1:  # in place
            total += 2 * size(parameter) - size(fusion[found[0][0]].operands[1])
    return total


class Cost(NamedTuple):
    traffic: int = 0
    kernels: int = 0
    exchanged: int = 0  # for each collective, its operands or its results, whichever are larger
    operations: int = 0  # of cuBLAS's matmuls that have no batch axes
    in_float8: int = 0  # the same, for those in float8


class Program:
    """A program as `compiled.as_text()` prints it."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.computations: dict[str, dict[str, Instruction]] = {}
        for is_entry, computation, body in _COMPUTATION.findall(text):
            self.computations[computation] = {
                name: Instruction(shape, opcode, _NAME.findall(operands), rest, line, bool(root))
                for root, line, name, shape, opcode, operands, rest in _INSTRUCTION.findall(body)
            }
            if is_entry:
                self.entry = computation

    @property
    def opcodes(self) -> set[str]:
        """All that occur, inside fusions too."""
        return {x.opcode for body in self.computations.values() for x in body.values()}

    def cost(self, computation: str | None = None) -> Cost:
        """A conditional counts as its dearer branch, and a loop as its body times its trips."""
        return Cost(*map(sum, zip(*self.costs(computation).values())))

    def costs(self, computation: str | None = None) -> dict[str, Cost]:
        body = self.computations[computation or self.entry]
        return {name: self._cost_of(instruction, body) for name, instruction in body.items()}

    def _cost_of(self, instruction: Instruction, body: dict[str, Instruction]) -> Cost:
        opcode = instruction.opcode
        if (
            opcode in _FREE
            or opcode.endswith("-done")
            or _FREE_CALLS.search(instruction.attributes)
        ):
            return Cost()
        if opcode == "conditional":
            return max(map(self.cost, instruction.called("_computations?")))
        if opcode == "call":
            return self.cost(*instruction.called("to_apply"))
        if opcode == "while":
            trips = self._trips(instruction)
            return Cost(*(trips * part for part in self.cost(*instruction.called("body"))))
        read = [x for name in set(instruction.operands) for x in _arrays(body[name].shape)]
        written = _arrays(instruction.shape)
        if opcode.removesuffix("-start") in _COLLECTIVES:
            has_operands = opcode.endswith("-start") and opcode != "all-reduce-start"
            results = _in_memory(written) - has_operands * _in_memory(read)
            return Cost(_in_memory(read) + _in_memory(written), 1, max(_in_memory(read), results))
        if opcode == "async-start":
            return self.cost(*instruction.called("calls"))
        if opcode == "slice-start":  # its result is (operand, slice, context)
            return Cost(written[1].size, 1)
        if opcode == "copy-start":  # its result is (copy, operand, context)
            written = written[:1]
        if opcode == "fusion-start":  # its result is (operands, results, context)
            written = written[sum(len(_arrays(body[x].shape)) for x in instruction.operands) : -1]
        untouched = 0
        if opcode in ("fusion", "fusion-start"):
            untouched = _untouched(self.computations[instruction.called("calls")[0]])
        traffic = _in_memory(read) + _in_memory(written) - untouched
        return Cost(traffic, 1, 0, *self._operations(instruction, body))

    def _operations(
        self, instruction: Instruction, body: dict[str, Instruction]
    ) -> tuple[int, int]:
        if instruction.opcode in ("fusion", "fusion-start"):  # a matmul may read a slice in place
            inner = self.computations[instruction.called("calls")[0]]
            every, in_float8 = zip(*(self._operations(x, inner) for x in inner.values()))
            return sum(every), sum(in_float8)
        if (
            "__cublas" not in instruction.attributes
            or '"lhs_batch_dimensions":["' in instruction.text
        ):
            return 0, 0
        # The three matrices have each side twice.
        shapes = [*(body[x].shape for x in instruction.operands[:2]), instruction.shape]
        sizes = (_ARRAY.search(x)[3].split(",") for x in shapes)
        count = 2 * math.isqrt(math.prod(int(side) for x in sizes for side in x if side))
        return count, count * ("matmul$f8" in instruction.attributes)

    def _trips(self, loop: Instruction) -> int:
        if known := re.search(r'"known_trip_count":\{"n":"(\d+)"', loop.attributes):
            return int(known[1])
        # The TPU compiler doesn't say. A counted loop compares its counter with one constant.
        (condition,) = loop.called("condition")
        text = re.search(rf"^%{re.escape(condition)} .*?^\}}", self.text, re.M | re.S)[0]
        (bound,) = re.findall(r"constant\((\d+)\)", text)
        return int(bound)
