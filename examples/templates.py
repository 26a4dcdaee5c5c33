"""A conversation as the model meets it in use: the chat template's prompt, then the answer."""

import copy
import datetime
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from examples.rows import Chat, Message

_OUR_FIELDS = "role", "weight"
_IDENTIFIERS = "id", "tool_call_id", "name"  # a template may do without these
_DATE = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_END_OF_THOUGHT = "</think>"


class Turn(NamedTuple):
    prompt: str
    answer: str  # with the end of the turn


class _Marks:
    """Words to put into the parts of a conversation, to see which the template leaves out."""

    def __init__(self) -> None:
        self._parts: dict[str, str] = {}

    def new(self, part: str) -> str:
        self._parts[mark := f"zq{len(self._parts)}qz"] = part
        return mark

    def in_functions(self, functions: list[Any], part: str) -> list[Any]:
        marked = copy.deepcopy(functions)
        for each in marked:
            function = each.get("function", each)
            function["name"] = function.get("name", "") + self.new(part)
        return marked

    def in_message(self, message: Message, is_the_answer: bool) -> Message:
        """A template may well drop an earlier turn's thoughts, so only the answer's are marked."""
        marked, whose = dict(message), f"of a {message['role']}'s message"
        for name, value in message.items():
            if name == "tool_calls":
                marked[name] = self.in_functions(value, "a tool call")
            elif name in (*_OUR_FIELDS, *_IDENTIFIERS) or value in ("", [], {}):
                continue
            elif name == "content" or is_the_answer or message["role"] != "assistant":
                marked[name] = f"{value}{self.new(f'the {name} {whose}')}"
        if is_the_answer and _END_OF_THOUGHT in message["content"]:
            thought = self.new(f"the thought {whose}") + _END_OF_THOUGHT
            marked["content"] = marked["content"].replace(_END_OF_THOUGHT, thought, 1)
        return marked

    def check(self, text: str) -> None:
        for mark, part in self._parts.items():
            if mark not in text:
                raise ValueError(
                    f"the model's chat template drops {part}. Take that out of the file, or take "
                    "a model whose template has a place for it"
                )


class Template:
    """One that prints the date gets `today`, so that a resumed run has the same tokens."""

    def __init__(self, tokenizer: Any, today: datetime.datetime) -> None:
        self._tokenizer, self._today = tokenizer, today

    def _rendered(self, messages: list[Message], options: dict[str, Any], is_open: bool) -> str:
        template = self._tokenizer.get_chat_template(tools=options.get("tools"))
        template = _DATE.sub(lambda x: json.dumps(self._today.strftime(x[2])), template)
        return self._tokenizer.apply_chat_template(
            messages,
            chat_template=template,
            tokenize=False,
            add_generation_prompt=is_open,
            **options,
        )

    def _turn(self, context: list[Message], answer: Message, options: dict[str, Any]) -> Turn:
        prompt = self._rendered(context, options, True)
        whole = self._rendered([*context, answer], options, False)
        if whole.startswith(prompt):
            return Turn(prompt, whole[len(prompt) :])
        # Mistral's moves the system prompt and the tools once an answer follows. So see how it
        # writes this answer where there is nothing to move.
        bare = [{"role": "user", "content": "?"}]
        options = {name: x for name, x in options.items() if name != "tools"}
        start = self._rendered(bare, options, True)
        whole = self._rendered([*bare, answer], options, False)
        if not whole.startswith(start):
            raise ValueError(
                "the model's chat template doesn't write this answer after its own prompt. If "
                "that prompt opens a thought, give the answer one; or take another model"
            )
        return Turn(prompt, whole[len(start) :])

    def _check(self, context: list[Message], answer: Message, options: dict[str, Any]) -> None:
        marks = _Marks()
        context = [marks.in_message(x, is_the_answer=False) for x in context]
        if "tools" in options:
            options = options | {"tools": marks.in_functions(options["tools"], "the tools")}
        turn = self._turn(context, marks.in_message(answer, is_the_answer=True), options)
        marks.check(turn.prompt + turn.answer)

    def turns(self, chat: Chat) -> Iterator[Turn]:
        """One for each answer that is to be learned."""
        for index, message in enumerate(chat.messages):
            is_empty = not (message["content"].strip() or message.get("tool_calls"))
            is_learned = index and message["role"] == "assistant" and message.get("weight") != 0
            if is_learned and not is_empty:
                self._check(chat.messages[:index], message, chat.options)
                yield self._turn(chat.messages[:index], message, chat.options)
