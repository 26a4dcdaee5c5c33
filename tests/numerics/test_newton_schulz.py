import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optax_mp as omp
from benchmarks.arithmetic import operations
from benchmarks.muon import FOUR_STEPS
from optax_mp._core.platforms import simulated_platform
from optax_mp._numerics import matmuls, newton_schulz
from tests import reference
from tests.helpers import (
    arr,
    bf16,
    distance,
    each_value,
    f16,
    f32,
    muon_tolerance,
    once,
    random_tree,
    rounding_jit,
)

TABLES = {"keller": reference.KELLER, "polar_express": reference.POLAR_EXPRESS}


@functools.cache
def matrices(shape):
    """Gaussian, rank 1, rank 3, and with singular values over six decades."""
    rng, rank = np.random.default_rng(0), min(shape)
    u, s, vt = np.linalg.svd(rng.normal(size=shape), full_matrices=False)
    spectra = s, np.arange(rank) < 1, np.arange(rank) < 3, np.logspace(0, -6, rank)
    return arr([(u * values) @ vt for values in spectra])


@pytest.mark.parametrize(
    ("shape", "name"),
    each_value([(16, 64), (67, 13), (32, 32), (1, 5), (387, 390), (800, 385)], TABLES),
)
def test_newton_schulz_matches_float64(shape, name, also_as_on_a_gpu):
    # With one singular value, no error is averaged out, and the last steps' slopes multiply it.
    # Where singular values are tiny, the steps amplify the rounding of the entries to float16.
    stack, in_float16 = matrices(shape), [0.1] * 4 if 1 in shape else [0.02, 0.25, 0.25, 0.06]
    for x, actual, bound in zip(stack, omp.newton_schulz(stack, coefficients=name), in_float16):
        expected = reference.newton_schulz(x, TABLES[name])
        assert distance(actual, expected) < muon_tolerance(1e-3, bound)


def test_the_derivative_through_a_stack_of_large_matrices(also_as_on_a_gpu):
    stack, direction, probe = np.random.default_rng(0).normal(size=(3, 2, 384, 390))
    ends = [[reference.newton_schulz(x) for x in stack + h * direction] for h in (1e-6, -1e-6)]
    # A cotangent this small would be zero in float16.
    gradient = jax.grad(lambda x: jnp.vdot(omp.newton_schulz(x), arr(1e-9 * probe)))(arr(stack))
    expected = np.vdot(np.subtract(*ends), probe) / 2e-6
    assert 1e9 * np.vdot(gradient, direction) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("steps", [1, 3, 12])
def test_steps_and_tables(steps, also_as_on_a_gpu):
    x, table = matrices((8, 30))[0], [reference.KELLER[0], (1.875, -1.25, 0.375)]
    expected = reference.newton_schulz(x, (table + table[1:] * 10)[:steps])
    assert distance(
        omp.newton_schulz(x, coefficients=table, steps=steps), expected
    ) < muon_tolerance(1e-5)


@pytest.mark.parametrize("dtype", [bf16, f16])
def test_16_bit_products_stay_bounded(dtype):
    stack = matrices((24, 96))
    result = omp.newton_schulz(stack, dtype=dtype)
    assert result.dtype == f32
    assert 1e-4 < distance(result[0], reference.newton_schulz(stack[0])) < 0.05
    assert np.linalg.svd(result, compute_uv=False).max() < 1.25


def test_a_complex_matrix_becomes_unitary():
    x = jax.lax.complex(*matrices((6, 20))[:2])
    u, _, vh = np.linalg.svd(x, full_matrices=False)
    np.testing.assert_allclose(
        omp.newton_schulz(x, coefficients="polar_express", steps=9), u @ vh, atol=1e-5
    )


def low_rank_and_constant(shape, count):
    rng = np.random.default_rng(1)
    rank_one = rng.normal(size=(count, shape[0], 1)) * rng.normal(size=(count, 1, shape[1]))
    return arr([*rank_one, *np.ones((count, *shape)) * rng.uniform(1, 2, (count, 1, 1))])


def errors(stack, actual, table):
    return np.array([distance(y, reference.newton_schulz(x, table)) for x, y in zip(stack, actual)])


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize("shape", [(24, 96), (64, 64), (256, 128)])
def test_the_accelerators_forms_against_float64(shape, name):
    """A GPU's float16 is closer on a Gaussian matrix. A TPU keeps float32 between the steps."""
    stack, off = jnp.concatenate([matrices(shape), low_rank_and_constant(shape, 8)]), {}
    for platform in ("gpu", "tpu"):
        with simulated_platform(platform):
            each = errors(stack, omp.newton_schulz(stack, coefficients=name), TABLES[name])
        off[platform] = np.array([*each[:4], each[4:12].max(), each[12:].max()])
    assert off["gpu"][0] < off["tpu"][0]
    assert 1e-4 < off["gpu"].max() < 0.25
    assert off["tpu"].max() < 0.2


