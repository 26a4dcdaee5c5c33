"""All that the autocast knows of JAX's programs, which may change between its versions."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import core, source_info_util

Equation = Any
Program = Any  # a jaxpr, with or without its constants

# So that a product's source line is the user's, and not that of `keep_float32`.
source_info_util.register_exclusion(os.path.dirname(__file__))

PRODUCTS = ("dot_general", "ragged_dot_general", "conv_general_dilated")
# The primitives that run programs, and the arguments that hold those.
PROGRAMS = {
    "jit": ("jaxpr",),
    "remat2": ("jaxpr",),
    "scan": ("jaxpr",),
    "while": ("cond_jaxpr", "body_jaxpr"),
    "cond": ("branches",),
}


def bare(program: Program) -> Any:
    return getattr(program, "jaxpr", program)


def constants(program: Program) -> dict[Any, Any]:
    return dict(zip(bare(program).constvars, getattr(program, "consts", ())))


def is_literal(atom: Any) -> bool:
    return isinstance(atom, core.Literal)


def inner_programs(equation: Equation) -> Iterator[Program]:
    return core.jaxprs_in_params(equation.params)


def scopes(equation: Equation) -> str:
    """The named scopes around it, within its own program."""
    return str(equation.source_info.name_stack)


def source_line(equation: Equation) -> str:
    return source_info_util.summarize(equation.source_info)


@contextlib.contextmanager
def in_place_of(equation: Equation) -> Iterator[None]:
    """What is traced inside gets the equation's source line, scopes and mesh."""
    names = source_info_util.current_name_stack() + equation.source_info.name_stack
    with (
        source_info_util.user_context(equation.source_info.traceback, name_stack=names),
        equation.ctx.manager,
    ):
        yield


def bind(equation: Equation, operands: Sequence[Any], **changes: Any) -> list[Any]:
    """The equation's results for other operands, and with some arguments changed."""
    primitive = equation.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(equation.params | changes))
    return list(results) if primitive.multiple_results else [results]


def traced_like(program: Program, fn: Callable, dtypes: Sequence[Any]) -> Program:
    """`fn`, traced to stand for `program`. Each input has its new dtype, or None."""
    types = [
        var.aval if dtype is None else var.aval.update(dtype=dtype, weak_type=False)
        for var, dtype in zip(bare(program).invars, dtypes)
    ]
    with source_info_util.reset_name_stack():
        traced = jax.make_jaxpr(fn)(*types)
    return traced if isinstance(program, core.ClosedJaxpr) else traced.jaxpr


def shard_mapped(equation: Equation, fn: Callable) -> Callable:
    """`fn`, mapped as the `shard_map` of this equation maps its own program."""
    given = equation.params
    return jax.shard_map(
        lambda *operands: tuple(fn(*operands)),
        mesh=given["mesh"],
        in_specs=tuple(given["in_specs"]),
        out_specs=tuple(given["out_specs"]),
        axis_names=given["newly_manual_axes"],
        check_vma=given["check_vma"],
    )
