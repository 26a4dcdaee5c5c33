import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax.contrib import MuonDimensionNumbers

import optax_mp as omp
from tests import reference
from tests.helpers import apply, arr, bf16, distance, f16, f32, once, random_tree, run, stream

TABLES = {"keller": reference.KELLER, "polar_express": reference.POLAR_EXPRESS}


def matrices(shape):
    """Gaussian, rank 1, rank 3, and with singular values over six decades."""
    rng, rank = np.random.default_rng(0), min(shape)
    u, s, vt = np.linalg.svd(rng.normal(size=shape), full_matrices=False)
    spectra = s, np.arange(rank) < 1, np.arange(rank) < 3, np.logspace(0, -6, rank)
    return arr([(u * values) @ vt for values in spectra])


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize("shape", [(16, 64), (67, 13), (32, 32), (1, 5), (387, 390), (800, 385)])
def test_newton_schulz_matches_float64(shape, name):
    stack = matrices(shape)
    for x, actual in zip(stack, omp.newton_schulz(stack, coefficients=name)):
        assert distance(actual, reference.newton_schulz(x, TABLES[name])) < 1e-3


def test_the_derivative_through_a_stack_of_large_matrices():
    stack, direction, probe = np.random.default_rng(0).normal(size=(3, 2, 384, 390))
    ends = [[reference.newton_schulz(x) for x in stack + h * direction] for h in (1e-6, -1e-6)]
    gradient = jax.grad(lambda x: jnp.vdot(omp.newton_schulz(x), arr(probe)))(arr(stack))
    expected = np.vdot(np.subtract(*ends), probe) / 2e-6
    assert np.vdot(gradient, direction) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("steps", [1, 3, 12])
def test_steps_and_tables(steps):
    x, table = matrices((8, 30))[0], [reference.KELLER[0], (1.875, -1.25, 0.375)]
    expected = reference.newton_schulz(x, (table + table[1:] * 10)[:steps])
    assert distance(omp.newton_schulz(x, coefficients=table, steps=steps), expected) < 1e-5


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


def test_the_magnitude_does_not_matter():
    x, tx = matrices((8, 30))[0], omp.muon()
    expected, _ = once(tx, x)
    for size in (1e-30, 1e-12, 1e12, 1e30):
        assert distance(run(tx, 0 * x, [x * size])[0], expected) < 1e-5
    assert distance(once(tx, (x * 300).astype(f16))[0], expected) < 2e-3
    np.testing.assert_array_equal(run(tx, 0 * x, [0 * x])[0], 0)


@pytest.mark.parametrize(("scale", "normuon"), [("spectral", False), ("match_adamw", True)])
def test_muon_matches_the_plain_formula(scale, normuon):
    params = random_tree({"wide": (5, 20), "tall": (20, 5), "square": (9, 9), "bias": (4,)})
    gradients, rest = stream(params, 4), {"bias": params["bias"]}
    tx = omp.muon(optax.constant_schedule(0.5), weight_decay=0.1, scale=scale, normuon=normuon)
    actual, _ = run(tx, params, gradients)
    for key in ("wide", "tall", "square"):
        expected = reference.muon(
            params[key], [g[key] for g in gradients], 0.5, 0.1, scale, normuon
        )
        assert distance(actual[key], expected) < 1e-5
    adam = reference.AdamW(rest, 0.5 * (0.015 if scale == "spectral" else 1), decay=0)
    for grads in gradients:
        adam.step({"bias": grads["bias"]})
    assert distance(actual["bias"], adam.weights) < 2e-5


def test_matches_optax_without_nesterov():
    params = random_tree({"wide": (7, 33), "tall": (33, 7), "folded": (3, 4, 2, 5)})
    numbers = dict.fromkeys(params, MuonDimensionNumbers()) | {
        "folded": MuonDimensionNumbers((3, 0), 1)
    }
    ours = omp.muon(1.0, nesterov=False, route=numbers)
    theirs = optax.contrib.muon(1.0, nesterov=False, muon_weight_dimension_numbers=numbers)
    chex.assert_trees_all_close(
        *(run(tx, params, stream(params, 3))[0] for tx in (ours, theirs)), atol=1e-4
    )