@pytest.mark.parametrize("dtype", [bf16, f16])
@pytest.mark.parametrize("table", ["keller", "polar_express", FOUR_STEPS], ids=lambda x: str(x)[:6])
def test_every_table_is_stable_in_16_bits(table, dtype):
    result = omp.newton_schulz(low_rank_and_constant((8, 16), 300), coefficients=table, dtype=dtype)
    largest = np.linalg.svd(result, compute_uv=False)[:, 0]
    assert 0.6 < largest.min() < largest.max() < 1.3


def test_an_accelerator_works_in_turns_and_blocks_to_the_same_result(monkeypatch):
    monkeypatch.setattr(newton_schulz, "_LEAST_ELEMENTS", 1)
    monkeypatch.setitem(matmuls._BY_PLATFORM, "gpu", (f32, 2, 9))
    shapes = {f"wide{i}": (9, 21) for i in range(9)} | {"tall": (21, 9), "scanned": (70, 9, 9)}
    grads = random_tree(shapes)
    with simulated_platform("gpu"):
        actual, _ = once(omp.orthogonalize(), grads)
    for key, x in grads.items():
        stacks = (np.reshape(y, (-1, *x.shape[-2:])) for y in (x, actual[key]))
        assert errors(*stacks, reference.KELLER).max() < 1e-3


def test_arithmetic_against_the_plain_form_on_paper():
    """A plain step has two matmuls with the matrix and one of squares.

    The Gram form's two runs have four with the matrix in all, five squares, and nine other matmuls
    of square matrices. From a side of 4096 on, blocks save a quarter of each symmetric one.
    """
    for side, share in [(2048, 1), (4096, 0.75)]:
        x, unit = jax.ShapeDtypeStruct((side, 4 * side), f32), 2 * side**3
        assert operations("tpu", omp.newton_schulz, x) == unit * 5 * (4 + 1 + 4)
        assert operations("gpu", omp.newton_schulz, x) == unit * (share * (8 + 5) + 8 + 9)


def in_plain_bfloat16(x):
    """As torch.optim.Muon does it: each matmul sums and adds in float32, and rounds its result."""

    def rounded(x):
        return x.astype(bf16).astype(np.float32)

    if x.shape[0] > x.shape[1]:
        return in_plain_bfloat16(x.T).T
    x = rounded(rounded(x) / np.linalg.norm(x))
    for a, b, c in reference.KELLER:
        gram = rounded(x @ x.T)
        x = rounded(a * x + rounded(b * gram + c * gram @ gram) @ x)
    return x


@pytest.mark.parametrize("shape", [(512, 2048), (768, 512), (512, 512), (96, 24)])
def test_a_gpu_is_four_times_closer_to_float64_than_plain_bfloat16(shape):
    rng = np.random.default_rng(0)
    u, s, vt = np.linalg.svd(gaussian := rng.normal(size=shape), full_matrices=False)
    low_rank = [
        rng.normal(size=(shape[0], rank)) @ rng.normal(size=(rank, shape[1])) + noise * gaussian
        for rank, noise in ((8, 1e-3), (1, 1e-5))
    ]
    stack = np.float32([gaussian, u / np.arange(1, len(s) + 1) @ vt, *low_rank])
    with simulated_platform("gpu"):
        actual = rounding_jit(omp.newton_schulz)(stack)
    for x, ours in zip(stack, actual):
        expected = reference.newton_schulz(x)
        assert distance(ours, expected) < distance(in_plain_bfloat16(x), expected) / 4


@pytest.mark.parametrize("table", ["keller", "polar_express", FOUR_STEPS], ids=lambda x: str(x)[:6])
def test_the_gram_form_is_stable_in_float16_at_any_magnitude(table, monkeypatch):
    monkeypatch.setattr(matmuls, "_LEAST_GRAM_SIDE", 1)
    sizes = arr([1e-30, 1, 1e36] * 40)[:, None, None]
    with simulated_platform("gpu"):
        stack = sizes * low_rank_and_constant((83, 33), 60)
        result = rounding_jit(lambda x: omp.newton_schulz(x, coefficients=table))(stack)
    largest = np.linalg.svd(result, compute_uv=False)[:, 0]
    assert 0.6 < largest.min() < largest.max() < 1.3


def test_a_gpu_transposes_no_matrix():
    with simulated_platform("gpu"):
        program = jax.make_jaxpr(omp.newton_schulz)(jax.ShapeDtypeStruct((2, 2048, 512), f32))
    assert "transpose" not in str(program)
