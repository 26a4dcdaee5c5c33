"""All that the package knows of JAX's internals, which may change between its versions."""

import contextlib
import itertools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.ad_checkpoint
import numpy as np
from jax.extend import core, source_info_util
from jax.interpreters import ad

from optax_mp._core.dtypes import is_traced

Atom = Any  # a variable of a program, or a literal
Equation = Any
Program = Any  # a jaxpr, with or without its constants

MATMULS = {
    "dot_general": "product",
    "ragged_dot_general": "ragged product",
    "conv_general_dilated": "convolution",
}
CUSTOM_DERIVATIVES = "custom_jvp_call", "custom_vjp_call"
# These move elements, each to one place, and compute nothing. A lookup, a broadcast and, under
# `vmap`, a dynamic slice read an element many times, so their derivatives must sum in float32.
MOVES = {
    *("reshape", "transpose", "squeeze", "rev", "slice", "split", "unstack"),
    *("copy", "name", "stop_gradient", "sharding_constraint", "reshard"),
}
# The result has the first operand's elements, perhaps repeated or in another dtype.
VIEWS = MOVES | {"dynamic_slice", "broadcast_in_dim", "convert_element_type", "pvary"}
VIEWS |= {"optimization_barrier"}


def name(equation: Equation) -> str:
    return equation.primitive.name


# Programs and their equations.


def bare(program: Program) -> Any:
    return getattr(program, "jaxpr", program)


def equations(program: Program) -> Sequence[Equation]:
    return bare(program).eqns


def has_effects(program: Program | Equation) -> bool:
    """Whether it has effects.

    A collective under `shard_map` lists its axis as one, but may run twice, so that doesn't count.
    """
    return any(type(x).__name__ != "NamedAxisEffect" for x in bare(program).effects)


def constants(program: Program) -> dict[Atom, Any]:
    return dict(zip(bare(program).constvars, getattr(program, "consts", ())))


def is_literal(atom: Atom) -> bool:
    return isinstance(atom, core.Literal)


def dtype_of(atom: Atom) -> Any:
    """The atom's dtype, or None for a token."""
    return getattr(atom.aval, "dtype", None)


def variable_of(constant: Any) -> Atom | None:
    """If `constant` is a tracer, the variable that it became in the program of its trace."""
    variable = getattr(constant, "val", None) if is_traced(constant) else None
    return variable if isinstance(variable, core.Var) else None


def zeros_like(typed: Any) -> Any:
    """Zeros with the sharding of the argument's `aval`, and varying along the same mesh axes."""
    return ad.zeros_like_aval(typed.aval)


def linear_program(pull_back: Any) -> Program:
    """What the function that `jax.vjp` returns will run backwards."""
    return pull_back.jaxpr


def draws_by_index(random_bits: Equation) -> bool:
    """Whether each of its elements is a hash of its index, which each equation says for itself."""
    with random_bits.ctx.manager:
        return jax.config.jax_threefry_partitionable  # type: ignore[attr-defined]


def is_under_vmap() -> bool:
    """Whether what is being traced will be mapped, by a `vmap` at any distance."""
    with core.take_current_trace() as trace:
        while trace is not None and type(trace).__name__ != "BatchTrace":
            trace = getattr(trace, "parent_trace", None)
    return trace is not None


def bind(equation: Equation, operands: Sequence[Any], **changes: Any) -> list[Any]:
    """The equation's results for other operands, and with some arguments changed."""
    primitive = equation.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(equation.params | changes))
    return list(results) if primitive.multiple_results else [results]


def evaluate(program: Program, inputs: Sequence[Any]) -> list[Any]:
    closed = program if isinstance(program, core.ClosedJaxpr) else core.ClosedJaxpr(program, ())
    return list(core.jaxpr_as_fun(closed)(*inputs))


def traced_like(program: Program, fn: Callable, dtypes: Sequence[Any] = ()) -> Program:
    """`fn`, traced to stand for `program`. Each input has its new dtype, or None."""
    types = [
        var.aval if dtype is None else var.aval.update(dtype=dtype, weak_type=False)
        for var, dtype in itertools.zip_longest(bare(program).invars, dtypes)
    ]
    with source_info_util.reset_name_stack():
        traced = jax.make_jaxpr(fn)(*types)
    return traced if isinstance(program, core.ClosedJaxpr) else traced.jaxpr


# Where an equation comes from.


def _name_stack(equation: Equation, kind: str) -> tuple[str, ...]:
    return tuple(x.name for x in equation.source_info.name_stack.stack if type(x).__name__ == kind)


