"""Runs the program that the H100's compiler made, on the CPU.

That program shows what the compiler did to the numbers: the casts that it dropped, and the
arithmetic that it repeats in several kernels. It says nothing of a GPU's own division, roots or
order of sums. This uses private parts of jaxlib, which is pinned here.
"""

import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxlib import _hlo, _jax

from benchmarks.accelerators import compilers
from benchmarks.accelerators.hlo import Program

_SHAPE = re.compile(r"(\w+)\[([\d,]*)\](?:\{([\d,]*)[^}]*\})?")
_LAYOUT = re.compile(r"(?<=\])\{[\d,]*(:[^}]*)?\}")
_FOR_THE_GPU = re.compile(r", (kind=k\w+|control-predecessors=\{.*?\}|frontend_attributes=\{.*?\})")


def _numbers(text: str) -> list[int]:
    return [int(x) for x in text.split(",") if x]


def _listed(numbers: Any) -> str:
    return ",".join(map(str, numbers))


def _without_bitcast(name: str, result: str, operand: str, source: str) -> list[str]:
    """A bitcast keeps the order in memory: transpose to that order, reshape, and transpose back."""
    (old_type, old_sizes, old_order), (new_type, new_sizes, new_order) = (
        (dtype, _numbers(sizes), _numbers(layout)[::-1])
        for dtype, sizes, layout in (_SHAPE.match(x).groups("") for x in (source, result))
    )
    before = _listed(old_sizes[axis] for axis in old_order)
    after = _listed(new_sizes[axis] for axis in new_order)
    forth, back = _listed(old_order), _listed(np.argsort(new_order))
    return [
        f"%{name}.a = {old_type}[{before}] transpose(%{operand}), dimensions={{{forth}}}",
        f"%{name}.b = {old_type}[{after}] reshape(%{name}.a)",
        f"%{name}.c = {new_type}[{after}] bitcast-convert(%{name}.b)",
        f"%{name} = {new_type}[{_listed(new_sizes)}] transpose(%{name}.c), dimensions={{{back}}}",
    ]


def _portable(program: Program) -> str:
    """The same arithmetic, with calls for fusions and without layouts."""
    lines = ["HloModule on_cpu"]
    for computation, body in program.computations.items():
        lines.append(f"{'ENTRY ' * (computation == program.entry)}%{computation} {{")
        for name, x in body.items():
            if x.opcode == "bitcast":
                *before, line = _without_bitcast(
                    name, x.shape, *x.operands, body[x.operands[0]].shape
                )
                lines += before
            else:
                line = _FOR_THE_GPU.sub("", _LAYOUT.sub("", x.text))
                line = line.replace(" fusion(", " call(").replace(", calls=", ", to_apply=")
                line = re.sub(r"(?<=[({ ])-0(?=[,)}])", "-0.0", line)  # "-0" is read as an integer
            lines.append("ROOT " * x.is_root + line)
        lines.append("}")
    return "\n".join(lines)


def _compile(fn: Callable, arguments: tuple) -> Callable:
    shapes = compilers.placed(jax.eval_shape(lambda: arguments), compilers.mesh("H100"))
    lowered = jax.jit(fn, keep_unused=True).trace(*shapes).lower(lowering_platforms=("cuda",))
    options = _hlo.HloPrintOptions()
    options.print_large_constants = True
    options.print_metadata = options.print_backend_config = False
    (module,) = lowered.compile().runtime_executable().hlo_modules()
    portable = _hlo.hlo_module_from_text(_portable(Program(module.to_string(options))))
    settings = _jax.CompileOptions()
    settings.env_option_overrides = [("xla_allow_excess_precision", False)]
    (cpu, *_) = jax.devices("cpu")
    executable = cpu.client.compile_and_load(
        _jax.mlir.hlo_to_stablehlo(portable.as_serialized_hlo_module_proto()),
        _jax.DeviceList((cpu,)),
        settings,
    )

    def run(*arguments: Any) -> Any:
        inputs = *lowered._lowering.const_args, *jax.tree.leaves(arguments)
        results = executable.execute([jax.device_put(x, cpu) for x in inputs])
        return lowered.out_tree.unflatten(results)

    return run


def jit(fn: Callable) -> Callable:
    """Like `jax.jit`, for a function with no library call, and arguments of one shape."""
    compiled: list[Callable] = []

    def run(*arguments: Any) -> Any:
        if not compiled:
            compiled.append(_compile(fn, arguments))
        return compiled[0](*arguments)

    return run
