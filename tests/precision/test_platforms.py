"""What the step's forms for each platform must and must not hold."""

import re
from unittest import mock

import jax
import jax.numpy as jnp
import optax
import pytest

import optax_mp as omp
from optax_mp._core import dataflow
from optax_mp._core.platforms import simulated_platform
from optax_mp._numerics import norms
from optax_mp._precision import master_step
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


def test_the_norm_is_taken_once_and_inner_is_traced_once(monkeypatch):
    passes, measure = [], norms.leaf_norms
    monkeypatch.setattr(norms, "leaf_norms", lambda x: passes.append(1) or measure(x))
    lowered(omp.mixed_precision(INNER), "cpu")
    assert len(passes) == 0  # the wrapper has its own name for the function
    lowered(omp.mixed_precision(optax.chain(optax.scale(2.0), INNER)), "cpu")
    assert len(passes) == 1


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


@pytest.mark.parametrize("inner", [omp.adamw(0.1, pack_below=0), omp.lion(0.1), omp.track_ema(0.9)])
def test_an_accelerator_selects_each_moment_once(inner):
    """The state that a transformation has settled must leave the wrapper as the very same array."""
    made = []

    def update(grads, state, params):
        updates, state = inner.update(grads, state, params)
        made.extend(x for x in jax.tree.leaves(state) if x.shape == (128, 128))
        return updates, state

    tx = omp.mixed_precision(optax.GradientTransformation(inner.init, update))
    selected, select = [], master_step.select

    def watching(run, new, old):
        selected.extend(run is not None for x in made if x is new)
        return select(run, new, old)

    with simulated_platform("gpu"), mock.patch.object(master_step, "select", watching):
        jax.eval_shape(tx.update, TREE, jax.eval_shape(tx.init, TREE), TREE)
    assert selected == [False] * len(made) != []


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
def test_only_on_a_tpu_the_update_follows_from_the_new_average(platform):
    """A TPU writes both in one pass only if one is computed from the other."""
    tx, weights = omp.mixed_precision(omp.track_ema(0.9)), jnp.ones(3)
    with simulated_platform(platform):
        flow = dataflow.trace(lambda s: tx.update(weights, s, weights)[0], tx.init(weights))
    (sources,) = flow.results.values()
    assert any(path.endswith("average") for path in sources) == (platform == "tpu")


def test_keep_if_skipped_takes_python_numbers():
    tx, weights = omp.mixed_precision(optax.sgd(1.0)), jnp.ones(1)
    for grad, expected in ((NAN, 1.0), (1.0, 2.0)):
        _, state = tx.update(arr([grad]), tx.init(weights), weights)
        assert omp.keep_if_skipped(state, {"a": 2.0}, {"a": 1.0}) == {"a": expected}