def scopes(equation: Equation) -> tuple[str, ...]:
    """The named scopes around it, within its own program."""
    return _name_stack(equation, "Scope")


def backward_passes(equation: Equation) -> int:
    """How many backward passes the equation lies in, within its own program."""
    return _name_stack(equation, "Transform").count("transpose")


def hide_from_source_lines(folder: str) -> None:
    source_info_util.register_exclusion(folder)


def source_line(equation: Equation) -> str:
    """The user's line that made the equation, such as "/home/me/model.py:12:8 (attention)"."""
    return source_info_util.summarize(equation.source_info)


def on_its_mesh(equation: Equation) -> contextlib.AbstractContextManager:
    """A context for tracing a part of a program apart from the rest.

    Under `shard_map` it has the same manual axes.
    """
    return equation.ctx.manager


@contextlib.contextmanager
def in_place_of(equation: Equation, callers: Sequence[Equation] = ()) -> Iterator[None]:
    """What is traced inside gets the equation's source line, scopes and mesh.

    `callers` are the calls around it that have been inlined.
    """
    names = source_info_util.current_name_stack()
    for each in (*callers, equation):
        names += each.source_info.name_stack
    with (
        source_info_util.user_context(equation.source_info.traceback, name_stack=names),
        equation.ctx.manager,
    ):
        yield


# The shapes of matmuls.


class Dimensions(NamedTuple):
    """A matmul as `batch` matmuls of a `rows` × `terms` and a `terms` × `columns` matrix."""

    batch: int
    rows: int
    terms: int
    columns: int

    @property
    def operations(self) -> int:
        return 2 * math.prod(self)


def _size(atom: Atom, axes: Sequence[int]) -> int:
    return math.prod(atom.aval.shape[axis] for axis in axes)


def _size_without(atom: Atom, axes: Sequence[int]) -> int:
    return _size(atom, [axis for axis in range(atom.aval.ndim) if axis not in axes])


def dimensions(equation: Equation) -> Dimensions:
    left, right = equation.invars[:2]
    if equation.primitive.name == "conv_general_dilated":
        numbers = equation.params["dimension_numbers"]
        filters, features = numbers.rhs_spec[:1], numbers.out_spec[1:2]
        rows = _size_without(equation.outvars[0], features)
        return Dimensions(1, rows, _size_without(right, filters), _size(right, filters))
    if equation.primitive.name == "ragged_dot_general":
        ragged = equation.params["ragged_dot_dimension_numbers"]
        numbers, groups = ragged.dot_dimension_numbers, ragged.rhs_group_dimensions
    else:
        numbers, groups = equation.params["dimension_numbers"], ()
    (left_summed, right_summed), (left_batch, right_batch) = numbers
    return Dimensions(
        batch=_size(left, left_batch),
        rows=_size_without(left, [*left_summed, *left_batch]),
        terms=_size(left, left_summed),
        columns=_size_without(right, [*right_summed, *right_batch, *groups]),
    )


def dimension_numbers(dot: Equation) -> Any:
    return dot.params["dimension_numbers"]


def matmul_dtypes(equation: Equation) -> list[Any]:
    """The dtypes of a matmul's two operands, and of its result."""
    return list(map(dtype_of, (*equation.invars[:2], *equation.outvars)))


def input_channels(convolution: Equation) -> int:
    return _size(convolution.invars[0], convolution.params["dimension_numbers"].lhs_spec[1:2])


# Equations that run programs.

# For each that can be entered: its kind, and the arguments that hold the programs.
_CALLS = {
    "jit": ("call", "jaxpr"),
    "remat2": ("checkpoint", "jaxpr"),
    "scan": ("scan", "jaxpr"),
    "while": ("while", "cond_jaxpr", "body_jaxpr"),
    "cond": ("cond", "branches"),
    "shard_map": ("shard_map", "jaxpr"),
    "closed_call": ("call", "call_jaxpr"),
    "eval_jaxpr": ("call", "call_jaxpr"),
    "custom_jvp_call": ("custom_jvp", "call_jaxpr"),
    "custom_vjp_call": ("custom_vjp", "call_jaxpr"),
}
# Under `jax_remat3`, `jax_custom_jvp3` and `jax_custom_vjp3`, one primitive runs objects of these.
_UPGRADED = {
    "RematTraced": "checkpoint",
    "CustomJVPTraced": "custom_jvp",
    "CustomVJPTraced": "custom_vjp",
}


def is_upgraded(equation: Equation) -> bool:
    return equation.primitive.name == "call_hi_primitive"


