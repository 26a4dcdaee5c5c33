import pickle

import chex
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import optax_mp as omp
from optax_mp._core.platforms import simulated_platform
from tests.helpers import assert_same_bits, distance, muon_tolerance, random_tree, run
from tests.integration.checkpoint_kinds import FOLDER, KINDS, first_part, second_part, target

WITH_MUON = "remainder", "muon-int8", "bfloat16-ema", "muon-int8-columns", "injected-muon"


@pytest.fixture(params=["flax", "orbax"])
def round_trip(request, tmp_path):
    def through_orbax(saved, into):
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / "saved", saved)
            checkpointer.wait_until_finished()
            return checkpointer.restore(tmp_path / "saved", into)

    if request.param == "orbax":
        return through_orbax
    return lambda saved, into: serialization.from_bytes(into, serialization.to_bytes(saved))


@pytest.mark.parametrize("tx", KINDS.values(), ids=KINDS)
def test_a_resumed_run_continues_bit_for_bit(tx, round_trip):
    saved = first_part(tx)
    restored = jax.device_get(round_trip(saved, target(tx)))  # on the host, it needs no new compile
    assert_same_bits(second_part(tx, *restored), second_part(tx, *saved))


@pytest.mark.parametrize("shapes", [{"a": (2, 3), "c": (6,)}, {"a": (3, 2), "b": (6,)}])
def test_a_packed_state_is_never_scrambled(shapes, round_trip):
    tx, params = omp.adamw(0.1), random_tree({"a": (2, 3), "b": (6,)})
    with pytest.raises(ValueError, match=r"float32_64_|first_moments"):
        round_trip(run(tx, params, [params])[1], tx.init(random_tree(shapes)))


def read_msgpack(kind):
    return serialization.msgpack_restore((FOLDER / f"{kind}.msgpack").read_bytes())


def open_msgpack(kind, into):
    raw = read_msgpack(kind)["saved"]
    assert jax.tree.structure(raw) == jax.tree.structure(serialization.to_state_dict(into))
    return serialization.from_state_dict(into, raw)


def open_pickle(kind, into):
    return pickle.loads((FOLDER / f"{kind}.pickle").read_bytes())


def open_orbax(kind, into):
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(FOLDER / f"{kind}.orbax", into)


@pytest.mark.parametrize("open_fixture", [open_msgpack, open_pickle, open_orbax])
@pytest.mark.parametrize("kind", KINDS)
def test_committed_checkpoints_open_whole_and_mean_the_same(kind, open_fixture, request):
    tx = KINDS[kind]
    if kind in ("stochastic-int8", "bfloat16-adamw"):
        request.getfixturevalue("noise_of_0_5")
    saved = jax.device_get(open_fixture(kind, target(tx)))
    assert jax.tree.structure(saved) == jax.tree.structure(target(tx))
    chex.assert_trees_all_equal_shapes_and_dtypes(saved, target(tx))
    assert_goes_on_as_it_did(kind, saved)


def assert_goes_on_as_it_did(kind, saved):
    later = omp.master_params(*second_part(KINDS[kind], *saved)[::-1])
    # On other grids than its writer would fit, an 8-bit run draws other roundings.
    tolerance = 3e-3 if "int8" in kind else 5e-4
    tolerance = muon_tolerance(tolerance, 3e-3) if kind in WITH_MUON else tolerance
    assert distance(later, read_msgpack(kind)["later"]) < tolerance


@pytest.mark.parametrize("kind", WITH_MUON)
def test_muons_checkpoints_mean_the_same_to_a_gpu(kind):
    with simulated_platform("gpu"):
        assert_goes_on_as_it_did(kind, jax.device_get(open_pickle(kind, None)))


def test_released_codes_decode_by_the_documented_formula():
    params, state = open_pickle("stochastic-int8", None)
    adam, wide = omp.inner_state(state)[0], optax.scale_by_adam()
    decoded = omp.carry_over(
        state, params, wide.init(omp.cast(params, "float32")), params, same_moments=True
    )
    (arrays,) = adam.by_layout.values()
    scale, low, high = (np.repeat(x, 64, 1)[:, :70] for x in arrays.grids["layer/kernel"])
    low, high = (x.astype(np.int64) << 16 for x in (low, high))
    step = np.maximum(-((low - high) // 254), 1)
    bits = low + (adam.second_moments["layer"]["kernel"].astype(np.int64) - 1) * step
    first = adam.first_moments["layer"]["kernel"] * scale * 2.0 ** (((bits >> 23) - 127) // 2)
    np.testing.assert_array_equal(decoded.nu["layer"]["kernel"], bits.astype("i4").view("f4"))
    np.testing.assert_allclose(decoded.mu["layer"]["kernel"], first, rtol=1e-6)
