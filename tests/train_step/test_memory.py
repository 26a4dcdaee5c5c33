"""`train_step` on a device with made-up statistics: it never donates into a call that can't run."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_mp as omp
from tests.helpers import bf16
from tests.train_step.test_train_step import KEY, SGD, TOKENS, deep, plain_tree

GB = 10**9
pytestmark = pytest.mark.usefixtures("on_a_cpu")


@pytest.fixture
def stats(monkeypatch):
    """What each device says of its memory. A test changes it in place."""
    said = {}
    monkeypatch.setattr(jax.Device, "memory_stats", lambda _: said or None)
    return said


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(jax.Device, "platform", property(lambda _: "gpu"))
    for name in ("XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"):
        monkeypatch.delenv(name, raising=False)


def pool(block, free=5 * GB):
    """Of 10 GB, all of which it has taken from the driver."""
    sizes = dict(bytes_limit=10 * GB, pool_bytes=10 * GB, bytes_in_use=10 * GB - free)
    return sizes | {"largest_free_block_bytes": block}


def deep_run(**options):
    weights, loss = plain_tree(layers=48)
    arguments = *omp.cast_and_init(SGD, weights, bf16), TOKENS[0], KEY
    return omp.train_step(loss, SGD, has_aux=True, **options), arguments


def most_of_the_plain_temporaries():
    plain = deep()[2]
    return int(0.85 * plain.peak_bytes) - plain.resident_bytes


@pytest.mark.parametrize("options", [{}, {"max_memory": 10 * GB}])
def test_the_temporaries_fit_one_block(stats, options):
    block = most_of_the_plain_temporaries()
    stats |= pool(block)
    step, arguments = deep_run(**options)
    plan = step.plan(*arguments)
    assert plan.remedies == ("checkpoint",)
    assert plan.peak_bytes - plan.resident_bytes <= block


def test_a_plan_from_shapes_is_made_again_if_its_first_call_has_no_room(stats):
    block, (step, arguments) = most_of_the_plain_temporaries(), deep_run()
    stats |= pool(10 * GB, free=10 * GB)
    assert step.plan(*jax.eval_shape(lambda: arguments)).remedies == ()
    stats |= pool(block)
    params, state, _ = step(*arguments)
    assert step.plan(params, state, *arguments[2:]).remedies == ("checkpoint",)


def small_run():
    step = omp.train_step(lambda w, x: jnp.tanh(x @ w @ w).sum(), SGD)
    return step, *omp.cast_and_init(SGD, jnp.eye(64), bf16), np.ones((64, 64), np.float32)


@pytest.mark.parametrize("later", [pool(block=256), pool(block=256, free=256)])
def test_a_call_that_has_no_room_leaves_the_weights_intact(stats, later):
    stats |= pool(GB)
    step, params, state, x = small_run()
    params, state, _ = step(params, state, x)
    stats |= later
    with pytest.raises(ValueError, match=r"intact.*one block of.*Delete the arrays"):
        step(params, state, x)
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves((params, state)))
    stats |= pool(GB)
    step(params, state, x)


def test_it_waits_for_running_work_before_it_refuses(stats, monkeypatch):
    stats |= pool(GB)
    step, params, state, x = small_run()
    params, state, _ = step(params, state, x)
    stats |= pool(256)
    monkeypatch.setattr(jax, "block_until_ready", lambda _: stats.update(pool(GB)))
    step(params, state, x)
    assert stats == pool(GB)


def test_a_block_that_holds_just_the_temporaries_will_do(stats):
    """So it is after a step whose loss, which the user keeps, came to lie behind that block."""
    stats |= pool(GB)
    step, params, state, x = small_run()
    plan = step.plan(params, state, x)
    params, state, _ = step(params, state, x)
    stats |= pool(plan.peak_bytes - plan.resident_bytes - x.nbytes)
    step(params, state, x)
    assert params.is_deleted()


@pytest.mark.parametrize(
    ("said", "usable"),
    [
        (dict(bytes_limit=10 * GB, bytes_in_use=0, largest_free_block_bytes=0, pool_bytes=0), 10),
        (pool(GB) | dict(pool_bytes=7 * GB), 3),  # it may grow by one more piece
        (pool(2 * GB) | dict(pool_bytes=9 * GB), 2),
        (dict(bytes_limit=10 * GB, bytes_in_use=6 * GB), 4),  # an allocator with no blocks
    ],
)
def test_the_budget_on_paper(stats, said, usable):
    stats |= said
    step, *arguments = small_run()
    assert round(step.plan(*arguments).max_bytes / GB, 3) == usable


def test_a_refusal_names_the_other_arrays_and_jaxs_share(stats, gpu, monkeypatch):
    stats |= pool(256)
    step, *arguments = small_run()
    with pytest.raises(ValueError, match=r"10.00 GB holds other arrays.*MEM_FRACTION=0.95"):
        step(*arguments)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.9")
    with pytest.raises(ValueError, match=r"device_put them back.$"):
        step(*arguments)


def test_a_gpu_with_no_statistics_needs_a_budget(stats, gpu):
    step, *arguments = small_run()
    with pytest.raises(ValueError, match=r"keeps no statistics. Pass max_memory="):
        step(*arguments)


def test_the_hosts_pinned_pool(stats, gpu, monkeypatch):
    analysis = jax.stages.Compiled.memory_analysis

    def with_100_gibibytes_offloaded(compiled):
        found = analysis(compiled)
        sizes = {name: getattr(found, name) for name in dir(found) if name.endswith("_bytes")}
        return types.SimpleNamespace(**sizes | {"host_temp_size_in_bytes": 100 * 2**30})

    monkeypatch.setattr(jax.stages.Compiled, "memory_analysis", with_100_gibibytes_offloaded)
    stats |= pool(GB)
    step, params, state, x = small_run()
    with pytest.raises(ValueError, match=r"107.37 GB in the host's pinned.*LIMIT_GB=10[01] "):
        step(params, state, x)
    monkeypatch.setenv("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", "101")
    params, state, _ = step(params, state, x)
    monkeypatch.setenv("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", "99")  # as if other arrays had come
    with pytest.raises(ValueError, match=r"intact.*pinned"):
        step(params, state, x)


def test_a_compiler_that_refuses_every_form(monkeypatch):
    def refuse(_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: ran out of memory in HBM")

    step, *arguments = small_run()
    monkeypatch.setattr(jax.stages.Lowered, "compile", refuse)
    with pytest.raises(ValueError, match=r"refuses every form.*smaller batch"):
        step(*arguments)


def refusal(tx, dtype, bytes_a_parameter):
    params = jax.ShapeDtypeStruct((1000, 1000), dtype)
    step = omp.train_step(jnp.sum, tx, max_memory=bytes_a_parameter * params.size)
    with pytest.raises(ValueError, match="alone take") as error:
        step.plan(params, jax.eval_shape(tx.init, params))
    return str(error.value)


def test_the_advice_has_the_cast_and_the_eight_byte_mode():
    wrapped = functools.partial(omp.mixed_precision, optax.adamw(1e-3))
    assert "cast_and_init" in refusal(wrapped(master="stochastic"), jnp.float32, 11)
    advice = refusal(wrapped(), bf16, 9)
    assert "moments='bfloat16'), master='remainder'), at 8 bytes" in advice
    assert "cast_and_init" not in advice
