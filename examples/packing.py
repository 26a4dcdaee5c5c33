"""Examples, packed side by side into batches of one shape."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from examples.conversations import Example


class Batch(NamedTuple):
    """Each is (rows, length). `documents` is None where no row holds two examples."""

    tokens: np.ndarray
    targets: np.ndarray
    learned: np.ndarray
    documents: np.ndarray | None

    @classmethod
    def empty(cls, rows: int, length: int, is_packed: bool) -> "Batch":
        tokens, targets, documents = np.zeros((3, rows, length), np.int32)
        return cls(
            tokens, targets, np.zeros((rows, length), bool), documents if is_packed else None
        )


class Batches:
    """A batch depends on the seed and its number alone, and each pass has every example once."""

    def __init__(self, examples: Sequence[Example], like: Batch, seed: int = 0) -> None:
        self._like, self._seed, self._rows = like, seed, []
        self.checksum, room = 0, 0
        for index in np.random.default_rng(seed).permutation(len(examples)):
            example = examples[index]
            if len(example.tokens) - 1 > room or like.documents is None:
                self._rows.append([])
                room = like.tokens.shape[1]
            self._rows[-1].append(example)
            room -= len(example.tokens) - 1
            self.checksum = zlib.crc32(example.learned, zlib.crc32(example.tokens, self.checksum))

    def __len__(self) -> int:
        """Of one pass."""
        return -(-len(self._rows) // len(self._like.tokens))

    def _row(self, number: int) -> list[Example]:
        passes, place = divmod(number, len(self._rows))
        order = np.random.default_rng([self._seed, passes]).permutation(len(self._rows))
        return self._rows[order[place]]

    def batch(self, number: int) -> Batch:
        batch = Batch(*(x if x is None else x.copy() for x in self._like))
        for row in range(len(batch.tokens)):
            end = 0
            for tokens, learned in self._row(number * len(batch.tokens) + row):
                own = row, slice(end, end := end + len(tokens) - 1)
                batch.tokens[own], batch.targets[own] = tokens[:-1], tokens[1:]
                batch.learned[own] = learned[1:]
                if batch.documents is not None:
                    batch.documents[own] = end
        return batch
