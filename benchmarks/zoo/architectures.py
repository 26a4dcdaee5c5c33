"""A Gemma, a mixture of experts and CLIP, in einsums."""

import jax
import jax.numpy as jnp

from benchmarks.zoo.parts import Model, Size, drawn, next_token_loss


def _norm(x: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6)


def _layers(params: dict[str, jax.Array]) -> dict[str, jax.Array]:
    return {name: x for name, x in params.items() if x.ndim > 2}


def gemma(size: Size) -> Model:
    """Soft caps, grouped queries, a tied head, and a window in every other layer."""
    pairs, width, groups = size.layers // 2, size.width, size.heads // 2
    layer = {"q": (groups, 2, width, size.head), "kv": (2, groups, width, size.head)}
    layer |= {"out": (groups, 2, size.head, width), "gating": (2, width, 4 * width)}
    layer |= {"linear": (4 * width, width)}
    kinds = {"local": size.tokens // 4, "global": size.tokens}
    shapes = {f"{kind}/{name}": (pairs, *x) for kind in kinds for name, x in layer.items()}

    def block(x: jax.Array, w: dict[str, jax.Array], kind: str) -> jax.Array:
        h, ones = _norm(x), jnp.ones((size.tokens, size.tokens), bool)
        query = jnp.einsum("BTD,KGDH->BTKGH", h, w[f"{kind}/q"]) * size.head**-0.5
        key, value = jnp.einsum("BSD,CKDH->CBSKH", h, w[f"{kind}/kv"])
        scores = 50 * jnp.tanh(jnp.einsum("BTKGH,BSKH->BTKGS", query, key) / 50)
        mask = jnp.tril(ones) & jnp.triu(ones, 1 - kinds[kind])
        weights = jax.nn.softmax(jnp.where(mask[:, None, None], scores, -2.3819763e38))
        mixed = jnp.einsum("BTKGS,BSKH->BTKGH", weights, value)
        x += jnp.einsum("BTKGH,KGHD->BTD", mixed, w[f"{kind}/out"])
        gates = jnp.einsum("BTD,NDF->BTNF", _norm(x), w[f"{kind}/gating"])
        return x + (jax.nn.gelu(gates[:, :, 0]) * gates[:, :, 1]) @ w[f"{kind}/linear"]

    def loss(params: dict[str, jax.Array], tokens: jax.Array) -> jax.Array:
        pair = jax.checkpoint(lambda x, w: (block(block(x, w, "local"), w, "global"), None))
        x, _ = jax.lax.scan(pair, params["embed"][tokens[:, :-1]] * width**0.5, _layers(params))
        return next_token_loss(30 * jnp.tanh(_norm(x) @ params["embed"].T / 30), tokens)

    return Model(drawn(shapes | {"embed": (size.vocabulary, width)}), loss)


def experts(size: Size) -> Model:
    """Eight experts with a one-hot dispatch, as in GShard, and no attention."""
    count, width, layers = 8, size.width, size.layers // 2
    capacity = 2 * size.tokens // count
    shapes = {"router": (layers, width, count), "up": (layers, count, width, 2 * width)}
    shapes |= {"down": (layers, count, 2 * width, width), "embed": (size.vocabulary, width)}

    @jax.checkpoint
    def layer(x: jax.Array, w: dict[str, jax.Array]) -> tuple[jax.Array, None]:
        gates = jax.nn.softmax(_norm(x) @ w["router"])
        chosen = jax.nn.one_hot(gates.argmax(-1), count)
        dispatch = jax.nn.one_hot((chosen.cumsum(1) * chosen).astype(int) - 1, capacity)
        inputs = jnp.einsum("bsec,bsd->becd", dispatch, _norm(x))
        hidden = jax.nn.gelu(jnp.einsum("becd,edf->becf", inputs, w["up"]))
        outputs = jnp.einsum("becf,efd->becd", hidden, w["down"])
        return x + jnp.einsum("bsec,becd->bsd", dispatch * gates[..., None], outputs), None

    def loss(params: dict[str, jax.Array], tokens: jax.Array) -> jax.Array:
        x, _ = jax.lax.scan(layer, params["embed"][tokens[:, :-1]], _layers(params))
        return next_token_loss(_norm(x) @ params["embed"].T, tokens)

    return Model(drawn(shapes), loss)


def clip(size: Size) -> Model:
    """Two towers. Each token and the next are a pair, among all of the batch."""
    width, towers = size.width // 2, ("image", "text")
    shapes = dict.fromkeys(towers, (size.layers // 2, width, width))

    def loss(params: dict[str, jax.Array], tokens: jax.Array) -> jax.Array:
        layer = jax.checkpoint(lambda x, w: (x + jax.nn.gelu(_norm(x) @ w), None))
        images, texts = (
            _norm(jax.lax.scan(layer, params["embed"][x.reshape(-1)], params[name])[0])
            for name, x in zip(towers, (tokens[:, 1:], tokens[:, :-1]))
        )
        logits = images @ texts.T * (10 / width)
        return -sum(jnp.diag(jax.nn.log_softmax(logits, axis)).mean() for axis in (0, 1)) / 2

    return Model(drawn(shapes | {"embed": (size.vocabulary, width)}), loss)
