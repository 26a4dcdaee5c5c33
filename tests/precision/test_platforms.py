"""What the step's forms for each platform must and must not hold."""

import re
from unittest import mock

import jax
import jax.numpy as jnp
import optax
import pytest

import optax_mp as omp
from optax_mp._core.platforms import simulated_platform
from tests.helpers import NAN, arr, bf16, f16, stepper

TREE = {"kernel": jax.ShapeDtypeStruct((128, 128), f16), "bias": jax.ShapeDtypeStruct((9,), f16)}
INNER = optax.chain(omp.clip_spikes(), omp.adamw(0.1))


def lowered(tx, platform, params=TREE, state=None):
    state = jax.eval_shape(tx.init, params) if state is None else state
    return stepper(tx).trace(params, state, params).lower(lowering_platforms=(platform,)).as_text()


def branches(text):
    """Those on a flag: the choice of a platform is a `case` too, on a constant."""
    flags = re.findall(r"(%\w+) = stablehlo.convert \S+ : \(tensor<i1>\) -> tensor<i32>", text)
    return len(set(flags) & set(re.findall(r'"stablehlo.case"\((%\w+)\)', text)))


@pytest.mark.parametrize("master", ["full", "remainder", "stochastic"])
def test_only_a_cpu_skips_by_a_branch(master):
    tx = omp.mixed_precision(INNER, master=master)
    assert branches(lowered(tx, "cpu")) > 0
    for platform in ("cuda", "tpu"):
        text = lowered(tx, platform)
        assert branches(text) == 0
        assert not re.search("stablehlo.(scatter|while)", text)
    assert branches(lowered(omp.mixed_precision(INNER, master=master, accumulate=2), "cuda")) == 1


@pytest.mark.parametrize("dtype", [f16, bf16])
@pytest.mark.parametrize(
    "tx", [omp.mixed_precision(INNER), omp.dynamic_loss_scale(), omp.clip_by_value(1)]
)
def test_no_16_bit_argument_is_widened_but_through_a_barrier(tx, dtype):
    """Else a GPU could read, in one place and not in another, the value before the user's cast."""
    params = omp.cast(TREE, dtype)

    def widened_bare(jaxpr, bare):
        for equation in jaxpr.eqns:
            marks = [any(x is y for y in bare) for x in equation.invars]
            name = equation.primitive.name
            if name == "convert_element_type" and any(marks):
                yield equation
            elif name in ("reshape", "pad", "concatenate", "slice", "squeeze") and any(marks):
                bare = [*bare, *equation.outvars]
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                passed = [x for x, mark in zip(inner.invars[::-1], marks[::-1]) if mark]
                yield from widened_bare(inner, passed)

    with simulated_platform("gpu"):
        traced = jax.make_jaxpr(tx.update)(params, jax.eval_shape(tx.init, params), params).jaxpr
    narrow = [x for x in traced.invars if x.aval.dtype == dtype]
    assert len(narrow) == 4
    assert not list(widened_bare(traced, narrow))


def test_the_inner_optimizer_is_traced_once():
    update = mock.Mock(wraps=INNER.update)
    lowered(omp.mixed_precision(optax.GradientTransformation(INNER.init, update)), "cpu")
    assert update.call_count == 1


def test_a_clipper_takes_the_wrappers_norm_unless_the_gradients_have_changed():
    def sums(inner):
        tx = omp.mixed_precision(inner)
        program = stepper(tx).lower(TREE, jax.eval_shape(tx.init, TREE), TREE).as_text()
        return program.count("stablehlo.reduce")

    clip, scale = omp.clip_by_global_norm(1.0), optax.scale(2.0)
    assert sums(scale) == sums(optax.chain(clip, scale)) < sums(optax.chain(scale, clip))


def test_a_jitted_inner_optimizer_hears_nothing_stale():
    tx = omp.mixed_precision(optax.GradientTransformation(INNER.init, jax.jit(INNER.update)))
    weights = arr([1, 2], bf16)
    with jax.checking_leaks():
        for scale in (1.0, 2.0):
            updates, _ = jax.jit(lambda g, s=scale: tx.update(s * g, tx.init(weights), weights))(
                weights
            )
            assert (updates < 0).all()


@pytest.mark.usefixtures("each_platform")
def test_the_derivative_of_a_skipped_step_is_zero():
    def after(rate):
        tx, weights = omp.mixed_precision(omp.adamw(rate)), jnp.ones(1, bf16)
        return tx.update(arr([NAN]), tx.init(weights), weights)[0][0]

    assert jax.jit(jax.grad(after))(0.1) == 0


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
@pytest.mark.parametrize("inner", [INNER, omp.muon(moments="int8")])
def test_lowering_for_an_explicit_mesh_from_a_host_with_one_device(inner, platform):
    mesh = jax.sharding.AbstractMesh((8,), ("x",), (jax.sharding.AxisType.Explicit,))
    params = jax.ShapeDtypeStruct(
        (128, 1000), bf16, sharding=jax.NamedSharding(mesh, jax.P(None, "x"))
    )
    with jax.sharding.use_abstract_mesh(mesh):
        assert "mhlo.num_partitions = 8" in lowered(omp.mixed_precision(inner), platform, params)
