"""Fine-tunes the pretrained distilgpt2 in any of the memory modes."""

import argparse
from typing import Any

import numpy as np

import optax_mp as omp
from examples import data, gpt2, model, modes, options, training


def compare(size: model.Size, weights: Any, corpus: data.Corpus, args: argparse.Namespace) -> None:
    figure, axes = training.panels(1)
    lines = [f"\n{'':26}{'B/param':>8}{'loss before':>13}{'after':>8}{'s/step':>8}"]
    for mode in args.modes:
        dtype, tx = modes.setup(mode, training.schedule(args.learning_rate, args.steps))
        params = omp.cast(weights, dtype)
        params, state = omp.with_master_params(tx.init(params), params, weights)
        trainer = training.Trainer(tx, modes.loss_for(mode, size), corpus.validation(8))
        before = trainer.evaluate(params)
        run = trainer.train(mode, params, corpus.batch, args.steps, state=state, evaluations=3)
        axes.plot([0, *run.validation], [before, *run.validation.values()], ".-", label=mode)
        memory = omp.memory_report(tx, params).bytes_per_parameter
        lines.append(
            f"{mode:26}{memory:8.2f}{before:13.4f}{run.final_loss:8.4f}{run.step_seconds:8.1f}"
        )
    print(*lines, sep="\n")
    axes.set(
        xlabel="step", ylabel="validation loss", title=f"Fine-tuning at {args.learning_rate:g}"
    )
    axes.legend()
    training.save(figure, args.plot)


def arguments() -> argparse.ArgumentParser:
    parser = options.parser(__doc__, steps=30, plot="finetune.png")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--learning-rate", type=float, default=2e-5, help="default: %(default)s")
    default = ["float32", "stochastic+int8", "plain-bfloat16"]
    parser.add_argument("--modes", nargs="+", choices=modes.MODES, default=default)
    return parser


def main() -> None:
    from tokenizers import Tokenizer

    args = arguments().parse_args()
    text, folder = data.read_text(args.text), gpt2.locate(args.model)
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).compile().encode(text).ids
    compare(*gpt2.load(folder), data.Corpus(np.array(tokens), batch_size=2), args)


if __name__ == "__main__":
    main()
