"""A file of conversations or of plain text, as tokens, with those marked that are to be learned."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np

from examples import data

_ROLES = "system", "developer", "user", "assistant", "tool"
_FIELDS = '"messages"; "prompt" and "completion"; "instruction" and "output"; or "text"'
_CHUNK = re.compile(r".{1,100000}[^\n]{0,100000}\n*", re.DOTALL)  # bounds a tokenizer's memory
_SPACE = re.compile(r"\s*")


class Example(NamedTuple):
    tokens: np.ndarray
    learned: np.ndarray  # for each token, whether predicting it counts in the loss


def is_json(path: Path | None, text: str) -> bool:
    suffix = path.suffix.lower() if path else ""
    if suffix in (".csv", ".tsv"):
        raise SystemExit(f"{path} is a table. Save it as JSON lines, with the fields {_FIELDS}.")
    return suffix in (".json", ".jsonl") or bool(re.match(r'\s*\[?\s*\{\s*"', text))


def _rows(text: str) -> Iterator[Any]:
    """Of one list, or of objects that follow each other."""
    place, decode = 0, json.JSONDecoder().raw_decode
    while (place := _SPACE.match(text, place).end()) < len(text):
        value, place = decode(text, place)
        yield from value if isinstance(value, list) else [value]


def _turns(role: str, given: Any) -> list[Any]:
    return given if isinstance(given, list) else [{"role": role, "content": given}]


def _messages(row: dict[str, Any]) -> list[dict[str, Any]]:
    given = {name for name, x in row.items() if x is not None}
    if "messages" in given:
        messages = row["messages"]
    elif given >= {"prompt", "completion"}:
        messages = _turns("user", row["prompt"]) + _turns("assistant", row["completion"])
    elif given >= {"instruction", "output"}:
        question = "\n\n".join(filter(None, (row["instruction"], row.get("input"))))
        pairs = [*(row.get("history") or ()), (question, row["output"])]
        messages = [x for a, b in pairs for x in _turns("user", a) + _turns("assistant", b)]
    else:
        raise ValueError(f"it has the fields {sorted(given)}, and needs {_FIELDS}")
    system = _turns("system", row["system"]) if row.get("system") else []
    return list(map(_checked, [*system, *messages]))


def _checked(message: Any) -> dict[str, Any]:
    if not isinstance(message, dict) or message.get("role") not in _ROLES:
        raise ValueError(f'each message needs a "role" of {", ".join(_ROLES)}')
    content = message.get("content", "") if message.get("tool_calls") else message.get("content")
    if isinstance(content, list) and all(isinstance(x, dict) and "text" in x for x in content):
        content = "".join(x["text"] for x in content)
    if not isinstance(content, str) and not (content is None and message.get("tool_calls")):
        raise ValueError(f'the "content" of a message must be text, and not {content!r:.40}')
    return message | {"content": content or ""}


def _answers(tokenizer: Any, row: dict[str, Any]) -> Iterator[tuple[str, int]]:
    """For each turn of the assistant's: the conversation up to its end, and where it starts."""
    messages = _messages(row)

    def rendered(count: int, **options: Any) -> str:
        tools = row.get("tools")
        return tokenizer.apply_chat_template(messages[:count], tools, tokenize=False, **options)

    for index, message in enumerate(messages):
        is_empty = not (message["content"].strip() or message.get("tool_calls"))
        if message["role"] != "assistant" or is_empty or not index or message.get("weight") == 0:
            continue
        prompt, text = rendered(index, add_generation_prompt=True), rendered(index + 1)
        start = len(prompt) if text.startswith(prompt) else text.rfind(message["content"].strip())
        if start < 0:
            raise ValueError("the chat template changes the assistant's words")
        yield text.rstrip() if text.rstrip().endswith(">") else text, start


def _of_conversation(tokenizer: Any, row: dict[str, Any]) -> list[Example]:
    """Mostly one. Qwen3's template rewrites a turn once another follows, so each is its own."""
    spans: dict[str, list[tuple[int, int]]] = {}
    for text, start in reversed(list(_answers(tokenizer, row))):
        longer = next((x for x in spans if x.startswith(text)), text)
        spans.setdefault(longer, []).append((start, len(text)))
    examples = []
    for text, own in spans.items():
        found = tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        starts, ends = np.array(found.offset_mapping).T
        learned = np.any([(ends > start) & (starts < end) for start, end in own], 0)
        examples.append(Example(np.array(found.input_ids, np.int32), learned))
    return examples


def _of_text(tokenizer: Any, text: str, length: int) -> list[Example]:
    """In pieces that each start as the tokenizer starts a text. The last one has its end."""
    start = np.array(tokenizer("").input_ids[:1], np.int32)
    start = start[start == tokenizer.bos_token_id]
    chunks = (
        tokenizer(x[0], add_special_tokens=False, verbose=False) for x in _CHUNK.finditer(text)
    )
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    tokens = np.concatenate([*(np.array(x.input_ids, np.int32) for x in chunks), np.int32(end)])
    room = length + 1 - len(start)
    # With no token for the start, a piece begins with the last one's last token.
    firsts = range(0, len(tokens) - (not len(start)), length) if text.strip() else range(0)
    pieces = (np.concatenate([start, tokens[first : first + room]]) for first in firsts)
    return [Example(x, np.ones(len(x), bool)) for x in pieces]


def _of_row(tokenizer: Any, row: Any, length: int) -> list[Example]:
    if not isinstance(row, dict):
        raise ValueError(f"it is no object with {_FIELDS}")
    if isinstance(row.get("text"), str) and row.keys().isdisjoint(
        ("messages", "completion", "output")
    ):
        return _of_text(tokenizer, row["text"], length)
    if not tokenizer.chat_template:
        raise ValueError("the model has no chat template. Take an instruct model, or plain text")
    return _of_conversation(tokenizer, row)


def read(path: Path | None, tokenizer: Any, length: int) -> list[list[Example]]:
    """For each row, or each piece of a plain text, its examples of at most `length` predictions."""
    text = data.read_text(path)
    if not is_json(path, text):
        return [[x] for x in _of_text(tokenizer, text, length)]
    found, number, cut = [], 1, 0
    try:
        for row in _rows(text):
            whole = _of_row(tokenizer, row, length)
            kept = (Example(*(part[: length + 1].copy() for part in x)) for x in whole)
            found.append([x for x in kept if x.learned[1:].any()])
            cut += any(len(x.tokens) > length + 1 for x in whole)
            number += 1
    except json.JSONDecodeError as error:
        raise SystemExit(f"Line {error.lineno} of {path} is no JSON: {error.msg}.") from None
    except (ValueError, TypeError, jinja2.TemplateError) as error:
        raise SystemExit(f"Can't read row {number} of {path}: {error}.") from None
    print(
        f"{len(found):,} rows: {cut:,} are cut at --length {length}, and "
        f"{found.count([]):,} have no token to learn from."
    )
    return list(filter(None, found))