@pytest.mark.parametrize("normuon", [False, True])
def test_reaches_a_complex_target(normuon):
    target = {"kernel": jnp.array([[2j, -1, 0], [1 - 1j, 0.5, 3]]), "bias": jnp.array([1j, -2])}
    tx = omp.muon(optax.cosine_decay_schedule(0.1, 600), scale="match_adamw", normuon=normuon)

    def step(carry, _):
        return apply(tx, *carry, optax.tree.sub(carry[0], target)), None

    start = optax.tree.zeros_like(target)
    (end, _), _ = jax.lax.scan(step, (start, tx.init(start)), length=600)
    chex.assert_trees_all_close(end, target, atol=0.01)


def test_links_leave_vectors_alone_and_adamw_can_be_replaced():
    grads = random_tree({"vector": (3,), "stack": (2, 3, 6)})
    updates, _ = once(omp.orthogonalize(), grads)
    np.testing.assert_array_equal(updates["vector"], grads["vector"])
    assert distance(updates["stack"][1], reference.newton_schulz(grads["stack"][1])) < 1e-5
    updates, _ = once(omp.muon(adamw=optax.sgd(2.0), route={"stack": "muon"}), grads)
    np.testing.assert_array_equal(updates["vector"], -2 * grads["vector"])


def test_products_name_their_precision_and_do_not_multiply_with_depth():
    def products(depth, platform):
        grads, tx = [jnp.ones((8, 32))] * depth, omp.orthogonalize(dtype=f32)
        exported = jax.export.export(
            jax.jit(functools.partial(tx.update, state=())), platforms=[platform]
        )
        return [
            line
            for line in exported(grads).mlir_module().splitlines()
            if "stablehlo.dot_general" in line
        ]

    assert len(products(2, "cpu")) == len(products(12, "cpu"))
    assert {"HIGHEST" in line for line in products(2, "tpu")} == {True}


def routes(shapes, route=None):
    params = {path: jax.ShapeDtypeStruct(shape, f32) for path, shape in shapes.items()}
    return [str(r) for r in map(omp.muon_routes(params, route).get, shapes)]


@pytest.mark.parametrize(
    ("path", "shape", "expected"),
    [
        *(
            (f"model/{name}/kernel", (8, 4), "adamw")
            for name in ("wte", "wpe", "lm_head", "head", "classifier", "logits")
        ),
        ("Embed_0/embedding", (8, 4), "adamw"),
        ("pos_embed", (1, 8, 4), "adamw"),
        ("attn/query/bias", (2, 4), "adamw"),
        ("layers/norm/scale", (2, 3, 4), "adamw"),
        ("multi_head_attention/proj/kernel", (8, 4), "muon 8×4"),
        ("attn/value/kernel", (8, 2, 3), "muon 8×6"),
        ("attn/out/kernel", (2, 3, 8), "muon 6×8"),
        ("Conv_0/kernel", (3, 3, 2, 8), "muon 18×8"),
        ("convs/0/kernel", (5, 2, 8), "muon 10×8"),
    ],
)
def test_default_routes(path, shape, expected):
    assert routes({path: shape}) == [expected]


@pytest.mark.parametrize(
    "shapes",
    [
        {"experts/kernel": (2, 4, 8)},
        {"mlp/out/kernel": (2, 4, 8)},
        {"attn/query/kernel": (2, 8, 8), "attn/out/kernel": (2, 8, 8)},
        {"attn/query/kernel": (3, 8, 2, 4)},
        {"conv/weight": (8, 2, 3, 3)},
    ],
)
def test_an_unclear_leaf_is_refused(shapes):
    with pytest.raises(ValueError, match=rf"route=\{{'\^({'|'.join(shapes)})\$': 'muon'\}}"):
        routes(shapes)


def test_the_first_matching_route_wins():
    shapes = {"a/experts": (2, 4, 8), "a/head": (4, 8), "b": (4, 8)}
    assert routes(shapes, {"^b": "adamw", ".": "muon"}) == [
        "muon 4×8, 2 of them",
        "muon 4×8",
        "adamw",
    ]
    with pytest.raises(ValueError, match="'typo', which matches no leaf"):
        routes(shapes, {"typo": "muon"})
    for axes in [(0, 0), (0, 5), ((), 1)]:
        with pytest.raises(ValueError, match="does not make a matrix"):
            routes(shapes, {"experts": MuonDimensionNumbers(*axes)})
