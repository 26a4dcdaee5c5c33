"""The instructions that an H100's kernels issue, and an estimate of their time.

A kernel takes the longer of its time to move its bytes and its time to issue its instructions.
The count is the length of its machine code times its threads, so a loop counts once.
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
    instructions: int
    seconds: float


def dump_options(folder: Path) -> dict[str, str | bool]:
    """With these, the compiler writes each kernel's PTX and its launch into `folder`."""
    return {"xla_dump_to": str(folder), "xla_gpu_dump_llvmir": True, "xla_dump_emitter_re": "ptx"}


def _lengths(folder: Path) -> dict[str, int]:
    """Each kernel's number of machine instructions."""
    (ptxas,) = (x for x in importlib.metadata.files("nvidia-cuda-nvcc") if x.name == "ptxas")
    lengths = {}
    for source in folder.glob("*.ptx"):
        binary = source.with_suffix(".cubin")
        subprocess.run([ptxas.locate(), "-arch=sm_90a", source, "-o", binary], check=True)
        with binary.open("rb") as file:
            for section in ELFFile(file).iter_sections():
                if section.name.startswith(".text."):
                    kernel = section.name.removeprefix(".text.")
                    lengths[kernel] = section.data_size // _INSTRUCTION_BYTES
    return lengths


def estimate(program: Program, folder: Path) -> Estimate:
    """For a program without branches, loops and library calls."""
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
