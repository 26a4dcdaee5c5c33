"""Fine-tunes a Llama-family model on a text: all its weights, or with --rank LoRA adapters."""

import argparse
import functools
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tqdm.auto import tqdm

import optax_mp as omp
from examples import data, hub, optimizers, options, training
from examples.checkpoints import Checkpoints
from examples.llama import config as configs
from examples.llama import files, model, step
from examples.memory import peak_bytes

MODES = [mode for mode in optimizers.MODES if mode not in ("plain-bfloat16", "float8")]


class FineTune:
    def __init__(self, args: argparse.Namespace) -> None:
        text = data.read_text(args.text)
        self.args, self.folder = args, hub.locate(args.model)
        self.config = configs.read(self.folder)
        self.reader = files.Reader(self.folder, self.config)
        self._check_arguments()
        self.tokens = hub.tokenize(self.folder, text)
        self.corpus = data.Corpus(self.tokens, args.length, args.batch_size)
        self.held_out = data.Corpus(self.tokens, args.evaluation_length, 1).validation(2)
        rate = optimizers.schedule(args.learning_rate, args.steps)
        self.dtype, self.tx = optimizers.setup(args.mode, rate)
        self.loss = step.loss_function(self.config, self.dtype)

    def _check_arguments(self) -> None:
        args, longest = self.args, self.config.max_position_embeddings
        if max(args.length, args.evaluation_length) > longest:
            raise SystemExit(
                f"The model takes {longest} tokens. Lower --length and --evaluation-length."
            )
        if self.folder.resolve() in (args.output.resolve(), self.export_folder.resolve()):
            raise SystemExit(f"The export would overwrite {self.folder}. Give another --output.")

    @property
    def export_folder(self) -> Path:
        return self.args.output / ("merged" if self.args.rank else "model")

    def _start(self, weights: model.Weights) -> tuple[model.Weights, Any]:
        return omp.cast_and_init(self.tx, weights, self.dtype)

    def _shapes(self) -> tuple[Any, Any, Any]:
        """Of the trained weights, the optimizer's state and the frozen weights."""
        base = {
            k: jax.ShapeDtypeStruct(x, self.dtype) for k, x in model.shapes(self.config).items()
        }
        trained = model.initial_adapters(self.config, self.args.rank) if self.args.rank else base
        return *jax.eval_shape(self._start, trained), base if self.args.rank else {}

    def compile(self) -> Callable:
        # Adapters' gradients are too small to be worth a second backward pass.
        fn = step.train_step(self.tx, self.loss, self.args.step_in_backward and not self.args.rank)
        compiled = (
            training.jit(fn, donate_argnums=(0, 1))
            .lower(*self._shapes(), self.corpus.batch(0))
            .compile()
        )
        print(f"The step's compiled peak: {peak_bytes(compiled) / 1e9:.2f} GB", flush=True)
        return compiled

    def _fresh(self) -> tuple[model.Weights, Any]:
        if self.args.rank:
            return self._start(model.initial_adapters(self.config, self.args.rank))
        # With no masters the low bits have nowhere to go. Under jit, no float32 copy is made.
        weights = self.reader.read(self.dtype if "stochastic" in self.args.mode else None)
        return jax.jit(self._start)(weights)

    def _checkpoints(self) -> Checkpoints:
        names = (
            "model",
            "mode",
            "rank",
            "steps",
            "learning_rate",
            "length",
            "batch_size",
            "evaluation_length",
        )
        settings = {name: getattr(self.args, name) for name in names}
        return Checkpoints(
            self.args.output / "checkpoints", settings | {"text": zlib.crc32(self.tokens)}
        )

    def train(self) -> tuple[model.Weights, Any, np.ndarray]:
        """The weights, the state, and the training and held-out losses by step, or NaN."""
        args, checkpoints = self.args, self._checkpoints()
        take_step, evaluate = self.compile(), training.jit(self.loss)
        frozen = self.reader.read(self.dtype) if args.rank else {}
        losses = np.full((2, args.steps + 1), np.nan, np.float32)

        def held_out_loss(params: model.Weights) -> float:
            return np.mean([evaluate(params, frozen, batch) for batch in self.held_out])

        if done := checkpoints.steps_done:
            here = jax.sharding.SingleDeviceSharding(jax.devices()[0])
            like = jax.tree.map(lambda x: x.update(sharding=here), self._shapes()[:2])
            params, state, losses = checkpoints.restore([*like, losses])
            print(f"Resumed after step {done}", flush=True)
        else:
            params, state = self._fresh()
            losses[1, 0] = held_out_loss(params)
        steps = range(done + 1, args.steps + 1)
        for index in (bar := tqdm(steps, args.mode, args.steps, initial=done, ncols=100)):
            params, state, losses[0, index] = take_step(
                params, state, frozen, self.corpus.batch(index)
            )
            bar.set_postfix_str(f"loss {losses[0, index]:.3f}", refresh=False)
            if index % args.save_every == 0 or index == args.steps:
                omp.check(state, params)
                losses[1, index] = held_out_loss(params)
                checkpoints.save(index, [params, state, losses])
        return params, state, losses

    def export(self, params: model.Weights, state: Any) -> None:
        args = self.args

        @functools.partial(jax.jit, static_argnums=2)
        def master(params: model.Weights, state: Any, name: str, layer: int | None) -> jax.Array:
            """Under jit, only this one is ever in float32."""
            whole = omp.master_params(state, params)[name]
            return whole if layer is None else whole[layer]

        fetch = functools.partial(master, params, state)
        if args.rank:
            adapters = omp.master_params(state, params)
            files.export_adapters(adapters, args.model, args.rank, args.output)
            print(f"Adapters: {args.output}")
            fetch = files.with_adapters(self.reader, adapters)
        if args.merge or not args.rank:
            files.export_model(fetch, self.config, self.folder, self.export_folder)
            print(f"Model: {self.export_folder}")


