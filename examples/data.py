"""Text as batches of tokens."""

import pydoc_data.topics
from pathlib import Path

import numpy as np

_LEAST_TOKENS = 5000
_OTHER_FORMATS = dict.fromkeys(
    (".gz", ".bz2", ".xz", ".zst", ".zip"), "compressed. Unpack it first"
)
_OTHER_FORMATS[".parquet"] = (
    "a Parquet table. Save it as JSON lines, by "
    "pandas.read_parquet(path).to_json('data.jsonl', orient='records', lines=True)"
)


def read_text(path: Path | None = None) -> str:
    if path is None:
        return "\n".join(pydoc_data.topics.topics.values())
    if remedy := _OTHER_FORMATS.get(path.suffix.lower()):
        raise SystemExit(f"{path} is {remedy}.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SystemExit(
            f"Can't read {path} as UTF-8 text: {error}. Check the path, or save it as UTF-8."
        ) from None


class Corpus:
    """Tokens, with every tenth stretch held out. A batch depends on its seed and step alone."""

    def __init__(self, tokens: np.ndarray, length: int = 64, batch_size: int = 16) -> None:
        if len(tokens) < _LEAST_TOKENS:
            raise SystemExit(
                f"The text has {len(tokens)} tokens. Give a longer one, of {_LEAST_TOKENS} or more."
            )
        stretches = np.array_split(tokens.astype(np.int32), min(100, len(tokens) // 500))
        self.train = np.concatenate([s for i, s in enumerate(stretches) if i % 10 != 9])
        self.held_out = np.concatenate(stretches[9::10])
        if len(self.held_out) <= length:
            raise SystemExit(
                f"A tenth of the text is held out, which gives {len(self.held_out)} tokens. "
                f"Sequences of {length} need more: take a longer text, or shorter sequences."
            )
        self.length, self.batch_size = length, batch_size

    @classmethod
    def of_bytes(cls, path: Path | None = None) -> "Corpus":
        return cls(np.frombuffer(read_text(path).encode(), np.uint8))

    def _windows(self, tokens: np.ndarray, starts: np.ndarray) -> np.ndarray:
        return tokens[starts[..., None] + np.arange(self.length + 1)]

    def batch(self, step: int, seed: int = 0) -> np.ndarray:
        rng = np.random.default_rng([seed, step])
        starts = rng.integers(len(self.train) - self.length, size=self.batch_size)
        return self._windows(self.train, starts)

    def validation(self, batches: int = 16) -> np.ndarray:
        last = len(self.held_out) - self.length - 1
        starts = np.linspace(0, last, batches * self.batch_size, dtype=int)
        return self._windows(self.held_out, starts.reshape(batches, -1))
