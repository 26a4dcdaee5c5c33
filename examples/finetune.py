"""Fine-tunes a Llama, a Mistral or a Qwen: all its weights, or with --rank LoRA adapters."""

import argparse
import functools
import math
import os
import sys
import time
import warnings
from datetime import datetime
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from tqdm.auto import tqdm

import optax_mp as omp
from examples import hub, optimizers, options, rows, training
from examples.checkpoints import Checkpoints, started
from examples.dataset import Dataset, empty_batch
from examples.llama import config as configs
from examples.llama import export, files, model
from examples.metrics import Log
from examples.packing import Batch

MODES = "stochastic+factored", "remainder+bfloat16", "full"
SETTINGS = (
    *("model", "mode", "rank", "alpha", "learning_rate"),
    *("length", "batch_size", "accumulate", "seed"),
)


def loss(config: model.Config, trained: model.Weights, frozen: model.Weights, batch: Batch) -> Any:
    """The frozen weights are an argument, and get no gradient."""
    logits = model.logits(config, frozen | trained, batch.tokens, batch.documents)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.targets)
    return losses.mean(where=batch.learned)


def _mean(losses: list[Any], batches: list[Batch]) -> float:
    return np.average(losses, weights=[x.learned.sum() for x in batches])


class Trainer:
    """The step, which needs no weights to be planned."""

    def __init__(
        self, args: argparse.Namespace, config: model.Config, like: Batch, steps: int
    ) -> None:
        if args.length > config.max_position_embeddings:
            raise SystemExit(
                f"The model takes {config.max_position_embeddings} tokens. Lower --length."
            )
        config = config._replace(lora_scale=args.alpha / args.rank) if args.rank else config
        self.args, self.config, self.like = args, config, like
        self.rate = optimizers.schedule(args.learning_rate, steps)
        window = dict(accumulate=args.accumulate, weighted=True) if args.accumulate > 1 else {}
        self.dtype, self.tx = optimizers.setup(args.mode, self.rate, **window)
        own = functools.partial(loss, config)
        budget = args.memory and 1e9 * args.memory
        attention = None if args.attention == "xla" else args.attention
        self.step = omp.train_step(
            own, self.tx, max_memory=budget, attention=attention, products=args.products
        )
        self.evaluate = jax.jit(omp.autocast(omp.blockwise(own, attention=attention), self.dtype))

    def start(self, weights: model.Weights) -> tuple[model.Weights, Any]:
        return omp.cast_and_init(self.tx, weights, self.dtype)

    def extra(self, batch: Batch) -> dict[str, Any]:
        return {"weight": batch.learned.sum(dtype=np.float32)} if self.args.accumulate > 1 else {}

    def shapes(self) -> tuple[Any, Any, Any]:
        """Of the trained weights, the optimizer's state and the frozen weights."""
        base = {
            k: jax.ShapeDtypeStruct(x, self.dtype) for k, x in model.shapes(self.config).items()
        }
        trained = model.initial_adapters(self.config, self.args.rank) if self.args.rank else base
        return *jax.eval_shape(self.start, trained), base if self.args.rank else {}

    def show_plan(self) -> None:
        device = jax.devices()[0]
        figures = f"These figures are for this machine's {device.device_kind}."
        if device.platform == "cpu":
            figures += (
                " A GPU's step is mostly far smaller, so plan on the machine that will train."
            )
        try:
            plan = self.step.plan(*self.shapes(), self.like, **self.extra(self.like))
        except ValueError as error:
            raise SystemExit(f"{error} See --mode, --rank and --length. {figures}") from None
        print(f"{figures}\n{plan}\n", flush=True)


def dry_run(args: argparse.Namespace) -> None:
    source = hub.locate(args.model, only_config=True)
    config = configs.read(source)
    if (source / "tokenizer.json").exists():
        like = Dataset(args, hub.tokenizer(source), datetime.now()).like
    else:
        like = empty_batch(args)
        print(f"{args.model} has no tokenizer.json, so the data is not checked or shown.")
    Trainer(args, config, like, steps=1).show_plan()


