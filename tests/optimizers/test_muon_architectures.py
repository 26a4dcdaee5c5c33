"""Muon's routes on the parameter trees of real architectures, under their usual names."""

import functools
import re

import equinox as eqx
import jax
import pytest

import optax_mp as omp
from tests.helpers import distance, muon_tolerance, once, random_tree

D, HEADS, SIZE, WIDE, VOCABULARY, LAYERS, EXPERTS = 64, 4, 16, 160, 5000, 3, 8


def dense(name, inputs, outputs, bias=False):
    return {f"{name}/kernel": (inputs, outputs)} | ({f"{name}/bias": (outputs,)} if bias else {})


def attention(parent, names):
    return {k: v for name in names.split() for k, v in dense(f"{parent}/{name}", D, D).items()}


GATED = (
    dense("mlp/gate_proj", D, WIDE)
    | dense("mlp/up_proj", D, WIDE)
    | dense("mlp/down_proj", WIDE, D)
)
TOKENS = {"embed_tokens/embedding": (VOCABULARY, D)}
# For each: the leaves outside the layers, those of a layer, which are hidden matrices, and the
# arguments that it needs before any scanning.
MODELS = {
    "llama": (
        TOKENS | dense("output", D, VOCABULARY) | {"norm/weight": (D,)},
        attention("self_attn", "q_proj k_proj v_proj o_proj")
        | GATED
        | {"input_layernorm/weight": (D,)},
        "_proj/",
        dict(route={"^output/": "adamw"}),
    ),
    "gemma": (
        {"embedder/input_embedding": (VOCABULARY, D), "final_norm/scale": (D,)},
        {
            "attn/q_einsum/w": (HEADS, D, SIZE),
            "attn/kv_einsum/w": (2, 1, D, SIZE),
            "attn/attn_vec_einsum/w": (HEADS, SIZE, D),
            "mlp/gating_einsum": (2, D, WIDE),
            "mlp/linear": (WIDE, D),
            "pre_attention_norm/scale": (D,),
        },
        "einsum|linear",
        dict(route={"einsum": "muon"}),
    ),
    "t5": (
        {"shared/embedding": (VOCABULARY, D), "relative_attention_bias/embedding": (32, HEADS)},
        attention("SelfAttention", "q k v o")
        | dense("DenseReluDense/wi_0", D, WIDE)
        | dense("DenseReluDense/wo", WIDE, D)
        | {"layer_norm/weight": (D,)},
        "SelfAttention|Dense",
        dict(route={"^shared|attention_bias": "adamw"}),
    ),
    "vit": (
        {"embedding/kernel": (16, 16, 3, D), "cls": (1, D), "pos_embedding": (1, 197, D)}
        | dense("head", D, 1000, True),
        attention("attn", "query key value out")
        | dense("MlpBlock/Dense_0", D, WIDE, True)
        | dense("MlpBlock/Dense_1", WIDE, D, True)
        | {"LayerNorm_0/scale": (D,), "LayerNorm_0/bias": (D,)},
        r"(attn|MlpBlock)/\w+/(kernel|weight)",
        dict(route={"^cls": "adamw"}),
    ),
    "convnext": (
        {"patch_embed/kernel": (4, 4, 3, D)} | dense("head", D, 1000, True),
        {"conv_dw/kernel": (7, 7, 1, D), "gamma": (D,), "norm/scale": (D,)}
        | dense("mlp/fc1", D, WIDE, True)
        | dense("mlp/fc2", WIDE, D, True),
        r"fc\d/(kernel|weight)",
        dict(route={"conv_dw": "adamw"}),
    ),
    "experts": (
        TOKENS | dense("lm_head", D, VOCABULARY),
        attention("attn", "wq wk wv wo")
        | dense("moe/router", D, EXPERTS)
        | {
            "moe/experts/wi_0/kernel": (EXPERTS, D, WIDE),
            "moe/experts/wo/kernel": (EXPERTS, WIDE, D),
            "moe/experts/wi_0_bias": (EXPERTS, WIDE),
        },
        "kernel|weight",
        dict(stacked={"experts/": 1}),
    ),
    "mamba": (
        {"backbone/embeddings/embedding": (VOCABULARY, D)},
        dense("mixer/in_proj", D, 4 * D)
        | dense("mixer/x_proj", 2 * D, 36)
        | dense("mixer/dt_proj", 4, 2 * D, True)
        | dense("mixer/out_proj", 2 * D, D)
        | {
            "mixer/conv1d/kernel": (4, 1, 2 * D),
            "mixer/A_log": (2 * D, 16),
            "mixer/D": (2 * D,),
            "norm/weight": (D,),
        },
        "_proj/(kernel|weight)",
        dict(route={"conv1d|A_log": "adamw"}),
    ),
}


@jax.tree_util.register_pytree_with_keys_class
class Boxed:
    """A leaf as NNX boxes it."""

    def __init__(self, value):
        self.value = value

    def tree_flatten_with_keys(self):
        return [(jax.tree_util.GetAttrKey("value"), self.value)], None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


