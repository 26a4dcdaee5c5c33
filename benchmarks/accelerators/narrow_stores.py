"""Reads the PTX of every format for a store that narrows the bits of a float.

Bitcasting a float32 to an integer and keeping its low byte compiles to `st.b8` of the register that
an `.f32` instruction wrote. CUDA 13.0's assembler turns that store into a saturating conversion of
the float's value. Later assemblers don't, and the replay on a CPU can't see it, so only the PTX
tells. Small and odd leaves show it, as large ones pack several bytes into one store.
"""

import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax

import optax_mp as omp
from benchmarks import harness, workloads
from benchmarks.accelerators import compilers, instructions
from benchmarks.accelerators.report import Report
from optax_mp._formats import masters, moments

SHAPES = {"small": (70,), "odd": (129, 257)}
_INSTRUCTION = re.compile(r"^\s*(?:@\S+\s+)?([a-z][\w.]*)\s+([^;]*);", re.MULTILINE)
_WIDE_REGISTER = re.compile(r"%[rf]\d+")
_NARROW_STORE = re.compile(r"st\..*\.[bsu](8|16)")
_FLOAT_RESULT = re.compile(r"cvt(\.[a-z]+)*\.f32\.\w+|(?!cvt).*\.f32")


def narrowed_floats(ptx: str) -> list[str]:
    """The stores of 8 or 16 bits that read a register with a float32 result in it."""
    found = []
    for kernel in ptx.split(".entry ")[1:]:  # each numbers its registers anew
        floats: set[str] = set()
        for opcode, operands in _INSTRUCTION.findall(kernel):
            if _NARROW_STORE.fullmatch(opcode):
                stored = _WIDE_REGISTER.findall(operands.partition("]")[2])
                found += [f"{opcode} {x}" for x in stored if x in floats]
                continue
            result, *sources = (x.strip() for x in operands.split(","))
            is_copy = opcode in ("mov.b32", "selp.b32") and not floats.isdisjoint(sources[:2])
            if is_copy or _FLOAT_RESULT.fullmatch(opcode):
                floats.add(result)
    return found


def _in_program(fn: Callable, *arguments: Any, carry: int) -> list[str]:
    with tempfile.TemporaryDirectory() as name:
        options = instructions.dump_options(Path(name))
        compilers.compile_step(fn, compilers.mesh("H100"), *arguments, carry=carry, options=options)
        return [x for file in Path(name).glob("*.ptx") for x in narrowed_floats(file.read_text())]


def _in_step(tx: optax.GradientTransformation, dtype: Any) -> list[str]:
    params = workloads.abstract(SHAPES, dtype)
    state = jax.eval_shape(tx.init, params)
    return _in_program(harness.applying(tx), params, state, params, carry=2)


def _optimizers() -> dict[str, optax.GradientTransformation]:
    found = {"compress_state": omp.compress_state(optax.adam(0.1))}
    found["Adam, mu_dtype=float16"] = omp.scale_by_adam(mu_dtype=jnp.float16)
    for name, storage in moments.FORMATS.items():
        if storage.dtypes[0].itemsize == 4:
            continue
        found[f"Adam, {name}"] = omp.scale_by_adam(moments=name)
        if isinstance(storage, moments.MomentumFormat):
            found[f"Lion, {name}"] = omp.lion(0.1, moments=name)
            found[f"Muon, {name}"] = omp.scale_by_muon(moments=name, steps=1)
    return found


def _low_byte_of_a_float(x: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(x + 1.5 * 2**23, jnp.int32).astype(jnp.int8)


def check(report: Report) -> None:
    if not report.on_gpu:
        return
    control = _in_program(_low_byte_of_a_float, jax.ShapeDtypeStruct((70,), "float32"), carry=0)
    report.holds("the reader of PTX misses the low byte of a float", bool(control))

    def row(name: str, *found: list[str]) -> None:
        for stores in found:
            report.holds(f"{name} narrows a float's bits in {stores}", not stores)
        harness.table_row(name, *map(len, found))

    title = "stores that narrow a float's bits"
    report.table(title, "moments", "bare", "fp32_master", "accumulate=2")
    for name, tx in _optimizers().items():
        row(
            name,
            _in_step(tx, jnp.float32),
            _in_step(omp.fp32_master(tx), jnp.bfloat16),
            _in_step(omp.mixed_precision(tx, accumulate=2), jnp.bfloat16),
        )
    report.table(title, "masters", "bfloat16", "float16", "a bfloat16 accumulator")
    for name in masters.FORMATS:
        plain = omp.mixed_precision(optax.sgd(0.1), master=name)
        accumulating = omp.mixed_precision(
            optax.sgd(0.1), master=name, accumulate=2, accumulator_dtype=jnp.bfloat16
        )
        row(
            name,
            _in_step(plain, jnp.bfloat16),
            _in_step(plain, jnp.float16),
            _in_step(accumulating, jnp.bfloat16),
        )