def _programs_of_upgraded(call: Any) -> Iterator[Program]:
    for key, value in call.params.items():
        if key in ("jaxpr", "traced"):
            yield value.jaxpr if key == "traced" else value
        elif key == "prim":  # the call that a vmap wraps
            yield from _programs_of_upgraded(value)


def inner_programs(equation: Equation) -> Sequence[Program]:
    if equation.primitive.name in _CALLS:
        return jax.tree.leaves(
            [equation.params[key] for key in _CALLS[equation.primitive.name][1:]]
        )
    if is_upgraded(equation):
        return list(_programs_of_upgraded(equation.params["_prim"]))
    return list(core.jaxprs_in_params(equation.params))


def call_kind(equation: Equation) -> str | None:
    """The kind of call, such as "scan", or None unless the equation runs programs that can be
    entered.
    """
    if not is_upgraded(equation):
        return _CALLS.get(equation.primitive.name, [None])[0]
    kind = _UPGRADED.get(type(equation.params["_prim"]).__name__)
    takes_all_operands = [len(bare(x).invars) for x in inner_programs(equation)] == [
        len(equation.invars)
    ]
    return kind if takes_all_operands else None


def is_kernel(primitive: str) -> bool:
    """Whether it is a fused kernel's forward call, whose arithmetic can't be seen."""
    return primitive in ("pallas_call", "ffi_call") or "attention_fwd" in primitive


def is_offloaded(verdict: Any) -> bool:
    """Whether a checkpoint's policy sends a value to other memory."""
    return isinstance(verdict, jax.ad_checkpoint.Offloadable)


def has_matmuls(program: Program) -> bool:
    return any(
        name(x) in MATMULS or any(map(has_matmuls, inner_programs(x))) for x in equations(program)
    )


def plain_program(equation: Equation) -> Program | None:
    """Its program, if it only runs that, and says nothing of shardings."""
    if call_kind(equation) != "call":
        return None
    shardings = (
        *equation.params.get("in_shardings", ()),
        *equation.params.get("out_shardings", ()),
    )
    is_sharded = any(isinstance(x, jax.sharding.Sharding) for x in shardings)
    return None if is_sharded else inner_programs(equation)[0]


def program_outside_kernels(equation: Equation) -> Program | None:
    """`plain_program`, or the branch that runs where the other is for Pallas, as in `jnp.diag`."""
    if equation.params.get("branches_platforms") == (("mosaic",), None):
        return equation.params["branches"][1]
    return plain_program(equation)


def is_of_jax(equation: Equation, function: str) -> bool:
    """Whether it is JAX's own "softmax" or "logsumexp", whose custom derivative is the true one."""
    if name(equation) != "custom_jvp_call":
        return False
    source = bare(equation.params["call_jaxpr"]).debug_info.func_src_info
    return (
        source.startswith((f"_{function} at", f"_{function}_impl at"))
        and os.path.dirname(jax.__file__) in source
    )


def checkpoint_options(equation: Equation) -> dict[str, Any]:
    given = equation.params["_prim"].params if is_upgraded(equation) else equation.params
    return dict(policy=given["policy"], prevent_cse=bool(np.any(given.get("prevent_cse", True))))


def closed_over(custom_derivative: Equation) -> int:
    """How many of its first operands are arrays that its function closes over."""
    return custom_derivative.params.get("num_consts", 0)


def trips(equation: Equation) -> int:
    """How often it runs its programs. A `while_loop` counts once."""
    return equation.params["length"] if equation.primitive.name == "scan" else 1


def scan_parts(scan: Equation) -> tuple[int, int]:
    """The numbers of its constants and carries. Its stacked operands and results follow those."""
    body = bare(scan.params["jaxpr"])

    def unstacked(outside: Sequence[Atom], inside: Sequence[Atom]) -> int:
        return sum(x.aval.ndim == y.aval.ndim for x, y in zip(outside, inside))

    carries = unstacked(scan.outvars, body.outvars)
    return unstacked(scan.invars, body.invars) - carries, carries


def while_parts(loop: Equation) -> tuple[int, int]:
    """The numbers of its test's and its body's constants. Its carries follow those."""
    return loop.params["cond_nconsts"], loop.params["body_nconsts"]


def with_programs(equation: Equation, operands: Sequence, programs: list[Program]) -> list[Any]:
    """The results of a call, a checkpoint, a loop or a `cond` that runs other programs."""
    if is_upgraded(equation):
        options = checkpoint_options(equation)
        return jax.checkpoint(core.jaxpr_as_fun(programs[0]), **options)(*operands)
    keys = _CALLS[equation.primitive.name][1:]
    changes = {"branches": tuple(programs)} if keys == ("branches",) else dict(zip(keys, programs))
    return bind(equation, operands, **changes)