def as_equinox(path, shape):
    if path.endswith("/embedding"):
        return path.removesuffix("embedding") + "weight", shape
    if not path.endswith("/kernel"):
        return path, shape
    *rest, inputs, outputs = shape
    order = (*rest, outputs, inputs) if "experts" in path else (outputs, inputs, *rest)
    return path.removesuffix("kernel") + "weight", order


def parameters(model, framework, scanned):
    outside, layer = (
        dict(as_equinox(*x) for x in part.items()) if framework == "equinox" else part
        for part in MODELS[model][:2]
    )
    shapes = dict(outside)
    for path, shape in layer.items():
        each = {f"layers/{index}/{path}": shape for index in range(LAYERS)}
        shapes |= {f"layers/{path}": (LAYERS, *shape)} if scanned else each
    box = Boxed if framework == "nnx" else lambda x: x
    return {path: box(jax.ShapeDtypeStruct(shape, "float32")) for path, shape in shapes.items()}


def hidden(model, params):
    return {
        path for path in params if path.startswith("layers") and re.search(MODELS[model][2], path)
    }


def one_line(model, framework, scanned):
    arguments = dict(MODELS[model][3])
    if scanned:
        deeper = {pattern: n + 1 for pattern, n in arguments.get("stacked", {}).items()}
        arguments["stacked"] = deeper | {"^layers": 1}
    return arguments | ({"kernel_order": "out_in"} if framework == "equinox" else {})


everywhere = pytest.mark.parametrize(
    ("model", "framework", "scanned"),
    [(m, f, s) for m in MODELS for f in ("linen", "nnx", "equinox") for s in (False, True)],
)


def to_muon(routes):
    return {path for path, route in routes.items() if str(route) != "adamw"}


@everywhere
def test_one_line_sends_the_hidden_matrices_to_muon_and_nothing_else(model, framework, scanned):
    params = parameters(model, framework, scanned)
    routes = omp.muon_routes(params, **one_line(model, framework, scanned))
    assert (to_muon(routes), routes.doubts) == (hidden(model, params), {})
    for path in to_muon(routes):
        count, inputs, outputs = routes[path].axes.sizes(routes[path].shape)
        assert count % LAYERS == 0 or not scanned
        assert outputs > inputs or not re.search("up_proj|wi_0|fc1|in_proj|Dense_0", path)


@everywhere
def test_with_less_said_no_other_leaf_reaches_muon_in_silence(model, framework, scanned):
    params, whole = parameters(model, framework, scanned), one_line(model, framework, scanned)
    matrices = {f"^{re.escape(path)}$": "muon" for path in hidden(model, params)}
    attempts = {}, {"route": matrices}, whole | {"route": matrices}
    for arguments in attempts:
        try:
            routes = omp.muon_routes(params, **arguments)
        except ValueError as refusal:
            assert arguments is not attempts[-1]
            assert re.search("stacked=|kernel_order=", str(refusal))  # noqa: PT017
            continue
        assert set(routes.doubts) == to_muon(routes) - hidden(model, params)


@pytest.mark.parametrize("shape", [(D, 1), (1, D)])
def test_a_single_row_or_column_is_doubtful(shape):
    params = {"value": {"kernel": jax.ShapeDtypeStruct(shape, "float32")}}
    assert "doubtful: a single row or column" in str(omp.muon_routes(params))


def test_init_refuses_with_the_paths_and_the_remedies_and_the_table_marks_them():
    params = parameters("mamba", "linen", True)
    route = {"_proj/kernel": "muon", "A_log": "adamw"}
    with pytest.raises(ValueError, match="no hidden matrices") as refusal:
        jax.eval_shape(omp.muon(route=route).init, params)
    message = str(refusal.value)
    assert "stacked={'^layers/norm/weight$': 1}" in message
    assert "depthwise kernel: route={'^layers/mixer/conv1d/kernel$': 'adamw'}" in message
    assert "doubtful: a depthwise kernel" in str(omp.muon_routes(params, route))


def test_a_leaf_named_weight_needs_its_order_and_then_steps_as_a_flax_kernel(also_as_on_a_gpu):
    layer = eqx.nn.Linear(64, 1024, use_bias=False, key=jax.random.key(0))
    with pytest.raises(ValueError, match=r"'weight' is stored. Pass kernel_order='out_in'"):
        omp.muon().init(layer)
    updates, _ = once(omp.muon(kernel_order="out_in"), layer)
    assert distance(
        updates.weight.T, once(omp.muon(), {"kernel": layer.weight.T})[0]
    ) < muon_tolerance(1e-4)


def test_layers_on_the_second_axis(also_as_on_a_gpu):
    params = {"layers": random_tree({"up": (64, 6, 256), "down": (256, 6, 64)})}
    with pytest.raises(ValueError, match=r"lengths differ.*\(1,\)"):
        omp.muon(stacked={"layers": 1}).init(params)
    moved = functools.partial(jax.tree.map, lambda x: x.swapaxes(0, 1))
    updates, _ = once(omp.muon(stacked={"layers": (1,)}), params)
    assert distance(
        moved(updates), once(omp.muon(stacked={"layers": 1}), moved(params))[0]
    ) < muon_tolerance(1e-4)