class FineTune:
    def __init__(self, args: argparse.Namespace) -> None:
        self.args, self.source = args, hub.locate(args.model)
        self.reader = files.Reader(self.source, configs.read(self.source))
        self.tokenizer = hub.tokenizer(self.source)
        self.log_path = args.output / "metrics.jsonl"
        if self.log_path.exists() and not (args.output / "checkpoints").exists():
            raise SystemExit(f"This run didn't write {self.log_path}. Give another --output.")
        began = started(args.output / "checkpoints")
        self.data = Dataset(args, self.tokenizer, began)
        self.steps = args.steps
        if args.epochs:
            self.steps = math.ceil(args.epochs * self.data.batches.in_an_epoch / args.accumulate)
        self.trainer = Trainer(args, self.reader.config, self.data.like, self.steps)

        settings = {name: getattr(args, name) for name in SETTINGS}
        settings["data's checksum"] = self.data.batches.checksum
        self.checkpoints = Checkpoints(args.output / "checkpoints", settings, began)
        if (done := self.checkpoints.steps_done) > self.steps:
            raise SystemExit(f"This run has taken {done} steps. Give --steps {done} or more.")
        name, run = "merged" if args.rank else "model", self.checkpoints.run
        self.of_model = (
            export.Folder(args.output / name, run) if args.merge or not args.rank else None
        )
        self.of_adapters = export.Folder(args.output, run, "adapter_*") if args.rank else None
        for folder in filter(None, (self.of_model, self.of_adapters)):
            folder.check()

    def _fresh(self) -> tuple[model.Weights, Any]:
        args, trainer = self.args, self.trainer
        if args.rank:
            return trainer.start(model.initial_adapters(trainer.config, args.rank, args.seed))
        # With no masters the low bits have nowhere to go. Donated, the weights exist only once.
        weights = self.reader.read(trainer.dtype if "stochastic" in args.mode else None)
        with warnings.catch_warnings(action="ignore"):  # of a dtype that no result has
            return jax.jit(trainer.start, donate_argnums=0)(weights)

    def train(self) -> tuple[model.Weights, Any, np.ndarray]:
        """The weights, the state, and the training and held-out losses by step, or NaN."""
        args, trainer, checkpoints = self.args, self.trainer, self.checkpoints
        trainer.show_plan()
        frozen = self.reader.read(trainer.dtype) if args.rank else {}
        losses = np.full((2, self.steps + 1), np.nan, np.float32)

        def held_out_loss(params: model.Weights) -> float:
            batches = self.data.held_out
            return _mean([trainer.evaluate(params, frozen, x) for x in batches], batches)

        if done := checkpoints.steps_done:
            here = jax.sharding.make_single_device_sharding(jax.devices()[0])
            like = jax.tree.map(lambda x: x.update(sharding=here), trainer.shapes()[:2])
            params, state, losses[:, : done + 1] = checkpoints.restore(
                [*like, losses[:, : done + 1]]
            )
            print(f"Resumed after step {done}", flush=True)
        else:
            params, state = self._fresh()
            losses[1, 0] = held_out_loss(params)
        log, stats = Log(self.log_path, done), jax.jit(omp.stats)
        steps = range(done + 1, self.steps + 1)
        for index in (bar := tqdm(steps, args.mode, self.steps, initial=done, ncols=100)):
            start = time.perf_counter()
            numbers = range((index - 1) * args.accumulate, index * args.accumulate)
            batches, values = list(map(self.data.batches.batch, numbers)), []
            for batch in batches:
                params, state, value = trainer.step(
                    params, state, frozen, batch, **trainer.extra(batch)
                )
                values.append(value)
            losses[0, index], found = _mean(values, batches), jax.device_get(stats(state))
            speed = sum(x.token_count for x in batches) / (time.perf_counter() - start)
            line = {"loss": losses[0, index], "learning_rate": trainer.rate(found["steps"] - 1)}
            line |= {"grad_norm": found["grad_norm"], "tokens_per_second": speed}
            bar.set_postfix_str(f"loss {losses[0, index]:.3f}", refresh=False)
            if is_saved := index % args.save_every == 0 or index == self.steps:
                omp.check(state, params)
                losses[1, index] = line["eval_loss"] = held_out_loss(params)
            log.write(index, line)
            if is_saved:
                checkpoints.save(index, [params, state, losses[:, : index + 1]])
        return params, state, losses

    def export(self, params: model.Weights, state: Any) -> None:
        @functools.partial(jax.jit, static_argnums=2)
        def master(params: model.Weights, state: Any, name: str, layer: int | None) -> jax.Array:
            """Under jit, only this one is ever in float32."""
            whole = omp.master_params(state, params)[name]
            return whole if layer is None else whole[layer]

        args, fetch = self.args, functools.partial(master, params, state)
        if self.of_adapters:
            adapters = omp.master_params(state, params)
            export.adapters(adapters, args.model, args.rank, args.alpha, self.of_adapters)
            print(f"Adapters: {args.output}")
            stops = export.generation_config(self.source, self.data.ends)["eos_token_id"]
            if stops != export.generation_config(self.source, ())["eos_token_id"]:
                print(f"The base model doesn't stop where they do: pass eos_token_id={stops}.")
            fetch = export.merged(self.reader, adapters, self.trainer.config.lora_scale)
        if self.of_model:
            config = self.reader.config
            export.whole_model(
                fetch,
                config,
                self.source,
                self.tokenizer,
                self.of_model,
                self.steps,
                self.data.ends,
            )
            print(f"Model: {self.of_model.path}")

    def plot(self, losses: np.ndarray) -> None:
        figure, axes = training.panels(1)
        for values, style, label in zip(
            losses, ("-", "o-"), ("each step", f"{self.data.evaluated} data")
        ):
            (steps,) = np.nonzero(~np.isnan(values))
            axes.plot(steps, values[steps], style, label=label)
        axes.set(
            xlabel="step", ylabel="loss", title=f"{Path(self.args.model).name}, {self.args.mode}"
        )
        axes.legend()
        training.save(figure, self.args.plot or self.args.output / "loss.png")


