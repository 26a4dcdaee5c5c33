"""The rows of a JSON file, as texts or as messages. Every field is used, harmless or refused."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

Message = dict[str, Any]

# The fields that each kind of row needs, and those that it may have. The first that fits decides.
_OF_ANY_CHAT = {"system", "tools", "chat_template_kwargs", "enable_thinking"}
_KINDS = {
    ("messages",): _OF_ANY_CHAT,
    ("conversations",): _OF_ANY_CHAT,
    ("prompt", "completion"): _OF_ANY_CHAT | {"input"},
    ("instruction", "output"): _OF_ANY_CHAT | {"input", "history"},
    ("text",): set(),
}
FIELDS = sorted({name for needed, others in _KINDS.items() for name in (*needed, *others)})
_NEEDED = "; or ".join(" and ".join(x) for x in _KINDS)
# These say where a row comes from, and nothing of what it means.
_HARMLESS = re.compile(
    r"(.*_)?(id|idx|index|uuid)|source|dataset|split|category|lang|language|url|license|timestamp"
)
_ROLES = {x: x for x in ("system", "developer", "user", "assistant", "tool")}
_ROLES |= {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}
_SPACE = re.compile(r"\s*")


class Chat(NamedTuple):
    """An assistant's message with a "weight" of 0 is context, and is not learned."""

    messages: list[Message]
    options: dict[str, Any]  # for the template, such as its tools
    is_completion: bool  # two bare texts, which need no template


def is_json(path: Path | None, text: str) -> bool:
    suffix = path.suffix.lower() if path else ""
    if suffix in (".csv", ".tsv"):
        raise SystemExit(f"{path} is a table. Save it as JSON lines, with {_NEEDED}.")
    return suffix in (".json", ".jsonl") or bool(re.match(r'\s*\[?\s*\{\s*"', text))


def of_json(text: str) -> Iterator[Any]:
    """The rows of one list, or objects that follow each other."""
    place, decode = 0, json.JSONDecoder().raw_decode
    while (place := _SPACE.match(text, place).end()) < len(text):
        value, place = decode(text, place)
        yield from value if isinstance(value, list) else [value]


def _decoded(name: str, value: Any) -> Any:
    """Files often hold a tool's JSON as a string, which a template would encode again."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except json.JSONDecodeError:
        raise ValueError(f"its {name} must be JSON, and not {value!r:.40}") from None


def _tool_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError('each tool call needs a "name" and "arguments"')
    function = function | {"arguments": _decoded("arguments", function.get("arguments") or {})}
    return (call if "function" in call else {"type": "function"}) | {"function": function}


def _message(given: Any) -> Message:
    """In the form of transformers, from that or from ShareGPT's."""
    names = {"from": "role", "value": "content"}
    pairs = given.items() if isinstance(given, dict) else ()
    message = {names.get(name, name): x for name, x in pairs if x is not None}
    if (role := message.get("role")) not in _ROLES:
        raise ValueError(f'each message needs a "role" of {", ".join(_ROLES)}')
    if role == "function_call":
        message["tool_calls"] = message.pop("content", None)
    if calls := _decoded("tool calls", message.pop("tool_calls", None)):
        message["tool_calls"] = list(map(_tool_call, calls if isinstance(calls, list) else [calls]))
    content = message.get("content", "" if calls else None)
    if isinstance(content, list) and all(isinstance(x, dict) and "text" in x for x in content):
        content = "".join(x["text"] for x in content)
    if not isinstance(content, str):
        raise ValueError(f'the "content" of a message must be text, and not {content!r:.40}')
    if message.get("weight", 1) not in (0, 1):
        raise ValueError('the "weight" of a message must be 0 or 1')
    return message | {"role": _ROLES[role], "content": content}


def _turns(role: str, given: Any) -> list[Message]:
    return list(
        map(_message, given if isinstance(given, list) else [{"role": role, "content": given}])
    )


def _messages(row: dict[str, Any], needed: tuple[str, ...]) -> list[Message]:
    if len(needed) == 1:
        if not isinstance(row[needed[0]], list):
            raise ValueError(f"its {needed[0]} must be a list of messages")
        return list(map(_message, row[needed[0]]))
    question, answer = (row[name] for name in needed)
    if row.get("input"):
        question = "\n\n".join(filter(None, (question, row["input"])))
    history = [x for a, b in row.get("history", ()) for x in _turns("user", a) + _turns("gpt", b)]
    context = [x | {"weight": 0} for x in _turns("user", question)]
    return [*history, *context, *_turns("assistant", answer)]


def _chat(row: dict[str, Any], needed: tuple[str, ...]) -> Chat:
    system = _turns("system", row["system"]) if row.get("system") else []
    messages, options = _messages(row, needed), dict(row.get("chat_template_kwargs", {}))
    if "enable_thinking" in row:
        options["enable_thinking"] = row["enable_thinking"]
    if tools := _decoded("tools", row.get("tools") or None):
        options["tools"] = tools
    is_bare = len(needed) == 2 and len(messages) == 2 and isinstance(row[needed[0]], str)
    return Chat(system + messages, options, is_bare and not system and not options)


def _is_harmless(name: str, value: Any, messages: list[Message]) -> bool:
    contents = [x["content"] for x in messages]
    if name == "prompt":  # as in UltraChat, where it repeats the first message
        return value in contents
    if name == "text":  # as in Alpaca, where it is the whole row under another template
        return isinstance(value, str) and bool(contents) and contents[-1] in value
    is_a_good_answer = name == "label" and value is True
    return is_a_good_answer or value in ("", [], {}) or bool(_HARMLESS.fullmatch(name))


def _renamed(row: dict[str, Any], columns: Mapping[str, str]) -> dict[str, Any]:
    renamed = {}
    for field, value in row.items():
        if (name := columns.get(field, field)) in renamed and value is not None:
            raise ValueError(f"it has two fields for {name}. Add --columns ignore={name}")
        if value is not None and name != "ignore":
            renamed[name] = value
    return renamed


def read(row: Any, columns: Mapping[str, str]) -> str | Chat:
    """`columns` has our name for some of the file's fields, or "ignore"."""
    if not isinstance(row, dict):
        raise ValueError(f"it is no object with {_NEEDED}")
    row = _renamed(row, columns)
    needed = next((x for x in _KINDS if row.keys() >= set(x)), None)
    if needed is None:
        raise ValueError(
            f"it has the fields {sorted(row)}, and needs {_NEEDED}. Name yours, as in --columns "
            "prompt=question completion=answer"
        )
    if row.get("label") is False:
        raise ValueError("its label says that the answer is bad. Take such rows out of the file")
    found = row["text"] if needed == ("text",) else _chat(row, needed)
    if not isinstance(found, str | Chat):
        raise ValueError(f"its text must be a string, and not {found!r:.40}")
    messages = found.messages if isinstance(found, Chat) else []
    for name in sorted(row.keys() - set(needed) - _KINDS[needed]):
        if not _is_harmless(name, row[name], messages):
            use = f"input={name}" if messages else f"prompt=text completion={name}"
            raise ValueError(
                f"its field {name!r} would be lost. Say what it is, as in --columns {use}, or pass "
                f"--columns ignore={name}"
            )
    return found
