"""States of release 0.3 that need a step of the upgrade page, each taken as that page says."""

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import optax_mp as omp
from tests.helpers import distance, f32, run
from tests.integration.changed_kinds import KINDS, gradients, tree
from tests.integration.checkpoint_kinds import FOLDER
from tests.integration.test_checkpoints import open_msgpack, open_orbax, open_pickle, read_msgpack

LIBRARIES = [open_msgpack, open_pickle, open_orbax]


def opened(kind, open_fixture, tx=None):
    params = tree(KINDS[kind][1], 0)
    return jax.device_get(open_fixture(kind, (params, (tx or KINDS[kind][0]).init(params))))


def gap_after_two_steps(kind, tx, params, state):
    params, state = run(tx, params, gradients(KINDS[kind][1], (5, 6)), state)
    return distance(omp.master_params(state, params), read_msgpack(kind)["later"]), state


def open_in_the_saved_shapes(kind, into):
    path = FOLDER / f"{kind}.orbax"
    with ocp.StandardCheckpointer() as checkpointer:
        saved = checkpointer.metadata(path).item_metadata.tree
        shapes = {x.name: x.shape for x in jax.tree.leaves(saved)}

        def as_saved(keys, x):
            return np.zeros(shapes[jax.tree_util.keystr(keys, simple=True, separator=".")], x.dtype)

        return checkpointer.restore(path, jax.tree.map_with_path(as_saved, into))


@pytest.mark.parametrize("open_fixture", [open_msgpack, open_pickle, open_in_the_saved_shapes])
def test_small_factored_stacks_are_converted(open_fixture):
    kind = "factored-stacks"
    tx, (params, state) = KINDS[kind][0], opened(kind, open_fixture)
    with pytest.raises(ValueError, match="carry_over"):
        run(tx, params, [params], state)
    converted = omp.carry_over(state, params, tx.init(params), params)
    plain = optax.scale_by_adam().init(omp.cast(params, f32))
    new, old = (
        omp.carry_over(x, params, plain, params, same_moments=True) for x in (converted, state)
    )
    for name in ("narrow", "small", "vectors"):  # each row keeps its mean
        np.testing.assert_allclose(new.nu[name].mean(-1), old.nu[name].mean(-1), rtol=1e-4)
    assert distance(new.mu, old.mu) < 0.05  # rounded to 8 bits once more
    assert gap_after_two_steps(kind, tx, params, converted)[0] < 5e-3


@pytest.mark.parametrize("open_fixture", LIBRARIES)
def test_a_compressed_centered_variance_goes_on_in_float32(open_fixture):
    kind = "compressed-centered"
    gap, state = gap_after_two_steps(kind, KINDS[kind][0], *opened(kind, open_fixture))
    assert gap < 5e-4
    assert optax.tree.get(state, "nu")["kernel"].dtype == f32


@pytest.mark.parametrize("open_fixture", LIBRARIES)
def test_a_doubtful_route_goes_on_once_it_is_named(open_fixture):
    kind, tx = "muon-doubtful", omp.mixed_precision(omp.muon(0.01, route={"table": "muon"}))
    assert gap_after_two_steps(kind, tx, *opened(kind, open_fixture, tx))[0] < 5e-4


@pytest.mark.parametrize("open_fixture", LIBRARIES)
@pytest.mark.parametrize(("kind", "accumulate"), [("multi-steps", 2), ("no-master", None)])
def test_a_refused_optimizer_is_carried_over(kind, accumulate, open_fixture):
    params, state = opened(kind, open_fixture)
    tx = omp.mixed_precision(omp.adamw(0.01), accumulate=accumulate)
    state = omp.carry_over(state, params, tx.init(params), params)
    assert gap_after_two_steps(kind, tx, params, state)[0] < 5e-3