def _column(text: str) -> tuple[str, str]:
    name, _, field = text.partition("=")
    if name not in (*rows.FIELDS, "ignore") or not field:
        raise argparse.ArgumentTypeError(
            f"must be like prompt=question, but got {text}. See --help"
        )
    return name, field


def arguments(given: list[str] | None = None) -> argparse.Namespace:
    parser, default = argparse.ArgumentParser(description=__doc__), "default: %(default)s"
    add, positive = parser.add_argument, options.positive
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--data", "--text", type=Path, help="text, JSON or JSONL (default: Python's reference)")
    add("--eval-data", type=Path, help="a file like --data (default: every tenth row of that)")
    add(
        "--columns",
        nargs="+",
        type=_column,
        action="extend",
        default=[],
        metavar="NAME=FIELD",
        help=f"reads the file's FIELD as one of {', '.join(rows.FIELDS)}; ignore=FIELD drops it",
    )
    duration = parser.add_mutually_exclusive_group().add_argument
    duration("--steps", type=positive, help="default: 30")
    duration("--epochs", type=options.above_zero, help="passes over the data")
    add("--rank", type=positive, help="train LoRA adapters of this rank, and freeze the model")
    add("--alpha", type=options.above_zero, help="LoRA's alpha (default: the rank)")
    add("--merge", action="store_true", help="with --rank, also export a whole model")
    add("--mode", choices=MODES, help="default: stochastic+factored, or with --rank full")
    add("--learning-rate", type=options.above_zero, help="default: 1e-4, or with --rank 1e-3")
    add("--length", type=positive, default=256, help=default)
    add("--batch-size", type=positive, default=1, help=default)
    add("--accumulate", type=positive, default=1, help="batches in a step; " + default)
    add("--seed", type=options.natural, default=0, help=default)
    add("--memory", type=options.above_zero, help="the step's budget in GB (default: the device's)")
    add("--attention", choices=["auto", "cudnn", "xla"], default="auto", help=default)
    add("--products", choices=["float8"], help="for the large matmuls, on an L4, an H100 or later")
    add("--dry-run", action="store_true", help="check the data and plan, with no weights")
    add("--save-every", type=positive, default=10, help="in steps; " + default)
    add("--output", type=Path, help="default: out/finetune, or with --rank out/lora")
    add("--plot", type=Path, help="default: loss.png in the output")
    args = parser.parse_args(given)
    if args.alpha and not args.rank:
        parser.error("--alpha is for LoRA, so give --rank too")
    args.alpha, args.steps = args.alpha or args.rank, args.steps or 30
    args.columns = {field: name for name, field in args.columns}
    args.model = str(Path(args.model).resolve()) if Path(args.model).is_dir() else args.model
    args.mode = args.mode or ("full" if args.rank else "stochastic+factored")
    args.learning_rate = args.learning_rate or (1e-3 if args.rank else 1e-4)
    args.output = args.output or Path("out/lora" if args.rank else "out/finetune")
    return args


def main(given: list[str] | None = None) -> None:
    args = arguments(given)
    sys.stdout.reconfigure(errors="backslashreplace")  # an example may have any character
    if "XLA_CLIENT_MEM_FRACTION" not in os.environ:
        os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.95")  # of a GPU; JAX takes 0.75
    if args.dry_run:
        return dry_run(args)
    run = FineTune(args)
    params, state, losses = run.train()
    print(f"The {run.data.evaluated} loss: {losses[1, 0]:.4f} before, {losses[1, -1]:.4f} after")
    run.export(params, state)
    run.plot(losses)


if __name__ == "__main__":
    main()
