"""Examples, packed side by side into batches of one shape."""

import bisect
import collections
import functools
import math
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from examples.conversations import Example

MOST_EXAMPLES = 31  # in a row. The fused attention takes 32 documents, and the padding is one.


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

    @property
    def token_count(self) -> int:
        """Without the padding."""
        return np.count_nonzero(self.learned if self.documents is None else self.documents)


def _packed(examples: Sequence[Example], length: int, most: int) -> list[list[Example]]:
    """Best fit decreasing: from the longest on, each goes to the fullest row that has room."""
    rows: list[list[Example]] = []
    with_room: dict[int, list[list[Example]]] = collections.defaultdict(list)
    rooms: list[int] = []  # the keys of `with_room` that have a row, in order
    for example in sorted(examples, key=lambda x: -len(x.tokens)):
        size = len(example.tokens) - 1
        if (place := bisect.bisect_left(rooms, size)) < len(rooms):
            room = rooms[place]
            row = with_room[room].pop()
            if not with_room[room]:
                del rooms[place]
        else:
            room, row = length, []
            rows.append(row)
        row.append(example)
        if len(row) < most:
            if not with_room[room - size]:
                bisect.insort(rooms, room - size)
            with_room[room - size].append(row)
    return rows


@functools.lru_cache(maxsize=2)
def _order(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


class Batches:
    """A batch depends on the seed and its number alone, and each epoch has every example once."""

    def __init__(self, examples: Sequence[Example], like: Batch, seed: int = 0) -> None:
        self._like, self._seed, self.checksum = like, seed, 0
        shuffled = [examples[x] for x in np.random.default_rng(seed).permutation(len(examples))]
        most = 1 if like.documents is None else MOST_EXAMPLES
        self._rows = _packed(shuffled, like.tokens.shape[1], most)
        for example in shuffled:
            self.checksum = zlib.crc32(example.learned, zlib.crc32(example.tokens, self.checksum))

    @property
    def in_an_epoch(self) -> float:
        return len(self._rows) / len(self._like.tokens)

    def __len__(self) -> int:
        return math.ceil(self.in_an_epoch)

    def _row(self, number: int) -> list[Example]:
        epoch, place = divmod(number, len(self._rows))
        return self._rows[_order(self._seed, epoch, len(self._rows))[place]]

    def batch(self, number: int, wraps: bool = True) -> Batch:
        """Unless it `wraps` into the next epoch, the last batch ends in empty rows."""
        batch = Batch(*(x if x is None else x.copy() for x in self._like))
        for row in range(len(batch.tokens)):
            end, place = 0, number * len(batch.tokens) + row
            for tokens, learned in self._row(place) if wraps or place < len(self._rows) else ():
                own = row, slice(end, end := end + len(tokens) - 1)
                batch.tokens[own], batch.targets[own] = tokens[:-1], tokens[1:]
                batch.learned[own] = learned[1:]
                if batch.documents is not None:
                    batch.documents[own] = end
        return batch