def plot(losses: np.ndarray, title: str, path: Path) -> None:
    figure, axes = training.panels(1)
    for values, style, label in zip(losses, ("-", "o-"), ("each batch", "held-out text")):
        (steps,) = np.nonzero(~np.isnan(values))
        axes.plot(steps, values[steps], style, label=label)
    axes.set(xlabel="step", ylabel="loss", title=title)
    axes.legend()
    training.save(figure, path)


def arguments(given: list[str] | None = None) -> argparse.Namespace:
    parser, default = options.parser(__doc__, steps=30), "default: %(default)s"
    add, positive = parser.add_argument, options.positive
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--rank", type=positive, help="train LoRA adapters of this rank, and freeze the model")
    add("--merge", action="store_true", help="with --rank, also export a whole model")
    add("--mode", choices=MODES, help="default: stochastic+factored, or with --rank full")
    add("--learning-rate", type=float, help="default: 1e-4, or with --rank 1e-3")
    add("--length", type=positive, default=256, help=default)
    add("--batch-size", type=positive, default=1, help=default)
    add("--evaluation-length", type=positive, default=1024, help=default)
    add(
        "--step-in-backward",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="less memory, more time",
    )
    add("--save-every", type=positive, default=10, help="in steps; " + default)
    add("--output", type=Path, help="default: out/finetune, or with --rank out/lora")
    add("--plot", type=Path, help="default: loss.png in the output")
    args = parser.parse_args(given)
    args.mode = args.mode or ("full" if args.rank else "stochastic+factored")
    if args.learning_rate is None:
        args.learning_rate = 1e-3 if args.rank else 1e-4
    if not 0 < args.learning_rate < np.inf:
        parser.error(f"--learning-rate must be positive, but got {args.learning_rate}")
    args.output = args.output or Path("out/lora" if args.rank else "out/finetune")
    return args


def main(given: list[str] | None = None) -> None:
    args = arguments(given)
    run = FineTune(args)
    params, state, losses = run.train()
    before, after = losses[1, 0], losses[1, -1]
    print(
        f"Held-out loss at {args.evaluation_length} tokens: {before:.4f} before, {after:.4f} after"
    )
    run.export(params, state)
    plot(losses, f"{Path(args.model).name}, {args.mode}", args.plot or args.output / "loss.png")


if __name__ == "__main__":
    main()
