"""The instructions that an H100's kernels issue, and an estimate of their time.

A kernel takes the longer of its time to move its bytes and its time to issue its instructions.
The count is the length of its machine code times its threads. A loop's share of that code, and how
often it runs, are read from the PTX.
"""

import importlib.metadata
import math
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

from elftools.elf.elffile import ELFFile

from benchmarks.accelerators.hlo import Program

BYTES_A_SECOND = 3.0e12
INSTRUCTIONS_A_SECOND = 132 * 128 * 1.98e9  # processors, their lanes, and the clock
_INSTRUCTION_BYTES = 16
_LAUNCH = re.compile(
    r"kernel=(\S+), profile_annotation=(\S+), launch dimensions=blocks: \{(.*?)\}, "
    r"threads/block: \{(.*?)\}"
)


class Estimate(NamedTuple):
    instructions: float
    seconds: float


def dump_options(folder: Path) -> dict[str, str | bool]:
    """With these, the compiler writes each kernel's PTX and its launch into `folder`."""
    return {"xla_dump_to": str(folder), "xla_gpu_dump_llvmir": True, "xla_dump_emitter_re": "ptx"}


def _statements(ptx: str) -> int:
    return len(re.findall(r"^\s*[@a-z].*;$", ptx, re.MULTILINE))


def _trips(before: str, body: str, predicate: str) -> int:
    """For the two kinds of loop that the compiler writes: on a counter, or on a flag."""
    if test := re.search(rf"setp\.(?:lt|ne)\.\w+\s+{predicate}, (%\w+), (\d+);", body):
        counter, limit = test.groups()
        (start,) = re.findall(rf"mov\.\w+\s+{counter}, (-?\d+);", before)
        (step,) = re.findall(rf"add\.\w+\s+{counter}, {counter}, (\d+);", body)
        return math.ceil((int(limit) - int(start)) / int(step))
    if re.search(rf"mov\.pred\s+{predicate}, (%\w+);.*mov\.pred\s+\1, 0;", body, re.DOTALL):
        return 2
    raise ValueError(f"Can't tell how often this loop runs:\n{body}")


def repetition(kernel: str) -> float:
    """The statements of PTX that a thread runs, over those that are written."""
    repeated = 0
    for branch in re.finditer(r"@(%\w+) bra\s+(\S+);", kernel):
        predicate, label = branch.groups()
        before, is_loop, body = kernel[: branch.end()].partition(f"{label}:")
        if is_loop:
            repeated += (_trips(before, body, predicate) - 1) * _statements(body)
    return 1 + repeated / _statements(kernel)


def _lengths(folder: Path) -> dict[str, float]:
    """The number of machine instructions that a thread of each kernel runs."""
    (ptxas,) = (x for x in importlib.metadata.files("nvidia-cuda-nvcc") if x.name == "ptxas")
    lengths = {}
    for source in folder.glob("*.ptx"):
        binary = source.with_suffix(".cubin")
        subprocess.run([ptxas.locate(), "-arch=sm_90a", source, "-o", binary], check=True)
        with binary.open("rb") as file:
            sizes = {section.name: section.data_size for section in ELFFile(file).iter_sections()}
        for kernel in source.read_text().split(".entry ")[1:]:
            name = kernel.partition("(")[0]
            lengths[name] = sizes[f".text.{name}"] / _INSTRUCTION_BYTES * repetition(kernel)
    return lengths


def estimate(program: Program, folder: Path) -> Estimate:
    """For a program that launches each of its kernels once, and calls no library."""
    (launches,), lengths = folder.glob("*thunk_sequence.txt"), _lengths(folder)
    issued = {
        name: lengths[kernel] * math.prod(map(int, f"{blocks},{threads}".split(",")))
        for kernel, name, blocks, threads in _LAUNCH.findall(launches.read_text())
    }
    seconds = sum(
        max(cost.traffic / BYTES_A_SECOND, issued.get(name, 0) / INSTRUCTIONS_A_SECOND)
        for name, cost in program.costs().items()
    )
    return Estimate(sum(issued.values()), seconds)
