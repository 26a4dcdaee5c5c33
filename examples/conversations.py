"""A file of conversations or of plain text, as tokens, with those marked that are to be learned."""

import datetime
import itertools
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np

from examples import data, rows
from examples.templates import Template

_CHUNK = re.compile(r".{1,100000}[^\n]{0,100000}\n*", re.DOTALL)  # bounds a tokenizer's memory
_SHOWN = 200  # characters at each end of a long passage


class Example(NamedTuple):
    tokens: np.ndarray
    learned: np.ndarray  # for each token, whether predicting it counts in the loss


class Reader:
    """It makes examples of at most `length` predictions.

    Attributes:
        ends: The tokens with which the answers that it has read end. The model must stop at those.
    """

    def __init__(
        self, tokenizer: Any, length: int, columns: Mapping[str, str], today: datetime.datetime
    ) -> None:
        self._tokenizer, self._length, self._columns = tokenizer, length, columns
        self._template = Template(tokenizer, today)
        self._start = [x for x in tokenizer("").input_ids[:1] if x == tokenizer.bos_token_id]
        self._end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        self._special = {i for i, x in tokenizer.added_tokens_decoder.items() if x.special}
        self.ends: set[int] = set()

    def _tokens(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids

    def _of_text(self, text: str) -> list[Example]:
        """In pieces that each start as the tokenizer starts a text. The last one has its end."""
        if not text.strip():
            return []
        text = text.removeprefix(self._tokenizer.bos_token) if self._start else text
        text = text.removesuffix(self._tokenizer.eos_token) if self._end else text
        chunks = (np.int32(self._tokens(x[0])) for x in _CHUNK.finditer(text))
        tokens, start = np.concatenate([*chunks, np.int32(self._end)]), np.int32(self._start)
        room = self._length + 1 - len(start)
        # With no token for the start, a piece begins with the last one's last token.
        firsts = range(0, len(tokens) - (not len(start)), self._length)
        pieces = (np.concatenate([start, tokens[first : first + room]]) for first in firsts)
        return [Example(x, np.ones(len(x), bool)) for x in pieces]

    def _of_turn(self, prompt: str, answer: str, start: list[int]) -> Example:
        """The prompt has the tokens that it has in use, even where the answer's would join them."""
        before, joined = self._tokens(prompt), self._tokens(prompt + answer)
        is_apart = joined[: len(before)] == before
        own = joined[len(before) :] if is_apart else self._tokens(answer)
        # A model stops at the end of its turn, and never writes the line break after it.
        end = len(own)
        while end and not self._tokenizer.decode(own[end - 1]).strip():
            end -= 1
        own = own[:end] if end and own[end - 1] in self._special else own + self._end
        self.ends.update(self._special.intersection(own[-1:]))
        before = before if before[: len(start)] == start else start + before
        learned = np.repeat([False, True], [len(before), len(own)])
        return Example(np.int32(before + own), learned)

    def _of_chat(self, chat: rows.Chat) -> list[Example]:
        """Mostly one. Qwen3's template rewrites a turn once another follows, so each is its own."""
        if not self._tokenizer.chat_template:
            if not chat.is_completion:
                raise ValueError(
                    "the model has no chat template. Take an instruct model, or give each row a "
                    "prompt and a completion, as plain strings"
                )
            prompt, answer = (x["content"] for x in chat.messages)
            return [self._of_turn(prompt, answer, self._start)] if answer.strip() else []
        examples: list[Example] = []
        for turn in self._template.turns(chat):
            example = self._of_turn(*turn, start=[])
            is_beyond = not example.learned[: self._length + 1].any()
            if examples and np.array_equal(
                example.tokens[: len(examples[-1].tokens)], examples[-1].tokens
            ):
                earlier = examples.pop().learned
                example.learned[: len(earlier)] |= earlier
            examples.append(example)
            if is_beyond:
                break  # and so are the prompts of all later answers
        return examples

    def read(self, path: Path | None) -> list[list[Example]]:
        """The examples of each row, or of each piece of a plain text."""
        text, kept = data.read_text(path), self._length + 1
        if not rows.is_json(path, text):
            return [[x] for x in self._of_text(text)]
        found: list[list[Example]] = []
        cut = 0
        try:
            for row in rows.of_json(text):
                row = rows.read(row, self._columns)
                whole = self._of_text(row) if isinstance(row, str) else self._of_chat(row)
                examples = (Example(x[:kept].copy(), learned[:kept].copy()) for x, learned in whole)
                found.append([x for x in examples if x.learned[1:].any()])
                cut += any(len(x.tokens) > kept for x in whole)
        except json.JSONDecodeError as error:
            raise SystemExit(f"Line {error.lineno} of {path} is no JSON: {error.msg}.") from None
        except (ValueError, TypeError, AttributeError, jinja2.TemplateError) as error:
            raise SystemExit(f"Can't read row {len(found) + 1} of {path}: {error}.") from None
        print(
            f"{len(found):,} rows: {cut:,} are cut at --length {self._length}, and "
            f"{found.count([]):,} have no token to learn from."
        )
        return list(filter(None, found))

    def shown(self, example: Example) -> str:
        """Its text, with what is learned between « and ». Nothing predicts the first token."""
        passages, learned = [], [False, *example.learned[1:]]
        for is_learned, pairs in itertools.groupby(zip(example.tokens, learned), lambda x: x[1]):
            text = self._tokenizer.decode([token for token, _ in pairs])
            if len(text) > 3 * _SHOWN:
                text = f"{text[:_SHOWN]} [...] {text[-_SHOWN:]}"
            passages.append(f"«{text}»" if is_learned else text)
        return "".join(passages)
