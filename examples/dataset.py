"""The fine-tune's data: batches to train on, and batches to evaluate."""

import argparse
from datetime import datetime
from pathlib import Path
from typing import Any

from examples import conversations, data, rows
from examples.conversations import Example
from examples.packing import Batch, Batches

_EVALUATED = 8  # batches of the rows that are held out of --data


def empty_batch(args: argparse.Namespace) -> Batch:
    """The pieces of a plain text each fill a row, and need no mask between them."""
    paths = [args.data, args.eval_data] if args.eval_data else [args.data]
    is_packed = any(rows.is_json(x, data.read_text(x)) for x in paths)
    return Batch.empty(args.batch_size, args.length, is_packed)


class Dataset:
    """It prints one example, as the model will learn it."""

    def __init__(self, args: argparse.Namespace, tokenizer: Any, today: datetime) -> None:
        reader = conversations.Reader(tokenizer, args.length, args.columns, today)

        def read(path: Path | None) -> list[list[Example]]:
            if found := reader.read(path):
                return found
            raise SystemExit(f"{path} has no token to learn from. Check it, or raise --length.")

        trained, self.like = read(args.data), empty_batch(args)
        self.ends = set(reader.ends)
        print(f"The first example, with what is learned in « »:\n{reader.shown(trained[0][0])}\n")
        if args.eval_data:
            held_out = read(args.eval_data)
        else:
            held_out = trained[9::10]
            del trained[9::10]
        self.evaluated = "held-out" if held_out else "training"
        self.batches = Batches([x for row in trained for x in row], self.like, args.seed)
        batches = Batches([x for row in held_out or trained for x in row], self.like)
        count = len(batches) if args.eval_data else min(len(batches), _EVALUATED)
        self.held_out = [batches.batch(number, wraps=False) for number in range(count)]
